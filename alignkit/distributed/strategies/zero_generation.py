"""Generation under ZeRO-3, where ranks make different numbers of passes over sharded weights."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import psutil
import torch
import torch.distributed as dist
from deepspeed import zero
from torch import nn

from alignkit.models.network import Network

#: The share of the free memory that gathered weights may take. The KV cache needs the rest.
WEIGHTS_SHARE = 0.5


@contextmanager
def gathered(network: Network, device: torch.device) -> Iterator[None]:
    """Let the ranks run `network` independently of each other.

    All weights are gathered once if every rank has the memory for them. Otherwise the layers are gathered one at a
    time.
    """
    auxiliary_modules = [module for module in network.auxiliary.values() if not isinstance(module, Network)]
    parts = nn.ModuleList([network.model, *auxiliary_modules])
    size = sum(getattr(parameter, "ds_numel", 0) * parameter.element_size() for parameter in parts.parameters())
    too_large_here = size > WEIGHTS_SHARE * free_memory(device)
    too_large_anywhere = _max_over_ranks(too_large_here, device)
    layers = _layers(network) if too_large_anywhere else []
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    with (
        zero.GatheredParameters([parameter for parameter in parts.parameters() if parameter not in in_layers]),
        _without_hooks([network, *parts.modules()]),
        _gathering_layer_by_layer(layers, device),
    ):
        yield


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(psutil.virtual_memory().available) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def _without_hooks(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Remove DeepSpeed's forward hooks for a while, because they make every module's pass a collective operation."""
    tables = [table for module in modules for table in (module._forward_pre_hooks, module._forward_hooks)]
    saved = [table.copy() for table in tables]
    try:
        for table in tables:
            for key in [key for key, hook in table.items() if hook.__module__.startswith("deepspeed")]:
                del table[key]
        yield
    finally:
        for table, original in zip(tables, saved, strict=True):
            table.clear()
            table.update(original)


@contextmanager
def _gathering_layer_by_layer(layers: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """Gather each of `layers` only for its own forward pass.

    Ranks that still generate announce each layer that they need. Ranks that are done go on lending their shards until
    all announce -1.
    """
    with ExitStack() as hooks, ExitStack() as current:

        def gather(layer: nn.Module, _: object) -> None:
            _max_over_ranks(layers.index(layer), device)
            current.enter_context(zero.GatheredParameters(list(layer.parameters())))

        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(gather))
            hooks.enter_context(layer.register_forward_hook(lambda *_: current.close()))
        yield
    while layers:
        needed = _max_over_ranks(-1, device)
        if needed < 0:
            break
        with zero.GatheredParameters(list(layers[needed].parameters())):
            pass


def _layers(network: Network) -> list[nn.Module]:
    """Return the model's transformer layers, or an empty list if they cannot be found."""
    for module in network.model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == network.config.num_hidden_layers:
            return list(module)
    return []


def _max_over_ranks(value: int, device: torch.device) -> int:
    """Return the maximum of `value` over all ranks. This is a collective operation."""
    tensor = torch.tensor([int(value)], device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)
