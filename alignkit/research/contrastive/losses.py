"""The losses of SimCTG and CoNT."""

import torch
import torch.nn.functional as F
from torch import Tensor


def state_contrast(hidden: Tensor, margin: float) -> Tensor:
    """SimCTG's hinge, summed over the ordered pairs of different places. [places, hidden] -> []"""
    unit = F.normalize(hidden.float(), dim=-1)
    with torch.autocast(hidden.device.type, enabled=False):
        return 2 * (margin - 1 + unit @ unit.T).relu().triu(1).sum()


def ranked_hinge(similarity: Tensor, quality: Tensor, margin: float, min_gap: float) -> Tensor:
    """CoNT's loss for candidates sorted by falling quality: the mean hinge at each distance in rank, summed.

    A pair whose qualities are within `min_gap` counts as 0. [candidates], [candidates] -> []
    """
    total = similarity.sum() * 0
    for gap in range(1, len(similarity)):
        hinge = (similarity[gap:] - similarity[:-gap] + margin * gap).relu()
        total = total + (hinge * (quality[:-gap] - quality[gap:] > min_gap)).mean()
    return total
