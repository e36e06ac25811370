"""Noise that swaps tokens for others. Both kinds are symmetric, and end in the uniform distribution."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

#: The share of a token's jumps that go anywhere, so that every token can reach every other.
LEAK = 0.01


class Transitions(Protocol):
    def __call__(self, p: Tensor, earlier: Tensor, level: Tensor) -> Tensor:
        """Distributions, noised from one level to a lower one. [places, vocabulary], [places], [places]"""


def uniform(p: Tensor, earlier: Tensor, level: Tensor) -> Tensor:
    kept = (level / earlier)[:, None]
    return kept.to(p.dtype) * p + ((1 - kept) / p.shape[1]).to(p.dtype)


@dataclass(frozen=True)
class Neighbours:
    """exp(a R), for the rates R of a graph. At each level, as many tokens have moved as under uniform noise."""

    rates: Tensor
    modes: Tensor

    @classmethod
    def of(cls, nearest: Tensor) -> "Neighbours":
        """[vocabulary, neighbours]"""
        size = len(nearest)
        links = torch.zeros(size, size, dtype=torch.float64, device=nearest.device).scatter_(1, nearest, 1)
        links = (links + links.T) / (2 * nearest.shape[1]) + LEAK / size
        return cls(*torch.linalg.eigh(links - links.sum(1).diag()))

    def __call__(self, p: Tensor, earlier: Tensor, level: Tensor) -> Tensor:
        decay = ((self.age(level) - self.age(earlier))[:, None] * self.rates.clamp(max=0)).exp()
        return ((p.double() @ self.modes * decay) @ self.modes.T).clamp(min=0).to(p.dtype)

    def age(self, level: Tensor) -> Tensor:
        """The a at which the mean of all modes but the lasting one has decayed to the level."""
        ages = F.pad(torch.logspace(-6, 3.5, 400, dtype=torch.float64, device=level.device), (1, 0))
        left = (ages[:, None] * self.rates[:-1]).exp().mean(1)
        return level.new_tensor(np.interp(-level.cpu().numpy(), -left.cpu().numpy(), ages.cpu().numpy()))


def nearest_tokens(embeddings: Tensor, count: int) -> Tensor:
    """By cosine. [vocabulary, count]"""
    unit = F.normalize(embeddings.double(), dim=1)
    return (unit @ unit.T).fill_diagonal_(-2).topk(min(count, len(unit) - 1)).indices


def posterior(move: Transitions, clean: Tensor, noisy: Tensor, earlier: Tensor, level: Tensor) -> Tensor:
    """Of the earlier token, given the noisy one and a distribution of the clean one. [places, vocabulary]"""
    reached = move(F.one_hot(noisy, clean.shape[1]).to(clean.dtype), earlier, level)
    joint = reached * move(clean, torch.ones_like(earlier), earlier)
    return joint / joint.sum(1, keepdim=True).clamp(min=1e-30)
