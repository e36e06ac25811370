"""The losses of SimCTG and CoNT."""

import torch
import torch.nn.functional as F
from torch import Tensor


def state_contrast(hidden: Tensor, margin: float) -> Tensor:
    """SimCTG's hinge loss, summed over the ordered pairs of different tokens. [tokens, hidden] -> []"""
    normalized = F.normalize(hidden.float(), dim=-1)
    with torch.autocast(hidden.device.type, enabled=False):
        cosines = normalized @ normalized.T
        # max(0, margin - 1 + cosine(h_i, h_j)), which is symmetric, and so is twice its sum over i < j
        hinges = (margin - 1 + cosines).relu()
        return 2 * hinges.triu(1).sum()


def ranked_hinge(similarity: Tensor, quality: Tensor, margin: float, min_gap: float) -> Tensor:
    """CoNT's loss for one row's candidates: the mean hinge at each distance in rank, summed over the distances. []

    Args:
        similarity: Each candidate's cosine with the prompt. [candidates]
        quality: Each candidate's quality, in falling order. [candidates]
        margin: The lead in similarity that is asked for each position of lead in rank.
        min_gap: A pair whose qualities are within this counts as 0.
    """
    total = similarity.sum() * 0  # a zero that has a gradient, for a row with one candidate
    for distance in range(1, len(similarity)):
        # max(0, c_(i+d) - c_i + margin * d)
        hinges = (similarity[distance:] - similarity[:-distance] + margin * distance).relu()
        is_compared = quality[:-distance] - quality[distance:] > min_gap
        total = total + hinges.where(is_compared, 0).mean()
    return total
