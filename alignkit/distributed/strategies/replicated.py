"""The backend of a second player: whole on every rank, whatever wraps the policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from alignkit.distributed.strategies.strategy import Strategy


class ReplicatedStrategy(Strategy):
    """Its weights are frozen outside its own updates, so that the policy's loss may pass through it."""

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        self._unfreeze(True)
        try:
            yield
        finally:
            self._unfreeze(False)

    def step(self, learning_rate: float) -> float:
        if self._accelerator.num_processes > 1:
            parameters = list(self.trainable.values())
            own = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
            torch.distributed.all_reduce(own)
            means = own.div_(self._accelerator.num_processes).split([p.numel() for p in parameters])
            for parameter, mean in zip(parameters, means, strict=True):
                parameter.grad = mean.view_as(parameter)
        return super().step(learning_rate)

    def _prepare(self) -> tuple[Any, Optimizer]:
        self._unfreeze(False)
        return self.network.to(self._accelerator.device), self._new_optimizer()

    def _unfreeze(self, trained: bool) -> None:
        for parameter in self.trainable.values():
            parameter.requires_grad_(trained)
