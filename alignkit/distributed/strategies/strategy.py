"""Gradients and optimizer steps for replicated weights: on one process, or under DDP."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from alignkit.config.schema import Train
from alignkit.models.network import Network
from alignkit.models.runner import Host

#: The name under which the weights themselves stand among a parameter's optimizer moments.
WEIGHTS = "weights"


class Strategy(Host):
    #: Whether each rank holds only a part of the trained state.
    sharded = False

    def __init__(self, network: Network, options: Train, accelerator: Accelerator) -> None:
        super().__init__(network)
        self._options, self._accelerator = options, accelerator
        assert options.learning_rate is not None, "the method's default is filled in before the run"
        self.peak_learning_rate = options.learning_rate
        self.trainable = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.state_kinds = (WEIGHTS, "exp_avg", "exp_avg_sq") if options.optim == "adamw_torch" else (WEIGHTS,)
        self.steps = 0
        #: `module` is what wraps the network: only a forward pass through it exchanges gradients.
        self.module, self._optimizer = self._prepare()

    @property
    def pending_bytes(self) -> int:
        """What the first step will take on this device, for gradients and moments."""
        return 4 * len(self.state_kinds) * sum(p.numel() for p in self.trainable.values())

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Surrounds a micro-batch's forward and backward pass."""
        return nullcontext() if last else self._accelerator.no_sync(self.module)

    def backward(self, loss: Tensor) -> None:
        """`loss` is this micro-batch's share of the whole update's loss."""
        (loss * self._accelerator.num_processes).backward()  # the ranks' gradients are averaged

    def step(self, learning_rate: float) -> float:
        """Apply the gradients, and return their norm before clipping."""
        for parameter in self.trainable.values():
            if parameter.grad is None:  # under ZeRO its moments would decay, so here too
                parameter.grad = torch.zeros_like(parameter)
        norm = nn.utils.clip_grad_norm_(self.trainable.values(), self._options.max_grad_norm or float("inf"))
        self._set_learning_rate(learning_rate)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.steps += 1
        return float(norm)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Every trained parameter, whole and by name. All ranks must read it to the end."""
        return ((name, parameter.detach()) for name, parameter in self.trainable.items())

    def own_state(self, kind: str) -> dict[str, Tensor]:
        """One of `state_kinds` by name, as views that the next step changes. It asks no other rank.

        If `sharded`, they are flat pieces, which in the ranks' order make up the whole and perhaps some padding.
        """
        return {name: p.detach() if kind == WEIGHTS else self._moments(p)[kind] for name, p in self.trainable.items()}

    def load_state(self, state: Mapping[str, Mapping[str, Tensor]], steps: int) -> None:
        """The values are flat, and may end in padding."""
        for kind in self.state_kinds:
            for name, tensor in self.own_state(kind).items():
                tensor.copy_(state[kind][name][: tensor.numel()].view(tensor.shape))
        self._set_steps(steps)

    def _prepare(self) -> tuple[Any, Optimizer]:
        module = self._accelerator.prepare_model(self.network)
        return module, self._new_optimizer()

    def _new_optimizer(self) -> Optimizer:
        options = self._options
        is_matrix = {p: len(getattr(p, "ds_shape", p.shape)) > 1 for p in self.trainable.values()}
        groups = [
            {"params": parameters, "weight_decay": options.weight_decay if decayed else 0.0}
            for decayed in (True, False)
            if (parameters := [p for p, matrix in is_matrix.items() if matrix == decayed])
        ]
        if options.optim == "sgd":
            return torch.optim.SGD(groups, lr=0.0)
        betas = (options.adam_beta1, options.adam_beta2)
        return torch.optim.AdamW(groups, lr=0.0, betas=betas, eps=options.adam_epsilon, fused=True)

    def _moments(self, parameter: Tensor) -> dict[str, Tensor]:
        state: dict[str, Any] = self._optimizer.state[parameter]
        if not state:  # the optimizer makes them at its first step
            state.update({kind: torch.zeros_like(parameter) for kind in self.state_kinds[1:]})
            state["step"] = parameter.new_zeros(())
        return state

    def _set_learning_rate(self, learning_rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate

    def _set_steps(self, steps: int) -> None:
        self.steps = steps
        for state in self._optimizer.state.values():
            if "step" in state:
                state["step"].fill_(steps)
