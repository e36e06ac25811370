"""Groups together with flat tensors about them. A round's batch and a micro-batch are the same type."""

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
    """Flat tensors run over groups, then answers, then scored tokens, with no padding."""

    groups: Sequence[Group]
    fields: Terms = field(default_factory=dict)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, name: str) -> Tensor:
        return self.fields[name].values

    def attach(self, per: Unit, **values: Tensor) -> "Batch":
        """The same groups with more fields, which follow their groups into micro-batches."""
        return replace(self, fields=self.fields | {name: Term(value, per) for name, value in values.items()})

    def select(self, indices: Sequence[int], device: torch.device | None = None) -> "Batch":
        device = device or self.device
        fields = {}
        for name, term in self.fields.items():
            parts = self.split(term)
            fields[name] = replace(term, values=torch.cat([parts[i] for i in indices]).to(device))
        return Batch([self.groups[i] for i in indices], fields, device)

    def shuffled_parts(self, parts: int, seed: int) -> list[list[int]]:
        """The groups' indices, dealt at random into at most `parts` lists of nearly equal size."""
        order = sorted(range(len(self)), key=lambda i: derive_seed(seed, i))
        return [sorted(order[part::parts]) for part in range(min(parts, len(order)))]

    def split(self, term: Term) -> tuple[Tensor, ...]:
        """A term's values, one tensor a group."""
        return term.values.split([term.per(group) for group in self.groups])

    def count(self, unit: Unit) -> int:
        return terms.count(unit, self.groups)

    @cached_property
    def answers(self) -> list[Answer]:
        return [answer for group in self.groups for answer in group.answers]

    @cached_property
    def lengths(self) -> Tensor:
        """Scored tokens of each answer. [answers]"""
        return self._indices([len(answer.scored) for answer in self.answers])

    @cached_property
    def targets(self) -> Tensor:
        """The ids of the scored tokens. [tokens]"""
        return self._indices([answer.tokens[i] for answer in self.answers for i in answer.scored])

    @cached_property
    def scores(self) -> Tensor:
        """The data's verdict on each answer. [answers]"""
        return torch.tensor([answer.score for answer in self.answers], device=self.device)

    @cached_property
    def owners(self) -> Tensor:
        """Each answer's group. [answers]"""
        return self._indices([i for i, group in enumerate(self.groups) for _ in group.answers])

    @property
    def winners(self) -> Tensor:
        """Each pair's preferred answer. [pairs]"""
        return self._pairs[:, 0]

    @property
    def losers(self) -> Tensor:
        """Each pair's other answer. [pairs]"""
        return self._pairs[:, 1]

    def margins(self, values: Tensor) -> Tensor:
        """The winner's value less the loser's. [answers] -> [pairs]"""
        return values[self.winners] - values[self.losers]

    def sum(self, values: Tensor) -> Tensor:
        """Add up each answer's tokens. [tokens] -> [answers]"""
        # In double precision: DPO subtracts sums in the hundreds to get margins near zero.
        totals = torch.zeros(len(self.answers), dtype=torch.float64, device=values.device)
        return totals.index_add(0, torch.repeat_interleave(self.lengths), values.double()).to(values.dtype)

    def spread(self, values: Tensor) -> Tensor:
        """Give each token its answer's value. [answers] -> [tokens]"""
        return values.repeat_interleave(self.lengths, dim=0)

    @cached_property
    def positions(self) -> Tensor:
        """Each scored token's place among its answer's. [tokens]"""
        return self._indices([place for answer in self.answers for place in range(len(answer.scored))])

    def ranks(self, values: Tensor) -> Tensor:
        """The same in rising order of `values`. [tokens] -> [tokens]"""
        by_value = values.argsort(stable=True)
        order = by_value[torch.repeat_interleave(self.lengths)[by_value].argsort(stable=True)]
        return self.positions[order.argsort()]

    @cached_property
    def _pairs(self) -> Tensor:
        indices, first = [], 0
        for group in self.groups:
            indices += [first + i for pair in group.pairs for i in pair]
            first += len(group.answers)
        return self._indices(indices).view(-1, 2)

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)
