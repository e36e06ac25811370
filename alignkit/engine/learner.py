"""A network with its optimizer. It hides the backend, and alone divides losses and calls backward."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.ranks import Ranks
from alignkit.core.terms import Metrics, Terms
from alignkit.distributed.strategies.strategy import WEIGHTS, Strategy
from alignkit.engine.means import Means
from alignkit.models.network import Network
from alignkit.models.packing.microbatches import automatic_budget
from alignkit.models.runner import ModelRunner, Objective, Part, detach


@dataclass(frozen=True)
class Update:
    """One optimizer step that a method asks for."""

    player: "Learner"
    batch: Batch
    objective: Objective
    #: Other batches, each with its own objective, whose losses are added to this step's.
    plus: Sequence[tuple[Batch, Objective]] = ()

    @property
    def parts(self) -> list[tuple[Batch, Objective]]:
        return [(self.batch, self.objective), *self.plus]


class Learner(ModelRunner):
    _out_of_memory = (
        "Lower train.micro_batch_tokens (now {budget}) or set train.activation_checkpointing=true: neither changes "
        "the result, and the run resumes. If one row alone is too large, lower data.max_length."
    )

    def __init__(self, strategy: Strategy, ranks: Ranks, budget: int | str, checkpointing: bool) -> None:
        if not isinstance(budget, int):
            budget = min(ranks.gather(automatic_budget(strategy.network, checkpointing, strategy.pending_bytes)))
        super().__init__(strategy, strategy.network, ranks, budget)
        self.strategy = strategy

    def learn(self, update: Update, learning_rate: float, before_step: Callable[[], None]) -> Metrics:
        """Make the step. Returns the means of its terms, and the gradient's norm."""
        means = Means()
        self.network.train()
        with self.explaining_memory():
            for position, (batch, objective) in enumerate(update.parts, start=1):
                result = self._accumulate(batch, objective, last=position == len(update.parts))
                _require_finite(batch, result)
                means.add(batch, result)
            before_step()
            norm = self.strategy.step(learning_rate)
        if not math.isfinite(norm):
            raise _diverged("gradient", [group.origin for group in update.batch.groups])
        self._require_finite_weights(learning_rate)
        return means.metrics() | {"grad_norm": norm}

    def _require_finite_weights(self, learning_rate: float) -> None:
        """No loss is computed after the last step, so nothing else would show that it overflowed.

        The norm is also infinite for weights whose squares are, with which no forward pass is finite.
        """
        norm = torch.nn.utils.get_total_norm(self.strategy.own_state(WEIGHTS).values())
        finite = math.isfinite(norm)
        if self.strategy.sharded:
            finite = all(self.ranks.gather(finite))
        if not finite:
            raise UserError(
                f"The weights are not finite after a step with a learning rate of {learning_rate:g}. The last "
                "checkpoint is untouched. Lower train.learning_rate in a new output_dir."
            )

    def follow(self, leader: "Learner", share: float) -> None:
        """Move the trained weights this share of the way to those of a player of the same shape."""
        for name, weights in leader.strategy.weights():
            self.strategy.trainable[name].data.lerp_(weights.to(self.network.device), share)

    def _accumulate(self, batch: Batch, objective: Objective, last: bool) -> Terms:
        count = cache(batch.count)
        parts: list[Part] = []

        def loss(indices: list[int], counted: bool, network: Network) -> Tensor:
            result = objective(network, batch.select(indices, network.device))
            parts.extend([(indices, detach(result))] if counted else [])
            shares = [t.weight * t.values.sum() / max(count(t.denominator), 1) for t in result.values() if t.weight]
            return torch.stack(shares).sum() * counted

        work = self._micro_batches(batch)
        for position, (indices, counted) in enumerate(work, start=1):
            with self.strategy.accumulating(last=last and position == len(work)):
                self.strategy.backward(self.strategy.module(partial(loss, indices, counted)))
        return self._assemble(batch, parts)


def _require_finite(batch: Batch, result: Terms) -> None:
    for term in result.values():
        if term.weight and not term.values.isfinite().all():
            rows = zip(batch.groups, batch.split(term), strict=True)
            raise _diverged("loss", [group.origin for group, values in rows if not values.isfinite().all()])


def _diverged(what: str, origins: list[str]) -> UserError:
    origins = list(dict.fromkeys(origins))
    more = f" and {len(origins) - 5} more" if len(origins) > 5 else ""
    return UserError(
        f"The {what} is not finite on {'; '.join(origins[:5])}{more}. The last checkpoint is untouched. "
        "Look at these rows, or lower train.learning_rate in a new output_dir."
    )
