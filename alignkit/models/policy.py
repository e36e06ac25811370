"""A causal language model that scores answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.groups import Answer, Group, Tokens
from alignkit.core.terms import Term, Terms, answers, tokens
from alignkit.models import head
from alignkit.models.finite import require_finite_outputs
from alignkit.models.head import Head, LogProbQuery
from alignkit.models.network import Network, States, relative_error
from alignkit.models.prefix_cache import PrefixCache

T = TypeVar("T")


@dataclass(frozen=True)
class Scores:
    batch: Batch
    #: log p of each scored token. [tokens]
    token_logp: Tensor
    #: If asked for: of the distribution that each scored token was drawn from, without gradient. [tokens]
    entropy: Tensor
    #: The states that predict the scored tokens. [tokens, hidden]
    hidden: Tensor

    @property
    def logp(self) -> Tensor:
        """log p of each answer. [answers]"""
        return self.batch.sum(self.token_logp)

    @property
    def mean_logp(self) -> Tensor:
        """The same, per token. [answers]"""
        return self.logp / self.batch.lengths


class Policy(Network):
    #: A sum over the logits that were decoded from in this forward pass. It stays on the device until the pass ends.
    _decoded_logits: Tensor | None = None

    def forward(self, call: Callable[..., T], *args: Any) -> T:
        """Run `call(self, *args)`, and refuse its result if it decoded from logits that were not finite."""
        try:
            return super().forward(call, *args)
        finally:  # also after an error, since sampling from such logits fails with an obscure one
            total, self._decoded_logits = self._decoded_logits, None
            if total is not None:
                require_finite_outputs(self, total)

    def watch_logits(self, logits: Tensor) -> None:
        """Have `forward` check these, so that decoding need not wait for the device at each token."""
        total = logits.detach()[:, 0].sum()  # a hidden state that is not finite spoils all its logits
        self._decoded_logits = total if self._decoded_logits is None else self._decoded_logits + total

    def score(
        self, batch: Batch, *, temperature: float = 1.0, entropy: bool = False, states: States | None = None
    ) -> Scores:
        """One pass over the batch's distinct prefixes, unless `states` has it, and one projection a prediction."""
        hidden, places, targets = self.predictors(batch, states)
        distinct, inverse = np.unique(np.stack([places, targets]), axis=1, return_inverse=True)
        (places_, targets_), spread = self.tensor(distinct), self.tensor(inverse.ravel())
        hidden = hidden[places_]
        reading = LogProbQuery(
            lambda rows: targets_[rows, None], statistic=head.entropy if entropy else LogProbQuery.statistic
        )
        logp, entropies = self.head(temperature).read(hidden, reading)
        return Scores(batch, logp[spread], entropies[spread], hidden[spread])

    def read(self, batch: Batch, reading: LogProbQuery) -> tuple[Tensor, Tensor]:
        """The reading's values and notes for each scored token. [tokens], [tokens]"""
        hidden, places, _ = self.predictors(batch)
        return self.head().read(hidden[self.tensor(places)], reading)

    def logits(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """The whole distribution that each scored token was drawn from. [tokens, vocabulary]"""
        hidden, places, _ = self.predictors(batch)
        return self.head(temperature).logits(hidden[self.tensor(places)])

    def continued(self, cache: PrefixCache, pairs: Sequence[tuple[Tokens, Tokens]]) -> Tensor:
        """log p of the second of each pair after the first, by a cache of this network. [pairs]"""
        batch = Batch([Group(start, (Answer(rest),)) for start, rest in pairs], {}, self.device)
        hidden = cache.states([start + rest[:i] for start, rest in pairs for i in range(len(rest))])
        return batch.sum(self.head().read(hidden, LogProbQuery(lambda places: batch.targets[places, None]))[0])

    def head(self, temperature: float = 1.0) -> Head:
        return Head.of(self.transformer, temperature)

    def choose_layout(self) -> None:
        trial = (5, 3, 4, 6)
        expected = self.transformer(torch.tensor([trial], device=self.device), use_cache=False).logits[0]
        require_finite_outputs(self, expected)
        hidden, _ = self.hidden_states([trial])
        if relative_error(self.head().logits(hidden), expected) > self.tolerance:
            raise UserError(
                f"The {self.config.model_type} architecture changes its logits in a way that alignkit does not know, "
                "so scores would be wrong. Choose another model."
            )
        super().choose_layout()


def answer_logp(policy: Policy, batch: Batch) -> Terms:
    logp = policy.score(batch).logp
    require_finite_outputs(policy, logp)
    return {"logp": Term(logp, answers)}


def token_logp(temperature: float, policy: Policy, batch: Batch) -> Terms:
    return {"logp": Term(policy.score(batch, temperature=temperature).token_logp, tokens)}
