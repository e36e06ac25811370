"""`alignkit import`: another toolkit's config as a recipe, with a list of all that did not carry over."""

import json
import logging
from pathlib import Path
from typing import Any

import yaml

from alignkit.config.foreign import Translation, translate
from alignkit.config.recipes import PathLike, apply_overrides, read_yaml
from alignkit.config.schema import Recipe
from alignkit.core.errors import UserError, first_line
from alignkit.methods import METHODS
from alignkit.workflow.starting import written

logger = logging.getLogger(__name__)

SECTIONS = ("method", "model", "data", "decoder", "reward", "train", "output_dir", "hub")


def import_recipe(
    config: PathLike, *, out: PathLike | None = None, method: str | None = None, num_processes: int = 1
) -> str:
    """The recipe for a config of TRL, alignment-handbook, LLaMA-Factory or axolotl, which is also written to `out`.

    The config ran on `num_processes` devices, which decides its effective batch size. `method` names its trainer.
    """
    if num_processes < 1:
        raise UserError("num_processes: should be at least 1.")
    path = Path(config).expanduser()
    toolkit, own = translate(read_yaml(path), path, method)
    kind = METHODS[str(own.method)]
    own.move({key: key for key in kind.model_fields}, "method.")
    _set_batch(own, num_processes)
    values, refused = _accepted(own, str(own.method), path)
    notes = [
        *own.notes,
        f"The batch size is that of {num_processes} process{'es' * (num_processes > 1)}: see --num-processes.",
    ]
    left = [
        *(f"{key}: it has no counterpart, or no use here" for key, value in own.left.items() if value is not None),
        *refused,
    ]
    notes += ["Not carried over:", *(f"  {line}" for line in left)] if left else []
    for note in notes:
        logger.info("%s", _one_line(note))
    header = "".join(
        f"# {_one_line(line)}\n" for line in [f"Imported from {path.name}, a config of {toolkit}.", *notes]
    )
    ordered = {key: values[key] for key in SECTIONS if key in values}
    return written(header + yaml.safe_dump(ordered, sort_keys=False, allow_unicode=True), out)


def _set_batch(own: Translation, num_processes: int) -> None:
    if not isinstance(own.batch, int) or own.batch < 1:
        raise UserError("The batch size and gradient_accumulation_steps must be positive whole numbers. Mend them.")
    rows = own.batch * (1 if own.is_global else num_processes)
    if own.method in ("grpo", "rloo"):  # they count answers, and a recipe counts prompts
        default = METHODS[own.method].model_fields["num_generations"].default
        count = own.values.get("method.num_generations", [default])[0]
        if not isinstance(count, int) or count < 1 or rows % count:
            raise UserError(f"A batch of {rows} answers is no multiple of num_generations. Set --num-processes.")
        rows //= count
    own.set("train.global_batch_size", rows, "the batch size")


def _accepted(own: Translation, method: str, path: Path) -> tuple[dict[str, Any], list[str]]:
    """Each value is tried by itself, so that one that does not fit costs no other. No refused value is shown."""
    needed = {key: own.values.pop(key, [None])[0] for key in ("model.name", "data.train")}
    values, refused, kind = apply_overrides({"method": {"name": method}}, needed), [], METHODS[method]
    try:
        Recipe.parse(values | {"output_dir": "-"})
    except UserError as error:
        raise UserError(f"{path} names no model, or no training data, that can be read ({first_line(error)})") from None
    for key, (value, theirs) in own.values.items():
        try:
            if (key.startswith("decoder") and not kind.default_decoder) or (key == "reward" and not kind.online):
                raise UserError("unused")
            changed = apply_overrides(values, {key: value})
            kind.parse(Recipe.parse({"output_dir": "-"} | changed).method.options, "method")
            values = changed
        except UserError:
            refused.append(f"{theirs}: `{key}` does not take its value here")
    if kind.online and "reward" not in values:
        own.notes.append(f"`{method}` needs a `reward`. Add it.")
    return values, refused


def _one_line(text: str) -> str:
    return json.dumps(text)[1:-1]
