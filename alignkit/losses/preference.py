"""Losses on compared or labelled completions.

A pair's margin is the reward of its chosen completion minus that of its rejected one.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def bradley_terry(margin: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Compute the Bradley-Terry loss, -log P(chosen beats rejected). It is DPO's sigmoid loss.

    Args:
        margin: The margin of each pair. [pairs]
        label_smoothing: The probability e with which a label is assumed to be wrong.

    Returns:
        The loss of each pair. [pairs]
    """
    # L = -(1 - e) * log sigmoid(margin) - e * log sigmoid(-margin)
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def robust_bradley_terry(margin: Tensor, flip_rate: float) -> Tensor:
    """Compute Robust DPO's loss (Chowdhury et al., 2024): an unbiased estimate of the loss on clean labels.

    Args:
        margin: The margin of each pair. [pairs]
        flip_rate: The probability e with which each label has been flipped.

    Returns:
        The loss of each pair. [pairs]
    """
    loss_as_labelled = bradley_terry(margin)
    loss_if_flipped = bradley_terry(-margin)
    # L = ((1 - e) * L(margin) - e * L(-margin)) / (1 - 2e)
    return ((1 - flip_rate) * loss_as_labelled - flip_rate * loss_if_flipped) / (1 - 2 * flip_rate)


def hinge(margin: Tensor) -> Tensor:
    """Compute the hinge loss of each pair from its margin. [pairs] -> [pairs]"""
    # L = max(0, 1 - margin)
    return torch.relu(1 - margin)


def ipo(log_ratio_margin: Tensor, beta: float) -> Tensor:
    """Compute IPO's loss (Azar et al., 2023): the squared distance of a margin from its target.

    Args:
        log_ratio_margin: h, the chosen completion's log(pi / pi_ref) minus the rejected one's. [pairs]
        beta: The strength of the regularisation; the paper's tau.

    Returns:
        The loss of each pair. [pairs]
    """
    # L = (h - 1 / (2 * beta))^2
    return (log_ratio_margin - 1 / (2 * beta)) ** 2


def log_odds(logp: Tensor) -> Tensor:
    """Compute log(p / (1 - p)) from log p, element by element. It stays finite even where p rounds to 1."""
    logp = logp.clamp(max=-torch.finfo(logp.dtype).eps)
    # Two forms of log(1 - p), each of which is accurate on one side of p = 1/2.
    for_large_p = torch.log(-torch.expm1(logp))
    # The clamp keeps this form finite where it is not used, since `where` would pass on a NaN gradient.
    for_small_p = torch.log1p(-logp.clamp(max=-0.5).exp())
    log_one_minus_p = torch.where(logp > -math.log(2), for_large_p, for_small_p)
    return logp - log_one_minus_p


def kahneman_tversky(gain: Tensor, desirable: Tensor) -> Tensor:
    """Compute KTO's loss (Ethayarajh et al., 2024), before the weights of the two labels.

    Args:
        gain: Each completion's reward minus the KL baseline. [completions]
        desirable: Whether each completion is labelled good. [completions]

    Returns:
        The loss of each completion. [completions]
    """
    # L = 1 - sigmoid(gain) = sigmoid(-gain) if desirable, and else 1 - sigmoid(-gain) = sigmoid(gain)
    return torch.sigmoid(torch.where(desirable, -gain, gain))


def plackett_luce(margin: Tensor, winners: Tensor, num_completions: int) -> Tensor:
    """Compute the Plackett-Luce loss of rankings from the margins of their pairs.

    Args:
        margin: The margin of each pair. [pairs]
        winners: The index of each pair's chosen completion. [pairs]
        num_completions: The number of completions in all rankings together.

    Returns:
        For each completion, -log P(it is picked before all that it beats); 0 if it beats none. [completions]
    """
    # L_i = log(1 + sum_j exp(-margin_ij)), over the completions j that i beats.
    # As in logsumexp, each sum is shifted by its largest exponent so that it cannot overflow.
    shift = margin.new_zeros(num_completions).scatter_reduce(0, winners, -margin.detach(), "amax")  # [completions]
    shifted_one = (-shift).exp()  # [completions]
    shifted_terms = (-margin - shift[winners]).exp()  # [pairs]
    shifted_sum = shifted_one.index_add(0, winners, shifted_terms)  # [completions]
    return shift + shifted_sum.log()
