"""Cut a batch into micro-batches under a token budget, and spread them over the ranks.

The budget takes the place of a per-device batch size and of gradient accumulation steps. It decides how much memory a
step takes, and changes the result only by rounding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

import torch

from alignkit.core.groups import Group, Tokens
from alignkit.models.network import Network
from alignkit.models.packing.layout import tree_size

#: Enough tokens for a CPU's matrix products to reach their full rate. More would only take memory.
CPU_BUDGET = 512
MIN_GPU_BUDGET = 512
MAX_GPU_BUDGET = 16384
#: Bytes kept free for the head's chunks and the kernels' workspace.
GPU_RESERVE = 3 << 30


@dataclass(frozen=True)
class _Bundle:
    """Groups that go through the model in the same forward pass."""

    #: The groups' indices in the batch.
    indices: list[int]
    #: The number of tokens if the sequences are packed.
    packed_tokens: int
    #: The number of distinct sequences, and the length of the longest.
    rows: int
    longest: int

    def __add__(self, other: "_Bundle") -> "_Bundle":
        return _Bundle(
            indices=self.indices + other.indices,
            packed_tokens=self.packed_tokens + other.packed_tokens,
            rows=self.rows + other.rows,
            longest=max(self.longest, other.longest),
        )

    def cost(self, packed: bool) -> int:
        """The number of tokens that the model computes, including padding."""
        return self.packed_tokens if packed else self.rows * self.longest


def plan(groups: Sequence[Group], budget: int, packed: bool, processes: int = 1) -> list[list[list[int]]]:
    """Return each rank's micro-batches, as lists of indices into `groups`.

    Groups with the same prompt are bundled. Then, from the largest down, each bundle goes to the rank with the fewest
    tokens so far, and there into the first micro-batch that it fits. A group that exceeds the budget goes alone.
    """
    bundle_limit = budget
    if processes > 1:
        # No rank idles for the sake of sharing a prompt.
        total_tokens = tree_size(chain.from_iterable(group.sequences for group in groups))
        bundle_limit = min(budget, total_tokens // processes)

    bundles = list(_bundle_by_prompt(groups, bundle_limit, packed))
    bundles.sort(key=lambda bundle: bundle.packed_tokens if packed else bundle.longest, reverse=True)

    micro_batches_by_rank: list[list[_Bundle]] = [[] for _ in range(processes)]
    tokens_by_rank = [0] * processes
    for bundle in bundles:
        rank = tokens_by_rank.index(min(tokens_by_rank))
        tokens_by_rank[rank] += bundle.cost(packed)
        _add_to_first_fit(micro_batches_by_rank[rank], bundle, budget, packed)

    indices_by_rank = []
    for micro_batches in micro_batches_by_rank:
        indices_by_rank.append([sorted(micro_batch.indices) for micro_batch in micro_batches])
    return indices_by_rank


def automatic_budget(network: Network, checkpointing: bool, reserved: int = 0) -> int:
    """Choose the tokens of a micro-batch for the network's device.

    `reserved` is the number of bytes that are free now, but that gradients and the optimizer will take.
    """
    # An auxiliary network that is trained, such as a separate critic, keeps as many activations as the policy.
    trained_networks = max(_count_trained_networks(network), 1)
    if network.device.type != "cuda":
        return CPU_BUDGET // trained_networks
    free_bytes, _ = torch.cuda.mem_get_info(network.device)
    token_bytes = trained_networks * activation_bytes(network.config, network.dtype, checkpointing)
    return gpu_budget(free_bytes - reserved, token_bytes)


def gpu_budget(free: int, token_bytes: int) -> int:
    """The number of tokens whose activations fill half of the `free` bytes, after a fixed reserve."""
    tokens = (free - GPU_RESERVE) // (2 * token_bytes)
    return min(max(tokens, MIN_GPU_BUDGET), MAX_GPU_BUDGET)


def activation_bytes(config: Any, dtype: torch.dtype, checkpointing: bool, fused: bool = False) -> int:
    """Estimate the bytes that one token keeps for the backward pass.

    `checkpointing` is activation checkpointing, and `fused` says whether the layers of `kernels/fused.py` are used.
    """
    hidden_size = config.hidden_size
    intermediate_size = getattr(config, "intermediate_size", None) or 4 * hidden_size
    hidden_tensors = 9 if fused else 16
    intermediate_tensors = 2 if fused else 5
    values_per_layer = hidden_tensors * hidden_size + intermediate_tensors * intermediate_size

    if checkpointing:
        values = 2 * config.num_hidden_layers * hidden_size + 2 * values_per_layer
    else:
        values = config.num_hidden_layers * values_per_layer
    return int(values) * dtype.itemsize


def _count_trained_networks(network: Network) -> int:
    count = 0
    for module in network.modules():
        if isinstance(module, Network) and any(parameter.requires_grad for parameter in module.parameters()):
            count += 1
    return count


def _add_to_first_fit(micro_batches: list[_Bundle], bundle: _Bundle, budget: int, packed: bool) -> None:
    for index, micro_batch in enumerate(micro_batches):
        combined = micro_batch + bundle
        if combined.cost(packed) <= budget:
            micro_batches[index] = combined
            return
    micro_batches.append(bundle)


def _bundle_by_prompt(groups: Sequence[Group], limit: int, packed: bool) -> Iterator[_Bundle]:
    """Keep groups with the same prompt together, up to `limit` tokens, so that the prompt is computed once."""
    order = sorted(range(len(groups)), key=lambda index: (groups[index].prompt, sorted(groups[index].sequences)))
    for _, same_prompt in groupby(order, key=lambda index: groups[index].prompt):
        first, *others = same_prompt
        bundle = _bundle(groups, [first])
        for index in others:
            larger = _bundle(groups, [*bundle.indices, index])
            # A group that adds no tokens joins even a bundle that is over the limit.
            if larger.cost(packed) <= max(limit, bundle.cost(packed)):
                bundle = larger
            else:
                yield bundle
                bundle = _bundle(groups, [index])
        yield bundle


def _bundle(groups: Sequence[Group], indices: list[int]) -> _Bundle:
    sequences: set[Tokens] = set()
    for index in indices:
        sequences.update(groups[index].sequences)
    return _Bundle(indices, tree_size(sequences), rows=len(sequences), longest=max(map(len, sequences)))
