"""The losses and divergences of DPO's variants, as TRL's `DPOTrainer` defines them.

A completion's log-ratio is log(pi / pi_ref), and its reward is beta times that. A pair's margin is the reward of its
chosen completion minus that of its rejected one. Every tensor has the shape [pairs] unless it says otherwise.
"""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from alignkit.losses.preference import bradley_terry

Divergence = Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]
#: The alpha-divergence's exponent is clamped to this, so that its power fits float32.
MAX_EXPONENT = 80.0


def f_divergence_score(log_ratio: Tensor, divergence: Divergence, alpha: float) -> Tensor:
    """Compute f'(t) for t = pi / pi_ref, which takes the log-ratio's place in f-DPO (Wang et al., 2023).

    Args:
        log_ratio: log t, in any shape.
        divergence: The divergence that keeps the policy near the reference model. `reverse_kl` is plain DPO.
        alpha: The coefficient of `alpha_divergence`, which becomes `reverse_kl` at 1.
    """
    if divergence == "forward_kl":
        # f'(t) = 1 - 1 / t
        return -torch.expm1(-log_ratio)
    if divergence == "js_divergence":
        # f'(t) = log(2t / (1 + t))
        return math.log(2) + F.logsigmoid(log_ratio)
    if divergence == "alpha_divergence" and alpha != 1:
        # f'(t) = (t^(alpha - 1) - 1) / (alpha - 1)
        exponent = ((alpha - 1) * log_ratio).clamp(max=MAX_EXPONENT)
        return torch.expm1(exponent) / (alpha - 1)
    return log_ratio


def exo(margin: Tensor, label_smoothing: float) -> Tensor:
    """Compute EXO's loss (Ji et al., 2024): the KL divergence of the policy's preference from the smoothed label."""
    # With q = sigmoid(margin): L = q * log(q / (1 - e)) + (1 - q) * log((1 - q) / e)
    chosen_term = torch.sigmoid(margin) * (F.logsigmoid(margin) - math.log1p(-label_smoothing))
    rejected_term = torch.sigmoid(-margin) * (F.logsigmoid(-margin) - math.log(label_smoothing))
    return chosen_term + rejected_term


def udpo(margin: Tensor, flip_rate: float) -> Tensor:
    """Compute the normalised UDPO loss, which is bounded, for labels that are flipped with probability `flip_rate`."""
    if flip_rate == 0:
        return bradley_terry(margin)
    flip_odds = flip_rate / (1 - flip_rate)
    scale = (1 + math.sqrt(flip_odds)) / (1 - math.sqrt(flip_odds))  # makes the steepest slope 1
    # L = -scale * log(sigmoid(margin) + flip_odds * sigmoid(-margin))
    return -scale * torch.logaddexp(F.logsigmoid(margin), math.log(flip_odds) + F.logsigmoid(-margin))


def discopop(margin: Tensor, tau: float) -> Tensor:
    """Compute DiscoPOP's loss (Lu et al., 2024): the sigmoid loss for low margins, and an exponential for high ones."""
    # With s = sigmoid(margin / tau): L = (1 - s) * -log sigmoid(margin) + s * exp(-margin)
    logistic_term = torch.sigmoid(-margin / tau) * bradley_terry(margin)
    # In log space, since exp(-margin) overflows where s is zero.
    exponential_term = torch.exp(F.logsigmoid(margin / tau) - margin)
    return logistic_term + exponential_term


def nca(chosen_reward: Tensor, rejected_reward: Tensor) -> Tensor:
    """Compute NCA's loss on pairs (Chen et al., 2024): it classifies the chosen completion against both as noise."""
    # L = -log sigmoid(r_chosen) - (log sigmoid(-r_chosen) + log sigmoid(-r_rejected)) / 2
    noise_term = (F.logsigmoid(-chosen_reward) + F.logsigmoid(-rejected_reward)) / 2
    return -F.logsigmoid(chosen_reward) - noise_term


def bco(chosen_reward: Tensor, rejected_reward: Tensor) -> Tensor:
    """Compute BCO's loss on pairs (Jung et al., 2024): each reward is the logit of its completion being chosen."""
    # L = -log sigmoid(r_chosen) - log sigmoid(-r_rejected)
    return -F.logsigmoid(chosen_reward) - F.logsigmoid(-rejected_reward)


def sppo(chosen_log_ratio: Tensor, rejected_log_ratio: Tensor, beta: float) -> Tensor:
    """Compute SPPO's loss with hard labels (Wu et al., 2024): the log-ratios' squared distances from their targets."""
    target = 1 / (2 * beta)
    return (chosen_log_ratio - target) ** 2 + (rejected_log_ratio + target) ** 2


def apo_zero(chosen_reward: Tensor, rejected_reward: Tensor) -> Tensor:
    """Compute APO-zero's loss (D'Oosterlinck et al., 2024): it raises the chosen reward and lowers the rejected one."""
    # L = 1 - sigmoid(r_chosen) + sigmoid(r_rejected)
    return torch.sigmoid(-chosen_reward) + torch.sigmoid(rejected_reward)


def apo_down(chosen_reward: Tensor, rejected_reward: Tensor) -> Tensor:
    """Compute APO-down's loss (D'Oosterlinck et al., 2024): it lowers both rewards, and the rejected one further."""
    # L = sigmoid(r_chosen) + 1 - sigmoid(r_chosen - r_rejected)
    return torch.sigmoid(chosen_reward) + torch.sigmoid(rejected_reward - chosen_reward)


def aot(higher: Tensor, lower: Tensor, beta: float, label_smoothing: float) -> Tensor:
    """Compute AOT's loss (Melnyk et al., 2024), which wants each quantile of `higher` above the same one of `lower`.

    Both are sorted first, so the result has one loss for each quantile, and not for each pair.
    """
    gap = higher.sort(stable=True).values - lower.sort(stable=True).values
    return bradley_terry(beta * gap, label_smoothing)
