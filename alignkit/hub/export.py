"""Write the trained weights as a folder that PEFT or transformers loads without alignkit."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from alignkit.config.schema import Lora
from alignkit.core.errors import UserError
from alignkit.core.files import disk_errors, remove, staged
from alignkit.distributed.context import DistributedContext
from alignkit.distributed.strategies.strategy import Strategy
from alignkit.engine.tensor_files import save_tensors
from alignkit.models.adapters import TRAINED
from alignkit.models.kinds import ModelKind
from alignkit.models.locate import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    ModelSource,
)


def export(
    strategy: Strategy,
    tokenizer: PreTrainedTokenizerBase,
    module_files: Mapping[str, str],
    folder: Path,
    ranks: DistributedContext,
    finish: Callable[[Path], None],
) -> None:
    """Write a trained network into `folder`. All ranks call this, since sharded weights are gathered first.

    `module_files` names a file for each auxiliary module that belongs to the model. Others, such as a critic, stay
    in the checkpoint. `finish` adds files before the folder gets its name.
    """
    model = strategy.network.model
    added = {module_files[name]: module for name, module in strategy.network.auxiliary.items() if name in module_files}
    own = {p for module in (model, *added.values()) for p in module.parameters()} if ranks.is_main else set()
    trained = {
        strategy.trainable[name]: value.cpu() for name, value in strategy.weights() if strategy.trainable[name] in own
    }

    def write() -> None:
        # Every name of a tied weight, and the buffers; of an adapted model, only what was trained.
        state = {name: trained[p] for name, p in model.named_parameters(remove_duplicate=False) if p in trained}
        with staged(folder) as scratch:  # the run's folder is locked
            for file, module in added.items():
                scratch.mkdir(exist_ok=True)
                weights = {name: trained.pop(p) for name, p in module.named_parameters() if p in trained}
                save_tensors(weights | {name: buffer.cpu() for name, buffer in module.named_buffers()}, scratch / file)
            if isinstance(model, PeftModel):
                model.save_pretrained(
                    scratch, selected_adapters=[TRAINED], state_dict=state, save_embedding_layers=False
                )
                _sort_target_modules(scratch / ADAPTER_CONFIG)
                _require_whole(scratch / ADAPTER_WEIGHTS, list(trained.values()))
            else:
                cast = {value: value.to(strategy.network.dtype) for value in trained.values()}
                model.save_pretrained(scratch, state_dict=model.state_dict() | {k: cast[v] for k, v in state.items()})
            tokenizer.save_pretrained(scratch)
            finish(scratch)
            remove(folder)  # this run's own, from an attempt that was killed before its summary

    try:
        ranks.on_main(write)
    except OSError as error:
        raise UserError(
            f"{folder} could not be written: {error}. The trained weights are safe in the last checkpoint. Check the "
            "free space and the permissions, and run the same command again."
        ) from error


def write_stand_in(
    kind: ModelKind, files: ModelSource, lora: Lora | None, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> None:
    """Write what `export` would, with one zero for each weight. That is enough to check a later stage against."""
    meta_model = kind.meta_model(files, lora)
    with disk_errors(folder):
        tokenizer.save_pretrained(folder)
        kind.write_files(folder, files, tokenizer)
        for name in kind.exported_modules.values():
            (folder / name).touch()
    if isinstance(meta_model, PeftModel):
        meta_model.peft_config[TRAINED].base_model_name_or_path = files.base
        state = {name: torch.zeros(1) for name, parameter in meta_model.named_parameters() if parameter.requires_grad}
        with disk_errors(folder):
            meta_model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    else:
        config: Any = meta_model.config
        config.architectures = [type(meta_model).__name__]
        config.save_pretrained(folder)
        (folder / "model.safetensors").touch()


def _sort_target_modules(path: Path) -> None:
    """PEFT writes sets in an order that differs between processes, and the file is part of a model's fingerprint."""
    config = json.loads(path.read_text(encoding="utf-8"))
    for key in ("target_modules", "exclude_modules"):
        if isinstance(config.get(key), list):
            config[key].sort()
    path.write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")


def _require_whole(path: Path, trained: list[Tensor]) -> None:
    with safe_open(path, "pt") as file:
        written = {tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        complete = len(file.keys()) >= len(trained)
    if not complete or written != {tuple(value.shape) for value in trained} or (0,) in written:
        raise RuntimeError(f"{path} does not hold the trained weights. They are safe in the last checkpoint.")
