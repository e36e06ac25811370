"""Write the trained weights as a folder that PEFT or transformers loads without alignkit."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from alignkit.config.model import Lora
from alignkit.core.errors import UserError
from alignkit.core.files import disk_errors, remove, staged
from alignkit.distributed.context import DistributedContext
from alignkit.distributed.strategies.strategy import Strategy
from alignkit.engine.tensor_files import save_tensors
from alignkit.models.adapters import TRAINED
from alignkit.models.kinds import ModelKind
from alignkit.models.locate import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelSource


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
    modules_by_file = {}
    for name, module in strategy.network.auxiliary.items():
        if name in module_files:
            modules_by_file[module_files[name]] = module
    trained = _gather_trained(strategy, [model, *modules_by_file.values()], keep=ranks.is_main)

    def write() -> None:
        # A tied weight stands under each of its names.
        state = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter in trained:
                state[name] = trained[parameter]

        with staged(folder) as scratch:  # the run's folder is locked
            for file_name, module in modules_by_file.items():
                scratch.mkdir(exist_ok=True)
                _save_auxiliary(module, trained, scratch / file_name)
            if isinstance(model, PeftModel):
                save_adapter(model, state, scratch)
                _require_whole(scratch / ADAPTER_WEIGHTS, list(trained.values()))
            else:
                cast = {value: value.to(strategy.network.dtype) for value in trained.values()}
                # Each tensor is cast once, so that tied weights stay tied. The model's own state adds the buffers.
                cast_state = {name: cast[value] for name, value in state.items()}
                model.save_pretrained(scratch, state_dict=model.state_dict() | cast_state)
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


def save_adapter(model: PeftModel, state: dict[str, Tensor], folder: Path) -> None:
    """Write the trained adapter's config, and as its weights `state`, which has the names of the model's parameters."""
    model.save_pretrained(str(folder), selected_adapters=[TRAINED], state_dict=state, save_embedding_layers=False)
    _sort_target_modules(folder / ADAPTER_CONFIG)


def write_stand_in(
    kind: ModelKind, source: ModelSource, lora: Lora | None, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> None:
    """Write what `export` would, with one zero for each weight. That is enough to check a later stage against."""
    meta_model = kind.meta_model(source, lora)
    with disk_errors(folder):
        tokenizer.save_pretrained(folder)
        kind.write_files(folder, source, tokenizer)
        for name in kind.exported_modules.values():
            (folder / name).touch()
    if isinstance(meta_model, PeftModel):
        meta_model.peft_config[TRAINED].base_model_name_or_path = source.base
        state = {name: torch.zeros(1) for name, parameter in meta_model.named_parameters() if parameter.requires_grad}
        with disk_errors(folder):
            meta_model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    else:
        config: Any = meta_model.config
        config.architectures = [type(meta_model).__name__]
        config.save_pretrained(folder)
        (folder / "model.safetensors").touch()


def _gather_trained(strategy: Strategy, modules: list[nn.Module], keep: bool) -> dict[Tensor, Tensor]:
    """Map each trained parameter of `modules` to its whole value on the CPU.

    All ranks take part in gathering every weight. A rank that does not `keep` them gets an empty mapping.
    """
    wanted: set[Tensor] = set()
    if keep:
        for module in modules:
            wanted.update(module.parameters())
    trained: dict[Tensor, Tensor] = {}
    for name, value in strategy.weights():
        parameter = strategy.trainable[name]
        if parameter in wanted:
            trained[parameter] = value.cpu()
    return trained


def _save_auxiliary(module: nn.Module, trained: dict[Tensor, Tensor], path: Path) -> None:
    """Save an auxiliary module's trained weights and its buffers, and take those weights out of `trained`."""
    tensors = {}
    for name, parameter in module.named_parameters():
        if parameter in trained:
            tensors[name] = trained.pop(parameter)
    for name, buffer in module.named_buffers():
        tensors[name] = buffer.cpu()
    save_tensors(tensors, path)


def _sort_target_modules(path: Path) -> None:
    """Sort the module lists in an adapter's config.

    PEFT writes sets in an order that differs between processes, and the file is part of a model's fingerprint.
    """
    config = json.loads(path.read_text(encoding="utf-8"))
    for key in ("target_modules", "exclude_modules"):
        if isinstance(config.get(key), list):
            config[key].sort()
    path.write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")


def _require_whole(path: Path, trained: list[Tensor]) -> None:
    """Check that an adapter's file holds the trained tensors, by their number and shapes, and no empty shard."""
    with safe_open(path, "pt") as file:
        names = list(file.keys())
        written_shapes = {tuple(file.get_slice(name).get_shape()) for name in names}
    trained_shapes = {tuple(value.shape) for value in trained}
    if len(names) < len(trained) or written_shapes != trained_shapes or (0,) in written_shapes:
        raise RuntimeError(f"{path} does not hold the trained weights. They are safe in the last checkpoint.")
