"""Forward processes that swap tokens for others. Both are symmetric, and end in the uniform distribution."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

#: The share of a token's jumps that go anywhere, so that every token can reach every other.
LEAK = 0.01


class Transitions(Protocol):
    """A forward process over tokens."""

    def __call__(self, probabilities: Tensor, earlier_level: Tensor, level: Tensor) -> Tensor:
        """Noise distributions [tokens, vocabulary] from one signal level [tokens] to a lower one [tokens]."""


def uniform(probabilities: Tensor, earlier_level: Tensor, level: Tensor) -> Tensor:
    """The `Transitions` in which a token is kept with probability level / earlier_level, or else drawn uniformly."""
    dtype = probabilities.dtype
    kept = (level / earlier_level)[:, None]
    redrawn = (1 - kept) / probabilities.shape[1]
    return kept.to(dtype) * probabilities + redrawn.to(dtype)


@dataclass(frozen=True)
class NeighborTransitions:
    """The `Transitions` exp(a R), where R is the rate matrix of a nearest-neighbour graph.

    The duration a is chosen so that at each level as many tokens have moved as under uniform noise.
    """

    #: R's eigenvalues, in rising order. The last is 0, and belongs to the uniform distribution. [vocabulary]
    eigenvalues: Tensor
    #: R's eigenvectors, as columns. [vocabulary, vocabulary]
    eigenvectors: Tensor

    @classmethod
    def of(cls, nearest: Tensor) -> "NeighborTransitions":
        """Build them from each token's nearest tokens. [vocabulary, neighbours]"""
        vocab_size, num_neighbors = nearest.shape
        links = torch.zeros(vocab_size, vocab_size, dtype=torch.float64, device=nearest.device).scatter_(1, nearest, 1)
        links = (links + links.T) / (2 * num_neighbors) + LEAK / vocab_size
        rates = links - links.sum(1).diag()
        return cls(*torch.linalg.eigh(rates))

    def __call__(self, probabilities: Tensor, earlier_level: Tensor, level: Tensor) -> Tensor:
        duration = self.duration(level) - self.duration(earlier_level)
        decay = (duration[:, None] * self.eigenvalues.clamp(max=0)).exp()
        coefficients = probabilities.double() @ self.eigenvectors * decay
        return (coefficients @ self.eigenvectors.T).clamp(min=0).to(probabilities.dtype)

    def duration(self, level: Tensor) -> Tensor:
        """The a at which the mean of exp(a * eigenvalue), without the eigenvalue 0, has fallen to `level`."""
        durations = F.pad(torch.logspace(-6, 3.5, 400, dtype=torch.float64, device=level.device), (1, 0))
        levels = (durations[:, None] * self.eigenvalues[:-1]).exp().mean(1)
        # The levels are negated because `interp` needs them to rise.
        return level.new_tensor(np.interp(-level.cpu().numpy(), -levels.cpu().numpy(), durations.cpu().numpy()))


def nearest_tokens(embeddings: Tensor, count: int) -> Tensor:
    """Each token's nearest other tokens, by cosine similarity. [vocabulary, hidden] -> [vocabulary, count]"""
    normalized = F.normalize(embeddings.double(), dim=1)
    similarities = (normalized @ normalized.T).fill_diagonal_(-2)
    return similarities.topk(min(count, len(embeddings) - 1)).indices


def posterior(transitions: Transitions, clean: Tensor, noisy: Tensor, earlier_level: Tensor, level: Tensor) -> Tensor:
    """The distribution of the earlier token x_s. [tokens, vocabulary]

    Args:
        clean: A distribution of the clean token x_0. [tokens, vocabulary]
        noisy: The noisy token x_t. [tokens]
        earlier_level: The signal level at time s. [tokens]
        level: The signal level at time t. [tokens]
    """
    # q(x_s | x_t, x_0) is proportional to q(x_t | x_s) q(x_s | x_0). By symmetry, the first factor is x_t noised.
    likelihood = transitions(F.one_hot(noisy, clean.shape[1]).to(clean.dtype), earlier_level, level)
    joint = likelihood * transitions(clean, torch.ones_like(earlier_level), earlier_level)
    return joint / joint.sum(1, keepdim=True).clamp(min=1e-30)
