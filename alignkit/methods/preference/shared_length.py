"""The part of each completion that LD-DPO (Liu et al., 2024) counts in full.

A pair's shared length is the number of scored tokens of its shorter completion.
"""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.methods.preference.pairwise import by_pair


def cut_to_shared_length(batch: Batch) -> Batch:
    """Make a row of each pair: its chosen and then its rejected completion, both cut to their shared length."""
    groups = []
    for group in batch.groups:
        for chosen, rejected in group.pairs:
            completions = (group.answers[chosen], group.answers[rejected])
            shared_length = min(len(completion.scored) for completion in completions)
            cut_completions = []
            for completion in completions:
                last_index = completion.scored[shared_length - 1]
                cut_completion = completion.cut(last_index + 1)
                assert cut_completion is not None, "every completion has a scored token"
                cut_completions.append(cut_completion)
            groups.append(replace(group, answers=tuple(cut_completions)))
    return Batch(groups)


def sum_to_shared_length(batch: Batch, values: Tensor) -> Tensor:
    """Add up the values of each pair's two completions as far as their shared length. [tokens] -> [pairs, 2]"""
    shared_length = by_pair(batch, batch.lengths).amin(dim=1, keepdim=True)  # [pairs, 1]
    first_token = by_pair(batch, batch.lengths.cumsum(0) - batch.lengths)  # [pairs, 2]
    # In double precision, since each sum is the difference of two running totals over the whole micro-batch.
    total_before = F.pad(values.double().cumsum(0), (1, 0))  # [tokens + 1]
    sums = total_before[first_token + shared_length] - total_before[first_token]
    return sums.to(values.dtype)
