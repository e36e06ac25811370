"""The same under DeepSpeed ZeRO, where optimizer state, gradients or the weights too are sharded."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from deepspeed import utils
from torch import Tensor
from torch.optim import Optimizer

from alignkit.distributed.strategies.strategy import WEIGHTS, Strategy
from alignkit.distributed.strategies.zero_generation import gathered
from alignkit.models.network import Network


class ZeroStrategy(Strategy):
    lockstep = sharded = True

    @property
    def pending_bytes(self) -> int:
        stage, ranks = self.module.zero_optimization_stage(), self._accelerator.num_processes
        size: int = 4 * sum(getattr(p, "ds_numel", p.numel()) for p in self.trainable.values())
        makes_moments = stage == 3 and not self.module.zero_use_cpu_optimizer()  # the others have theirs
        return size if stage == 1 else size * (len(self.state_kinds) if makes_moments else 2) // ranks

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        self.module.set_gradient_accumulation_boundary(last)
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        self.module.backward(loss * self._accelerator.num_processes)

    def step(self, learning_rate: float) -> float:
        self._set_learning_rate(learning_rate)
        self.module.step()
        self.steps += 1
        # DeepSpeed skips a step whose gradient is not finite, and keeps the last norm.
        return float(self.module.get_global_grad_norm() or 0) if self.module.was_step_applied() else math.nan

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.trainable.items():
            yield name, utils.safe_get_full_fp32_param(parameter)

    def own_state(self, kind: str) -> dict[str, Tensor]:
        if kind != WEIGHTS and not self.steps:  # the optimizer makes its moments at the first step
            return {name: torch.zeros_like(piece) for name, piece in self.own_state(WEIGHTS).items()}
        key, pieces = None if kind == WEIGHTS else kind, {}
        for name, parameter in self.trainable.items():
            # DeepSpeed's public getters communicate, or copy offloaded state to the GPU.
            if hasattr(parameter, "ds_id"):
                pieces[name] = self.module.optimizer._get_fp32_opt_state_partition(parameter, True, key)[0].detach()
            elif (mapping := vars(parameter)["_hp_mapping"]) is not None:
                pieces[name] = mapping.get_hp_fragment(key).detach()
        return pieces

    def load_state(self, state: Mapping[str, Mapping[str, Tensor]], steps: int) -> None:
        self._write(WEIGHTS, state[WEIGHTS])
        # A step of size zero makes the optimizer's moments exist, and copies the master weights into the model.
        with self.accumulating(last=True):
            self.backward(self.module(self._nothing))
        self.step(0.0)
        for kind in self.state_kinds[1:]:
            self._write(kind, state[kind])
        self._set_steps(steps)

    def independent(self, network: Network) -> AbstractContextManager[Any]:
        if self.module.zero_optimization_stage() < 3:
            return nullcontext()
        self.module.empty_partition_cache()
        return gathered(network, self._accelerator.device)

    def _prepare(self) -> tuple[Any, Optimizer]:
        # Beside weights that were sharded as they loaded, DeepSpeed casts none, and wants all in one type.
        for dtype in {p.dtype for p in self.trainable.values() if hasattr(p, "ds_id")}:
            for parameter in (p for p in self.trainable.values() if not hasattr(p, "ds_id")):
                parameter.data = parameter.data.to(dtype)
        optimizer = self._new_optimizer()
        module, _ = self._accelerator.prepare(self.network, optimizer)
        self._optimizer = module.basic_optimizer
        if self.state_kinds[1:] and module.zero_optimization_stage() < 3:
            # ZeRO-1 and -2 look for the moments of all groups after the first group's first step.
            for shard in (p for group in self._optimizer.param_groups for p in group["params"]):
                self._moments(shard)
        return module, self._optimizer

    def _write(self, kind: str, values: Mapping[str, Tensor]) -> None:
        for name, parameter in self.trainable.items():
            value = values[name].flatten()[: getattr(parameter, "ds_numel", None)].to(self._accelerator.device)
            if hasattr(parameter, "ds_id"):
                # ZeRO-3's setter for whole values fails on a size that the ranks do not divide.
                ranks = self._accelerator.num_processes
                value = F.pad(value, (0, -len(value) % ranks)).chunk(ranks)[self._accelerator.process_index]
                set_weights, set_moment = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
            else:
                set_weights, set_moment = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
            if kind == WEIGHTS:
                set_weights(parameter, value)
            else:
                set_moment(parameter, value, kind)

    @staticmethod
    def _nothing(network: Network) -> Tensor:
        return torch.sum(network.hidden_states([(0, 0)])[0]) * 0
