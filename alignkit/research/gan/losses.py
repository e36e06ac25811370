"""Losses and estimators of the language GANs."""

import torch
import torch.nn.functional as F
from torch import Tensor


def discriminator_loss(logits: Tensor, wanted: Tensor) -> Tensor:
    """-log D for a wanted text, and -log(1 - D) for another."""
    return F.binary_cross_entropy_with_logits(logits, wanted.to(logits.dtype), reduction="none")


def rank_score(features: Tensor, references: Tensor, rivals: Tensor, gamma: float) -> Tensor:
    """RankGAN's R: each text's share, against all rivals, of the similarity to a reference; averaged over those."""
    own, others = (gamma * F.normalize(x, dim=1) @ F.normalize(references, dim=1).T for x in (features, rivals))
    return torch.sigmoid(own - others.logsumexp(0)).mean(1)


def transport_plan(cost: Tensor, iterations: int) -> Tensor:
    """The cheapest plan with uniform marginals, by IPOT (Xie et al., 2018). [n, m] -> [n, m]"""
    n, m = cost.shape
    kernel, plan, b = (-cost).exp(), torch.ones_like(cost), cost.new_full([m], 1 / m)
    for _ in range(iterations):
        q = kernel * plan
        a = 1 / (n * q @ b)
        b = 1 / (m * q.T @ a)
        plan = a[:, None] * q * b
    return plan


def feature_movers_distance(generated: Tensor, human: Tensor, iterations: int) -> Tensor:
    """The cost, as 1 - cosine, of moving one set of features onto the other. The plan carries no gradient."""
    cost = 1 - F.normalize(generated, dim=1) @ F.normalize(human, dim=1).T
    return (transport_plan(cost.detach().double(), iterations).to(cost.dtype) * cost).sum()


def gumbels_given(logp: Tensor, winners: Tensor, uniform: Tensor) -> Tensor:
    """log p plus Gumbel noise, drawn given that `winners` are the largest (Maddison et al., 2014). [rows, choices]"""
    arrivals = uniform.clamp(1e-12, 1 - 1e-7).log().neg().log()
    first = arrivals.gather(1, winners[:, None])
    return -torch.logaddexp(arrivals - logp, first).scatter(1, winners[:, None], first)


def straight_through(value: Tensor, slope_of: Tensor) -> Tensor:
    """The first's value with the second's gradient."""
    return value.detach() + (slope_of - slope_of.detach())
