"""How many rounds a run has, and each one's learning rate."""

import logging
import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from alignkit.config.schema import Train

logger = logging.getLogger(__name__)


def total_steps(options: Train, rounds_per_epoch: int) -> int:
    return options.max_steps or math.ceil(round(options.num_train_epochs * rounds_per_epoch, 9)) or 1


def rate_factors(options: Train, batches: int) -> Callable[[int], float]:
    """transformers' schedule, as the share of the peak rate in each round from 0. It has no state to save."""
    warmup = math.ceil(options.warmup_steps * (batches if options.warmup_steps < 1 else 1))
    if warmup >= batches > 1:
        logger.warning("train.warmup_steps: the run ends after %d rounds, before its warm-up does.", batches)
    stand_in = torch.optim.SGD([torch.zeros(())], lr=1.0)
    (factor,) = get_scheduler(options.lr_scheduler_type, stand_in, warmup, batches).lr_lambdas
    return lambda index: float(factor(index))
