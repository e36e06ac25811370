"""The memory that FSDP's units take while they are gathered. `fsdp_units.py` says what the units are."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from alignkit.distributed.strategies.fsdp_units import layer_units
from alignkit.models.network import Network


@dataclass(frozen=True)
class UnitSizes:
    """The bytes of one network's gathered units."""

    #: Embeddings, norms, biases and the head.
    outer: int
    layers: list[int]


def unit_sizes(network: Network, is_rounded: bool, with_gradients: bool) -> UnitSizes:
    """Measure a sharded network. If `is_rounded`, its layers' matrices are gathered in the network's precision."""

    def size(weights: Iterable[nn.Parameter], gathered_dtype: torch.dtype | None) -> int:
        total = 0
        for weight in weights:
            total += weight.numel() * (gathered_dtype or weight.dtype).itemsize
            if with_gradients and weight.requires_grad:
                total += weight.numel() * weight.element_size()
        return total

    outer_weights = set(network.model.parameters())
    layer_bytes = []
    for layer in layer_units(network):
        matrices = {weight for weight in layer.parameters() if weight.dim() > 1}
        outer_weights -= matrices
        layer_bytes.append(size(matrices, network.dtype if is_rounded else None))
    return UnitSizes(size(outer_weights, None), layer_bytes)


def autocast_head_bytes(model: Any, dtype: torch.dtype) -> int:
    """The bytes of the copy in `dtype` that autocast makes of a trained head, which is gathered in float32."""
    head = model.get_output_embeddings()
    if head is None or dtype == torch.float32:
        return 0
    num_trained: int = sum(weight.numel() for weight in head.parameters() if weight.requires_grad)
    return dtype.itemsize * num_trained
