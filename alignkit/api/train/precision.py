"""Decide the precision of a training run. Beyond the device, float16 depends on the backend and on the run's past."""

from contextlib import suppress
from pathlib import Path

import torch

from alignkit.config.model import Model
from alignkit.config.schema import Recipe
from alignkit.core.errors import DamagedFile, UserError
from alignkit.core.files import read_versioned
from alignkit.distributed import launch
from alignkit.distributed.context import DistributedContext
from alignkit.engine.checkpoints import FORMAT_VERSION, STATE, checkpoint_path, saved_steps
from alignkit.engine.run import POLICY
from alignkit.models.loading import compute_dtype


def model_options(recipe: Recipe, ranks: DistributedContext) -> Model:
    """The recipe's `model`, with `dtype: float32` in place of an `auto` that must not mean float16.

    That is so under ZeRO, and for a run that began in another precision. All ranks must call this together.
    """
    options = recipe.model
    uses_zero = launch.is_set("ACCELERATE_USE_DEEPSPEED")
    if uses_zero:
        refuse_float16_under_zero(options)
    if options.dtype != "auto":
        return options

    checkpoints = Path(recipe.output_dir).expanduser() / "checkpoints"
    began_otherwise = ranks.on_main(lambda: _began_without_float16(checkpoints))
    if compute_dtype(options, ranks.device) == torch.float16 and (uses_zero or began_otherwise):
        return options.model_copy(update={"dtype": "float32"})
    return options


def refuse_float16_under_zero(options: Model) -> None:
    """Refuse `dtype: float16` for a run that is launched with DeepSpeed."""
    if options.dtype == "float16":
        raise UserError(
            "model.dtype: float16 does not work under ZeRO, since DeepSpeed would scale the loss itself and skip the "
            "rows of every step that overflows. Launch with DDP or FSDP, or set model.dtype to bfloat16 or float32."
        )


def _began_without_float16(checkpoints: Path) -> bool:
    """Whether the newest readable checkpoint has no loss scale for the policy."""
    for step in reversed(saved_steps(checkpoints)):
        with suppress(DamagedFile, FileNotFoundError):
            state = read_versioned(checkpoint_path(checkpoints, step) / STATE, FORMAT_VERSION)
            return POLICY not in state.get("loss_scales", {})
    return False
