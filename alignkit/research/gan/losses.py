"""The losses and gradient estimators of the language GANs, as pure tensor functions."""

import torch
import torch.nn.functional as F
from torch import Tensor


def discriminator_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The binary cross-entropy of each of `logits` [n] against its label in `labels` [n]. [n]"""
    # -log D for the label 1, and -log(1 - D) for the label 0, where D = sigmoid(logit)
    return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), reduction="none")


def rank_score(features: Tensor, references: Tensor, comparisons: Tensor, gamma: float) -> Tensor:
    """RankGAN's R: how each text ranks against a comparison set in similarity to the references. [texts]

    The arguments are the features of the texts [texts, hidden], of the references [references, hidden] and of the
    comparison set [comparisons, hidden]. `gamma` multiplies the cosine similarities.
    """

    def similarity_to_references(texts: Tensor) -> Tensor:
        return gamma * F.normalize(texts, dim=1) @ F.normalize(references, dim=1).T

    similarity = similarity_to_references(features)  # [texts, references]
    comparison_similarity = similarity_to_references(comparisons)  # [comparisons, references]
    # R(s) = mean_u exp(sim(s, u)) / (exp(sim(s, u)) + sum_c exp(sim(c, u)))
    return torch.sigmoid(similarity - comparison_similarity.logsumexp(0)).mean(1)


def transport_plan(cost: Tensor, iterations: int) -> Tensor:
    """The optimal transport plan with uniform marginals, by IPOT (Xie et al., 2018). [n, m] -> [n, m]"""
    n, m = cost.shape
    kernel = (-cost).exp()
    plan = torch.ones_like(cost)
    column_scale = cost.new_full([m], 1 / m)
    for _ in range(iterations):
        # Q = exp(-C) * T;  a = 1 / (n Q b);  b = 1 / (m Q' a);  T = diag(a) Q diag(b)
        unscaled = kernel * plan
        row_scale = 1 / (n * unscaled @ column_scale)
        column_scale = 1 / (m * unscaled.T @ row_scale)
        plan = row_scale[:, None] * unscaled * column_scale
    return plan


def feature_movers_distance(fake: Tensor, real: Tensor, iterations: int) -> Tensor:
    """The cost, a scalar, of moving the features `fake` [n, hidden] onto the features `real` [m, hidden].

    The transport plan takes `iterations` of IPOT, and carries no gradient.
    """
    # C_ij = 1 - cos(fake_i, real_j)
    cost = 1 - F.normalize(fake, dim=1) @ F.normalize(real, dim=1).T
    plan = transport_plan(cost.detach().double(), iterations).to(cost.dtype)
    # distance = sum_ij T_ij * C_ij
    return (plan * cost).sum()


def conditional_gumbels(logp: Tensor, winners: Tensor, uniform: Tensor) -> Tensor:
    """Draw z = log p + Gumbel noise, given that argmax z is `winners` (Maddison et al., 2014). [rows, choices]

    `logp` [rows, choices] is normalised, `winners` [rows] holds indices, and `uniform` [rows, choices] is uniform
    noise. The result is differentiable in `logp`.
    """
    # E_i = -log(uniform_i) is exponentially distributed.
    log_exponentials = uniform.clamp(1e-12, 1 - 1e-7).log().neg().log()
    winner_log_exponential = log_exponentials.gather(1, winners[:, None])  # [rows, 1]
    # z_i = -log(E_i / p_i + E_winner), and z_winner = -log(E_winner)
    negated = torch.logaddexp(log_exponentials - logp, winner_log_exponential)
    return -negated.scatter(1, winners[:, None], winner_log_exponential)


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """The straight-through estimator: a tensor that equals `value` and has the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())
