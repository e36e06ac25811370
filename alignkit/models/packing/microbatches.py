"""Cut a batch into micro-batches under a token budget, and share them out over processes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from alignkit.core.groups import Group
from alignkit.models.network import Network
from alignkit.models.packing.layout import tree_size

#: Enough for a CPU's matrix products to reach their full rate; more only takes memory.
CPU_BUDGET = 512
GPU_BUDGETS = (512, 16384)
#: Bytes for the head's chunks and the kernels' workspace.
GPU_RESERVE = 3 << 30


@dataclass(frozen=True)
class _Load:
    """Groups that go through the model together."""

    indices: list[int]
    tokens: int
    rows: int
    longest: int

    def __add__(self, other: "_Load") -> "_Load":
        longest = max(self.longest, other.longest)
        return _Load(self.indices + other.indices, self.tokens + other.tokens, self.rows + other.rows, longest)

    def cost(self, packed: bool) -> int:
        return self.tokens if packed else self.rows * self.longest


def plan(groups: Sequence[Group], budget: int, packed: bool, processes: int = 1) -> list[list[list[int]]]:
    """For each process, its micro-batches, as indices into `groups`. A group past the budget goes alone."""
    shares: list[list[_Load]] = [[] for _ in range(processes)]
    totals = [0] * processes
    # No process idles for the sake of sharing a prompt.
    limit = min(budget, tree_size(s for g in groups for s in g.sequences) // processes) if processes > 1 else budget
    loads = _bundles(groups, limit, packed)
    for load in sorted(loads, key=lambda load: load.tokens if packed else load.longest, reverse=True):
        rank = totals.index(min(totals))
        totals[rank] += load.cost(packed)
        share = shares[rank]
        fitting = next((i for i, micro in enumerate(share) if (micro + load).cost(packed) <= budget), None)
        if fitting is None:
            share.append(load)
        else:
            share[fitting] += load
    return [[sorted(micro.indices) for micro in share] for share in shares]


def automatic_budget(network: Network, checkpointing: bool, reserved: int = 0) -> int:
    """`reserved` bytes are yet to be taken, by gradients and the optimizer."""
    # A critic of its own keeps as many activations as the policy.
    trained = (
        sum(any(p.requires_grad for p in m.parameters()) for m in network.modules() if isinstance(m, Network)) or 1
    )
    if network.device.type != "cuda":
        return CPU_BUDGET // trained
    free = torch.cuda.mem_get_info(network.device)[0] - reserved
    return gpu_budget(free, trained * activation_bytes(network.config, network.dtype, checkpointing))


def gpu_budget(free: int, token_bytes: int) -> int:
    """The tokens whose activations would fill half of the memory that training leaves free."""
    return min(max((free - GPU_RESERVE) // (2 * token_bytes), GPU_BUDGETS[0]), GPU_BUDGETS[1])


def activation_bytes(config: Any, dtype: torch.dtype, checkpointing: bool, fused: bool = False) -> int:
    """What one token keeps for the backward pass; if `fused`, in the layers of `fused.py`."""
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    layers, (narrow, wide) = config.num_hidden_layers, (9, 2) if fused else (16, 5)
    layer = narrow * config.hidden_size + wide * inner
    return int(2 * layers * config.hidden_size + 2 * layer if checkpointing else layers * layer) * dtype.itemsize


def _bundles(groups: Sequence[Group], limit: int, packed: bool) -> Iterator[_Load]:
    """Groups with one prompt stay together, as far as the limit allows, so that the prompt is computed once."""

    def load(indices: list[int]) -> _Load:
        sequences = {sequence for i in indices for sequence in groups[i].sequences}
        return _Load(indices, tree_size(sequences), len(sequences), max(map(len, sequences)))

    order = sorted(range(len(groups)), key=lambda i: (groups[i].prompt, sorted(groups[i].sequences)))
    for _, (first, *others) in groupby(order, key=lambda i: groups[i].prompt):
        bundle = load([first])
        for i in others:
            larger = load([*bundle.indices, i])
            if larger.cost(packed) > max(limit, bundle.cost(packed)):
                yield bundle
                larger = load([i])
            bundle = larger
        yield bundle
