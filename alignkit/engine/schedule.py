"""How many steps a run has, and the learning rate of each."""

import logging
import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from alignkit.config.training import Train

logger = logging.getLogger(__name__)


def total_steps(options: Train, steps_per_epoch: int) -> int:
    """`train.max_steps`, or else the steps of `train.num_train_epochs`, rounded up."""
    if options.max_steps:
        return options.max_steps
    steps = round(options.num_train_epochs * steps_per_epoch, 9)  # 1.1 * 50 is a little above 55
    return max(math.ceil(steps), 1)


def learning_rate_factors(options: Train, num_steps: int) -> Callable[[int], float]:
    """transformers' schedule as a function: from a step's index to its share of the peak learning rate.

    A function has no state, so a checkpoint need not save one.
    """
    is_ratio = options.warmup_steps < 1
    warmup_steps = math.ceil(options.warmup_steps * num_steps if is_ratio else options.warmup_steps)
    if warmup_steps >= num_steps > 1:
        logger.warning("train.warmup_steps: the run ends after %d steps, before its warm-up does.", num_steps)
    unused_optimizer = torch.optim.SGD([torch.zeros(())], lr=1.0)
    scheduler = get_scheduler(options.lr_scheduler_type, unused_optimizer, warmup_steps, num_steps)
    (factor,) = scheduler.lr_lambdas
    return lambda index: float(factor(index))
