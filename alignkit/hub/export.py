"""Write the trained weights as a folder that PEFT or transformers loads without alignkit."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from alignkit.core.errors import UserError
from alignkit.core.files import disk_errors, remove, staged
from alignkit.distributed.context import DistributedContext
from alignkit.distributed.strategies.strategy import Strategy
from alignkit.engine.tensor_files import save_tensors
from alignkit.models.adapters import TRAINED
from alignkit.models.locate import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    DESIGN_WEIGHTS,
    PROJECTION,
    RETRIEVER_WEIGHTS,
    ModelSource,
)
from alignkit.models.tokenizer import generation_config, stop_tokens
from alignkit.research.diffusion.denoiser import PARTS
from alignkit.research.retrieval.retriever import COMPANION

#: The companions that belong to the model, with their files.
FILES = {"projection": PROJECTION, PARTS: DESIGN_WEIGHTS, COMPANION: RETRIEVER_WEIGHTS}


def export(
    strategy: Strategy,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    ranks: DistributedContext,
    finish: Callable[[Path], None],
) -> None:
    """All ranks call this: sharded weights are gathered first. `finish` adds files before the folder gets its name."""
    model = strategy.network.model
    # A critic stays in the checkpoint.
    added = {FILES[name]: module for name, module in strategy.network.auxiliary.items() if name in FILES}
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


def write_generation_config(folder: Path, files: ModelSource, tokenizer: PreTrainedTokenizerBase) -> None:
    """The model's own, with every token that ends an answer: a base model's lacks the template's end of turn."""
    config = generation_config(files)
    config.eos_token_id = sorted(stop_tokens(files, tokenizer))
    config.to_json_file(folder / "generation_config.json")  # `save_pretrained` refuses some published configs


def write_stand_in(meta_model: nn.Module, files: ModelSource, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """What `export` would write, with one zero for each weight: enough to check a later stage against."""
    with disk_errors(folder):
        tokenizer.save_pretrained(folder)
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
