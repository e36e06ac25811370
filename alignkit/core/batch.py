"""The `Batch`: rows as tokens, with flat tensors about them. A step's batch and a micro-batch are the same type."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from alignkit.core import terms
from alignkit.core.groups import Answer, Group
from alignkit.core.hashing import derive_seed
from alignkit.core.terms import Term, Terms, Unit


@dataclass(frozen=True)
class Batch:
    """Rows as tokens, with named tensors that follow them into micro-batches. Nothing is padded.

    Every tensor is flat, and runs over the rows in order. Its shape is named after its unit: [rows], [completions],
    [pairs], or [tokens] for the scored tokens of all completions. With two rows of two completions each, a tensor of
    shape [completions] has four values, and `sum` turns one of shape [tokens] into such a one.
    """

    groups: Sequence[Group]
    fields: Terms = field(default_factory=dict)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.fields:
            raise KeyError(f"The batch has no field {name!r}, only {list(self.fields)}. `attach` returns a new batch.")
        return self.fields[name].values

    def attach(self, per: Unit, **values: Tensor) -> "Batch":
        """The same rows with more fields, each with one value `per` unit. An objective reads one as `batch[name]`."""
        return replace(self, fields=self.fields | {name: Term(value, per) for name, value in values.items()})

    def select(self, indices: Sequence[int], device: torch.device | None = None) -> "Batch":
        """The rows at `indices`, with their part of every field, on `device`."""
        device = device or self.device
        fields = {}
        for name, term in self.fields.items():
            parts = self.split(term)
            fields[name] = replace(term, values=torch.cat([parts[i] for i in indices]).to(device))
        return Batch([self.groups[i] for i in indices], fields, device)

    def shuffled_parts(self, parts: int, seed: int) -> list[list[int]]:
        """The rows' indices, dealt at random into at most `parts` lists of nearly equal size."""
        order = sorted(range(len(self)), key=lambda i: derive_seed(seed, i))
        return [sorted(order[part::parts]) for part in range(min(parts, len(order)))]

    def split(self, term: Term) -> tuple[Tensor, ...]:
        """A term's values, as one tensor for each row."""
        return term.values.split([term.per(group) for group in self.groups])

    def count(self, unit: Unit) -> int:
        """How many tokens, completions, pairs or rows it holds."""
        return terms.count(unit, self.groups)

    @cached_property
    def answers(self) -> list[Answer]:
        """The completions of all rows."""
        return [answer for group in self.groups for answer in group.answers]

    @cached_property
    def lengths(self) -> Tensor:
        """The number of scored tokens of each completion. [completions]"""
        return self._indices([len(answer.scored) for answer in self.answers])

    @cached_property
    def targets(self) -> Tensor:
        """The ids of the scored tokens. [tokens]"""
        return self._indices([answer.tokens[i] for answer in self.answers for i in answer.scored])

    @cached_property
    def scores(self) -> Tensor:
        """The dataset's score of each completion: 1 for a chosen one and 0 for a rejected one. [completions]"""
        return torch.tensor([answer.score for answer in self.answers], device=self.device)

    @cached_property
    def owners(self) -> Tensor:
        """The index of each completion's row. [completions]"""
        return self._indices([i for i, group in enumerate(self.groups) for _ in group.answers])

    @property
    def winners(self) -> Tensor:
        """The index of each pair's chosen completion. [pairs]"""
        return self._pairs[:, 0]

    @property
    def losers(self) -> Tensor:
        """The index of each pair's rejected completion. [pairs]"""
        return self._pairs[:, 1]

    def margins(self, values: Tensor) -> Tensor:
        """For each pair, the chosen completion's value minus the rejected one's. [completions] -> [pairs]"""
        return values[self.winners] - values[self.losers]

    def sum(self, values: Tensor) -> Tensor:
        """Add up the values of each completion's tokens. [tokens] -> [completions]"""
        # In double precision: DPO subtracts sums in the hundreds to get margins near zero.
        totals = torch.zeros(len(self.answers), dtype=torch.float64, device=values.device)
        completion_of_token = torch.repeat_interleave(self.lengths)
        return totals.index_add(0, completion_of_token, values.double()).to(values.dtype)

    def spread(self, values: Tensor) -> Tensor:
        """Give each token its completion's value. [completions] -> [tokens]"""
        return values.repeat_interleave(self.lengths, dim=0)

    @cached_property
    def positions(self) -> Tensor:
        """Each scored token's position among the scored tokens of its completion. [tokens]"""
        return self._indices([position for answer in self.answers for position in range(len(answer.scored))])

    def ranks(self, values: Tensor) -> Tensor:
        """Each token's rank within its completion, from 0 for the lowest of `values`. [tokens] -> [tokens]"""
        by_value = values.argsort(stable=True)
        completion_of_token = torch.repeat_interleave(self.lengths)
        order = by_value[completion_of_token[by_value].argsort(stable=True)]  # by completion, and within it by value
        return self.positions[order.argsort()]

    @cached_property
    def _pairs(self) -> Tensor:
        indices = []
        first = 0  # the index of the row's first completion
        for group in self.groups:
            indices += [first + i for pair in group.pairs for i in pair]
            first += len(group.answers)
        return self._indices(indices).view(-1, 2)

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)
