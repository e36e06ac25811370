"""Losses against degeneration."""

import torch
import torch.nn.functional as F
from torch import Tensor

#: The least value of 1 - p, as in Welleck et al. (2020). Below it, float32 has too few digits for the gradient.
FLOOR = 1e-5


def unlikelihood(logp: Tensor) -> Tensor:
    """-log(1 - p)"""
    return -(-logp.expm1()).clamp(min=FLOOR).log()


def likelihood_and_unlikelihood(logp: Tensor, alpha: float) -> Tensor:
    """The first column is the token to learn, and the others are to avoid; -inf is none. [tokens, picks] -> [tokens]"""
    return alpha * unlikelihood(logp[:, 1:]).sum(1) - logp[:, 0].nan_to_num(nan=torch.nan, neginf=0.0)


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


def marginal_nll(log_weights: Tensor, logp: Tensor, per_token: bool) -> Tensor:
    """Of an answer under a mixture that is drawn from once, or for each token. [parts], [parts, tokens] -> []"""
    return -(log_weights[:, None] + (logp if per_token else logp.sum(1, keepdim=True))).logsumexp(0).sum()


def retrieval_nll(queries: Tensor, keys: Tensor, positive: Tensor, allowed: Tensor) -> Tensor:
    """-log of the share that each query gives to its positive keys. The masks are [queries, keys]. [queries]"""
    scores = (queries @ keys.T / keys.shape[1] ** 0.5).masked_fill(~allowed, -torch.inf)
    return scores.logsumexp(1) - scores.masked_fill(~positive, -torch.inf).logsumexp(1)
