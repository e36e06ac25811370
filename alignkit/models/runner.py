"""Run a network over a batch of any size: in micro-batches, shared over the ranks, and gathered again in order."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.ranks import Ranks
from alignkit.core.terms import Term, Terms, Unit
from alignkit.core.user_code import no_silent_exit
from alignkit.models.finite import require_finite_weights
from alignkit.models.network import Network
from alignkit.models.packing.microbatches import automatic_budget, plan

T = TypeVar("T")

#: Given the network and a micro-batch, returns unreduced terms. It runs inside the wrapped module's forward pass.
Objective = Callable[[Any, Batch], Terms]
#: A micro-batch's indices into the batch, and the objective's terms for it.
Part = tuple[list[int], Terms]


class Host:
    """What wraps a network and its companions. Here nothing does; the engine's backends put DDP or ZeRO around it."""

    #: Whether all ranks must run the same number of forward passes.
    lockstep = False

    def __init__(self, network: Network) -> None:
        self.network = network
        self.module: Any = network

    def independent(self, network: Network) -> AbstractContextManager[Any]:
        """Inside, each rank may run the network or companion bare, as often as it likes, without gradients."""
        return nullcontext()


class ModelRunner:
    _out_of_memory = "Lower micro_batch_tokens (now {budget})."

    def __init__(self, host: Host, network: Network, ranks: Ranks, budget: int) -> None:
        """`network` is the host's own, or one of its companions."""
        self.host, self.network, self.ranks, self.budget = host, network, ranks, budget
        require_finite_weights(network)
        self.call(type(network).choose_layout)

    @classmethod
    def alone(cls, network: Network, budget: int | str) -> "ModelRunner":
        """For inference on one device."""
        tokens = budget if isinstance(budget, int) else automatic_budget(network, checkpointing=True)
        return cls(Host(network), network, Ranks(), tokens)

    def of(self, companion: Network) -> "ModelRunner":
        """The same for one of the network's companions."""
        runner = ModelRunner(self.host, companion, self.ranks, self.budget)
        runner._out_of_memory = self._out_of_memory
        return runner

    def solo(self) -> "ModelRunner":
        """For a replicated network: the same on this rank alone, whatever the others do."""
        return ModelRunner(self.host, self.network, Ranks(), self.budget)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """`function(network, *args)` without gradients. All ranks must call it together."""
        self.host.network.eval()
        with torch.no_grad(), self.explaining_memory(), no_silent_exit():
            result: T = self.host.module(lambda _: function(self.network, *args))
        return result

    @contextmanager
    def independent(self) -> Iterator[Network]:
        """The network, for passes without gradients whose number differs from rank to rank, as in generation."""
        with torch.no_grad(), self.explaining_memory(), no_silent_exit(), self.host.independent(self.network):
            yield self.network.eval()

    def measure(self, batch: Batch, objective: Objective) -> Terms:
        """The objective's terms for the whole batch, in its order and on every rank, without gradients."""
        parts = []
        for indices, counted in self._micro_batches(batch):
            result = self.call(objective, batch.select(indices, self.network.device))
            parts += [(indices, detach(result))] if counted else []
        return self._assemble(batch, parts)

    def compute(self, batch: Batch, function: Callable[[Any, Batch], Tensor], per: Unit) -> Tensor:
        """Apply `function(network, micro_batch)` to the whole batch without gradients, and join the results in order.

        The function returns one value, or one row of values, for each `per` unit: `tokens`, `answers` or `rows`.
        """

        def objective(network: Network, micro_batch: Batch) -> Terms:
            return {"result": Term(function(network, micro_batch), per)}

        return self.measure(batch, objective)["result"].values

    @contextmanager
    def explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(f"Out of memory. {self._out_of_memory.format(budget=self.budget)}") from None

    def _micro_batches(self, batch: Batch) -> list[tuple[list[int], bool]]:
        """This rank's micro-batches, each with whether it counts: a rank with too few runs fillers of weight zero."""
        shares = plan(batch.groups, self.budget, self.network.packed, self.ranks.size)
        own = shares[self.ranks.rank]
        needed = max(map(len, shares)) if self.host.lockstep else 1
        shortest = min(range(len(batch)), key=lambda i: sum(map(len, batch.groups[i].sequences)))
        return [(indices, True) for indices in own] + [([shortest], False)] * (needed - len(own))

    def _assemble(self, batch: Batch, parts: list[Part]) -> Terms:
        parts = [part for own in self.ranks.gather(parts) for part in own]
        whole = {}
        for name, term in parts[0][1].items():
            by_group: dict[int, Tensor] = {}
            for indices, result in parts:
                sizes = [term.per(batch.groups[i]) for i in indices]
                by_group.update(zip(indices, result[name].values.split(sizes), strict=True))
            whole[name] = replace(term, values=torch.cat([by_group[i] for i in range(len(batch))]))
        return whole


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def detach(result: Terms) -> Terms:
    return {name: replace(term, values=term.values.detach().float().cpu()) for name, term in result.items()}
