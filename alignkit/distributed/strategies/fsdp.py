"""The strategy for FSDP, on PyTorch's `fully_shard`."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from alignkit.distributed.adamw_8bit import Fragment
from alignkit.distributed.strategies.fsdp_config import FSDPConfig
from alignkit.distributed.strategies.fsdp_sizes import autocast_head_bytes, unit_sizes
from alignkit.distributed.strategies.fsdp_units import is_gathered_rounded, layer_units
from alignkit.distributed.strategies.sharded_generation import announcing, fits_on_every_rank
from alignkit.distributed.strategies.strategy import Strategy
from alignkit.models.network import Network


class FSDPStrategy(Strategy):
    """Trains a network whose weights `fsdp_units.shard` has sharded. Gradients and moments are sharded like them.

    Between passes, every parameter is a `DTensor` of which this rank holds a range of rows. The optimizer works on
    those rows as plain tensors, so optimizer steps and checkpoints need no collective operation for each parameter.
    """

    lockstep = True
    sharded = True

    network: Any
    trainable: dict[str, Any]
    _has_gathered_all = False

    @property
    def generates_alone(self) -> bool:
        """Whether a pass inside `independent` needs no other rank, because all weights are gathered."""
        return self._has_gathered_all

    @property
    def pending_bytes(self) -> int:
        """The memory that training will allocate on this device, for gradients, moments and gathered weights."""
        num_local = sum(shard.numel() for shard in self._optimized.values())
        state_bytes = 4 * (1 + len(self._lazy_moment_kinds)) * num_local
        auxiliary_networks = [module for module in self.network.auxiliary.values() if isinstance(module, Network)]
        outer_bytes = 0
        layer_bytes = []
        for network in (self.network, *auxiliary_networks):
            sizes = unit_sizes(network, is_gathered_rounded(self.network), with_gradients=True)
            outer_bytes += sizes.outer
            layer_bytes += sizes.layers
        if FSDPConfig.of_launch().reshard_after_forward:
            gathered_layer_bytes = 2 * max(layer_bytes, default=0)  # while one layer computes, the next one arrives
        else:
            gathered_layer_bytes = sum(layer_bytes)
        head_bytes = autocast_head_bytes(self.network.transformer, self.network.dtype)
        return state_bytes + outer_bytes + head_bytes + gathered_layer_bytes

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Exchange gradients in every micro-batch. Until they are exchanged, they are whole on every rank."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        """Accumulate the gradient of `loss`, and show this rank's rows of it to the optimizer."""
        super().backward(loss)
        for name, parameter in self.trainable.items():
            if parameter.grad is not None:
                self._optimized[name].grad = parameter.grad.to_local()

    def step(self, learning_rate: float) -> float:
        """Clip the accumulated gradient, make one optimizer step, and return the gradient norm before clipping."""
        grad_norm = super().step(learning_rate)
        self.network.zero_grad()
        return grad_norm

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Gather and yield each trained parameter. All ranks must read it to the end."""
        for name, parameter in self.trainable.items():
            yield name, parameter.detach().full_tensor()

    @contextmanager
    def independent(self, network: Any) -> Iterator[None]:
        """Let the ranks make different numbers of forward passes through `network`, as in generation.

        All weights are gathered once if every rank has the memory for them. Otherwise the layers are gathered one at a
        time.
        """
        device = self._accelerator.device
        layers = layer_units(network)
        sizes = unit_sizes(network, is_gathered_rounded(self.network), with_gradients=False)
        fits = fits_on_every_rank(sizes.outer + sum(sizes.layers), device)
        self._has_gathered_all = fits
        try:
            self.network.unshard()
            network.unshard()
            for layer in layers:
                layer.set_reshard_after_forward(not fits)
                if fits:
                    layer.unshard()
            with announcing([] if fits else layers, _lend, device):
                yield
        finally:
            self._has_gathered_all = False
            reshard_after_forward = FSDPConfig.of_launch().reshard_after_forward
            for layer in layers:
                layer.set_reshard_after_forward(reshard_after_forward)
            self.network.reset_iter_state()

    def _prepare(self) -> tuple[Any, Optimizer]:
        # Routed experts get a gradient on some ranks only, and all ranks must exchange the same tensors.
        self.network.set_reduce_scatter_unused_params(True)
        with torch.no_grad():
            self._forward(lambda _: None)  # FSDP sets itself up in the first pass through the root unit
        return self._forward, self._new_optimizer()

    def _forward(self, call: Callable[..., Any]) -> Any:
        """Run the network's forward pass. If no backward pass follows, which would free gathered weights, free them."""
        if torch.is_grad_enabled():
            return self.network(call)
        try:
            return self.network(call)
        finally:
            self.network.reset_iter_state()

    @cached_property
    def _optimized(self) -> Mapping[str, Tensor]:
        """This rank's rows of each trained parameter, as views. A rank may have no rows of a small one."""
        return {name: parameter.detach().to_local() for name, parameter in self.trainable.items()}

    def _gradient_norm(self) -> Tensor:
        squared_norm = super()._gradient_norm().square()
        torch.distributed.all_reduce(squared_norm)
        return squared_norm.sqrt()

    def _fragments(self) -> list[Fragment]:
        """Say which part of each trained parameter this rank updates. FSDP cuts the rows as `torch.chunk` does."""
        fragments = []
        for name, shard in self._optimized.items():
            num_rows, *row_shape = self.trainable[name].shape
            row_size = math.prod(row_shape)
            rows_per_rank = math.ceil(num_rows / self._accelerator.num_processes)
            start = self._accelerator.process_index * rows_per_rank * row_size
            if shard.numel() > 0:
                fragments.append(Fragment(name, num_rows * row_size, start, start + shard.numel(), shard, offset=0))
        return fragments


def _lend(layer: Any) -> None:
    """Take part in gathering a layer that other ranks need."""
    layer.unshard()
    layer.reshard()
