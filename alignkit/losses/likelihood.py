"""Losses against degeneration."""

import torch
from torch import Tensor

#: The least value of 1 - p, as in Welleck et al. (2020). Below it, float32 has too few digits for the gradient.
FLOOR = 1e-5


def unlikelihood(logp: Tensor) -> Tensor:
    """-log(1 - p)"""
    return -(-logp.expm1()).clamp(min=FLOOR).log()


def likelihood_and_unlikelihood(logp: Tensor, alpha: float) -> Tensor:
    """The first column is the token to learn, and the others are to avoid; -inf is none. [tokens, picks] -> [tokens]"""
    return alpha * unlikelihood(logp[:, 1:]).sum(1) - logp[:, 0].nan_to_num(nan=torch.nan, neginf=0.0)
