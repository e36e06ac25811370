"""The strategy of a second learner, which is whole on every rank however the policy is sharded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from alignkit.distributed.strategies.strategy import Strategy


class ReplicatedStrategy(Strategy):
    """Trains a network without a DDP or DeepSpeed wrapper, and averages its gradients with one all-reduce.

    The weights are frozen outside the network's own updates, so that the policy's loss may pass through it.
    """

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        """Unfreeze the weights for one micro-batch's forward and backward pass."""
        self._set_requires_grad(True)
        try:
            yield
        finally:
            self._set_requires_grad(False)

    def step(self, learning_rate: float) -> float:
        """Average the gradients over the ranks, make one optimizer step, and return the gradient norm."""
        if self._accelerator.num_processes > 1:
            parameters = list(self.trainable.values())
            gradients = torch.cat([_flat_gradient(parameter) for parameter in parameters])
            torch.distributed.all_reduce(gradients)
            gradients.div_(self._accelerator.num_processes)
            means = gradients.split([parameter.numel() for parameter in parameters])
            for parameter, mean in zip(parameters, means, strict=True):
                parameter.grad = mean.view_as(parameter)
        return super().step(learning_rate)

    def _prepare(self) -> tuple[Any, Optimizer]:
        self._set_requires_grad(False)
        return self.network.to(self._accelerator.device), self._new_optimizer()

    def _set_requires_grad(self, requires_grad: bool) -> None:
        for parameter in self.trainable.values():
            parameter.requires_grad_(requires_grad)


def _flat_gradient(parameter: torch.Tensor) -> torch.Tensor:
    if parameter.grad is None:
        return torch.zeros_like(parameter).flatten()
    return parameter.grad.flatten()
