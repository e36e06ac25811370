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
    """Gather all weights once if every rank has the room, and else the layers one at a time."""
    parts = nn.ModuleList([network.model, *(m for m in network.auxiliary.values() if not isinstance(m, Network))])
    size = sum(getattr(p, "ds_numel", 0) * p.element_size() for p in parts.parameters())
    layers = _layers(network) if _largest(size > WEIGHTS_SHARE * free_memory(device), device) else []
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    with (
        zero.GatheredParameters([parameter for parameter in parts.parameters() if parameter not in in_layers]),
        _without_hooks([network, *parts.modules()]),
        _in_turn(layers, device),
    ):
        yield


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(psutil.virtual_memory().available) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def _without_hooks(modules: Sequence[nn.Module]) -> Iterator[None]:
    """DeepSpeed's make every module's pass a collective."""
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
def _in_turn(layers: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """Ranks that still generate announce each layer that they need. Those that are done go on lending their shards."""
    with ExitStack() as hooks, ExitStack() as current:

        def gather(layer: nn.Module, _: object) -> None:
            _largest(layers.index(layer), device)
            current.enter_context(zero.GatheredParameters(list(layer.parameters())))

        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(gather))
            hooks.enter_context(layer.register_forward_hook(lambda *_: current.close()))
        yield
    while layers and (needed := _largest(-1, device)) >= 0:
        with zero.GatheredParameters(list(layers[needed].parameters())):
            pass


def _layers(network: Network) -> list[nn.Module]:
    lists = (module for module in network.model.modules() if isinstance(module, nn.ModuleList))
    return list(next((found for found in lists if len(found) == network.config.num_hidden_layers), ()))


def _largest(value: int, device: torch.device) -> int:
    """Over all ranks."""
    tensor = torch.tensor([int(value)], device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)
