"""Estimate a run's peak memory on each device, from the models' configs and the rows' lengths."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import nn
from transformers import AutoModel

from alignkit.api.train.resolved_recipe import ResolvedRecipe
from alignkit.config.hardware import Hardware
from alignkit.core.groups import Group
from alignkit.decoding.sampler import CACHE_TOKENS_PER_BUDGET
from alignkit.distributed.strategies.zero_config import refuse_quantised
from alignkit.engine.component import MemoryNeeds
from alignkit.models.head import CHUNK_LOGITS
from alignkit.models.locate import ModelSource
from alignkit.models.packing.layout import tree_size
from alignkit.models.packing.microbatches import CPU_BUDGET, activation_bytes, gpu_budget

MB = 1 << 20
#: Resident memory of Python with the libraries and a tokenizer loaded.
PROCESS = 650 * MB
#: What glibc holds on to, as a multiple of the tensors that come and go.
CPU_SLACK = 1.3
#: Bytes a quantised weight, with its share of the scales.
QUANTISED = {"nf4": 0.52, "int8": 1.0}
#: Copies of a chunk of logits that are alive at once.
LOGIT_COPIES = 4


@dataclass(frozen=True)
class MemoryEstimate:
    """Resident memory on a CPU and allocated memory on a GPU, like `peak_memory_mb` in a run's summary."""

    setting: str
    parts_mb: dict[str, int]
    #: Of the GPU, if there is one.
    capacity_mb: int | None

    @property
    def total_mb(self) -> int:
        return sum(self.parts_mb.values())

    def __str__(self) -> str:
        parts = [f"  {size:>9,} MB  {name}" for name, size in self.parts_mb.items() if size]
        return "\n".join([f"memory: about {self.total_mb:,} MB a process ({self.setting})", *parts])


def estimate_memory(
    resolved: ResolvedRecipe, model: nn.Module, groups: Sequence[Group], hardware: Hardware
) -> MemoryEstimate:
    """`model` is the job's skeleton, and `groups` are a sample of its rows."""
    recipe, ranks, stage = resolved.recipe, hardware.num_processes, hardware.zero_stage
    refuse_quantised(recipe, stage)
    capacity = int(hardware.gpu_memory * (1 << 30)) if hardware.gpu_memory else _own_gpu()
    half = recipe.model.dtype == "bfloat16" or (recipe.model.dtype == "auto" and capacity is not None)
    dtype, config = torch.bfloat16 if half else torch.float32, resolved.source.config.get_text_config()
    needs = [
        component.memory_needs(model, lambda meta_model: _frozen_bytes(resolved, meta_model, dtype))
        for component in resolved.components
    ]
    critics = 1 + sum(need.trained_networks for need in needs)

    trained = critics * sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    frozen = _frozen_bytes(resolved, model, dtype) + sum(
        _frozen_bytes(resolved, _skeleton(f), dtype) for f in _other_bases(resolved, needs)
    )
    moments = 8 * trained * (recipe.train.optim == "adamw_torch")
    if stage:  # float32 masters beside the working copy, and gradients in float32
        weights = (frozen + dtype.itemsize * trained) / (ranks if stage == 3 else 1)
        training = (4 * trained + moments) / ranks + 4 * trained * (2 / ranks if stage > 1 else 1 + 1 / ranks)
    else:  # DDP has buckets beside the gradients
        weights, training = frozen + 4 * trained, moments + 4 * trained * (2 if ranks > 1 else 1)

    lora = recipe.model.lora  # a GPU's budget does not count on the fused layers, so neither does its estimate
    fused = lora and not (capacity or stage == 3 or recipe.model.quantization or lora.lora_dropout or lora.use_dora)
    token = critics * activation_bytes(config, dtype, recipe.train.activation_checkpointing, bool(fused))
    budget = recipe.train.micro_batch_tokens
    if not isinstance(budget, int):
        budget = gpu_budget(int(capacity - weights - training), token) if capacity else CPU_BUDGET // critics
    sizes, count = [_tokens(resolved, group) for group in groups], resolved.num_generations
    share = math.ceil(min(recipe.train.global_batch_size, len(groups)) * count / ranks) * fmean(sizes)
    tokens = max(min(budget, share), max(sizes))
    chunk = min(CHUNK_LOGITS["cuda" if capacity else "cpu"], tokens * config.vocab_size)
    if any(need.reads_distributions for need in needs):
        token, chunk = 2 * token, 2 * tokens * config.vocab_size
    if resolved.kind.keeps_full_logits:
        chunk = 2 * tokens * config.vocab_size
    passing = {
        "activations": tokens * token,
        "logits": 4 * LOGIT_COPIES * chunk * (not resolved.kind.gives_scores),
    }
    if stage == 3:
        largest = max(parameter.numel() for parameter in model.parameters())
        passing["gathered weights"] = 2 * largest * dtype.itemsize
    if resolved.decoder:
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        cached = min(share * resolved.decoder.width, budget * CACHE_TOKENS_PER_BUDGET)
        writing = {"KV cache": cached * 2 * config.num_hidden_layers * heads * width * dtype.itemsize}
        whole = _frozen_bytes(resolved, model, dtype) + dtype.itemsize * trained / critics
        if stage == 3 and (not capacity or 2 * whole < capacity - weights - training):
            writing["weights gathered for generation"] = whole
        passing = max(passing, writing, key=lambda parts: sum(parts.values()))  # they take turns

    parts = {"weights": weights, "gradients and optimizer": training}
    if replicated := sum(need.replicated_bytes for need in needs):
        parts["other trained models"] = replicated
    judges = resolved.held_out.models if resolved.held_out else []  # each rank loads them whole
    parts["judges and embedders"] = sum(
        dtype.itemsize * sum(map(torch.numel, _skeleton(f).parameters())) for f in judges
    )
    parts |= {name: size * (1 if capacity else CPU_SLACK) for name, size in passing.items()}
    parts["Python and libraries"] = 0 if capacity else PROCESS
    device = f"{capacity / (1 << 30):g} GiB GPU" if capacity else "CPU"
    setting = f"{hardware.name}, {ranks} x {device}, {str(dtype).removeprefix('torch.')}, {round(tokens)} tokens a pass"
    return MemoryEstimate(
        setting, {name: round(size / MB) for name, size in parts.items()}, capacity and capacity // MB
    )


def _own_gpu() -> int | None:
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else None


def _tokens(resolved: ResolvedRecipe, group: Group) -> int:
    written = (
        min(len(group.prompt) + resolved.decoder.max_new_tokens, resolved.recipe.data.max_length)
        if resolved.decoder
        else 0
    )
    return resolved.kind.sequence_length or max(tree_size(group.sequences), written)


def _frozen_bytes(resolved: ResolvedRecipe, model: nn.Module, dtype: torch.dtype) -> float:
    """bitsandbytes quantises the layers' matrices, and leaves embeddings and the head."""
    vocabulary, small = (
        resolved.source.config.get_text_config().vocab_size,
        QUANTISED.get(resolved.recipe.model.quantization or ""),
    )
    return sum(
        p.numel() * (small if small and p.dim() == 2 and vocabulary not in p.shape else dtype.itemsize)
        for p in model.parameters()
        if not p.requires_grad
    )


def _other_bases(resolved: ResolvedRecipe, needs: Sequence[MemoryNeeds]) -> list[ModelSource]:
    """The models with frozen weights of their own. Under LoRA, those on the policy's base model share its weights."""
    policy = resolved.source
    models = [source for need in needs for source in need.models]
    if resolved.recipe.model.lora:
        return [source for source in models if (source.base, source.commit) != (policy.base, policy.commit)]
    if resolved.needs_reference_copy:
        return [policy, *models]
    return models


def _skeleton(files: ModelSource) -> nn.Module:
    with torch.device("meta"):
        model: nn.Module = AutoModel.from_config(deepcopy(files.config), trust_remote_code=files.trust_remote_code)
    return model.requires_grad_(False)
