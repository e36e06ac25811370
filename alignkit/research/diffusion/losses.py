"""Noise schedules and reverse steps. Time runs from 0, clean, to 1; a *level* is the signal's share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def cosine_level(time: Tensor, offset: float) -> Tensor:
    angle = (time.double() + offset) / (1 + offset) * math.pi / 2
    return (angle.cos().clamp(min=0) / math.cos(offset / (1 + offset) * math.pi / 2)).square().clamp(max=1)


def sqrt_level(time: Tensor) -> Tensor:
    """Diffusion-LM's, which leaves a little noise at time 0."""
    return (1 - (time + 1e-4).sqrt()).clamp(min=1e-5)


def noised(clean: Tensor, level: Tensor, noise: Tensor) -> Tensor:
    """[places, width], [places], [places, width]"""
    level = level[:, None].to(clean.dtype)
    return level.sqrt() * clean + (1 - level).sqrt() * noise


def gaussian_posterior(clean: Tensor, noisy: Tensor, level: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation at the `earlier` level, however far back. [places, width], [places, 1]"""
    level, earlier = level[:, None], earlier[:, None]
    beta = 1 - level / earlier
    mean = (earlier.sqrt() * beta * clean + (1 - beta).sqrt() * (1 - earlier) * noisy) / (1 - level)
    return mean, (beta * (1 - earlier) / (1 - level)).sqrt()


def categorical_kl(target: Tensor, model: Tensor) -> Tensor:
    """[places, choices] -> [places]"""
    return (torch.xlogy(target, target) - target * model.clamp(min=1e-30).log()).sum(1)


def almost_one_hot(tokens: Tensor, size: int, scale: float) -> Tensor:
    """A token as logits: +scale at its index, and -scale elsewhere. [places] -> [places, size]"""
    return scale * (2 * F.one_hot(tokens, size).float() - 1)


def leftward_timesteps(step: Tensor, place: Tensor, length: Tensor, count: int) -> Tensor:
    """AR-Diffusion's timestep, below `count`, of each place at the sentence's `step`."""
    x, y = (length - 1 - step).clamp(min=0), (step - length + 1).clamp(min=0)
    return (y + (count - 1 - y) * (place - x) / (2 * length - x)).round().clamp(0, count - 1)
