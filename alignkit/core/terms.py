"""What an objective returns: named values, unreduced, each with the unit that it is counted in."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from alignkit.core.groups import Group

#: How many of something a group holds. Counts come from the data, so they are known before any forward pass.
Unit = Callable[[Group], int]
#: Numbers that are logged, by name.
Metrics = dict[str, float]


def tokens(group: Group) -> int:
    return sum(len(answer.scored) for answer in group.answers)


def answers(group: Group) -> int:
    return len(group.answers)


def pairs(group: Group) -> int:
    return len(group.pairs)


def rows(group: Group) -> int:
    return 1


def count(unit: Unit, groups: Iterable[Group]) -> int:
    return sum(map(unit, groups))


@dataclass(frozen=True)
class Term:
    """One value `per` unit. The engine sums them over the whole update and divides by the count of `over`.

    `over` defaults to `per`. A term is only logged unless it has a weight: see `Loss`.
    """

    values: Tensor
    per: Unit
    over: Unit | None = None
    weight: float = 0.0

    @property
    def denominator(self) -> Unit:
        return self.over or self.per


@dataclass(frozen=True)
class Loss(Term):
    """A term that is trained on. The update's loss is the weighted sum of these terms' means."""

    weight: float = 1.0


Terms = dict[str, Term]
