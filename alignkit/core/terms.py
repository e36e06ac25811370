"""What an objective returns: named values, unreduced, each with the unit that it is counted in."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from alignkit.core.groups import Group

#: How many of something a group holds. Counts come from the data, so they are known before any forward pass.
Unit = Callable[[Group], int]
#: Numbers that are logged, by name.
Metrics = dict[str, float]


def tokens(group: Group) -> int:
    """The unit of a value for each scored token of the completions."""
    return sum(len(answer.scored) for answer in group.answers)


def answers(group: Group) -> int:
    """The unit of a value for each completion."""
    return len(group.answers)


def pairs(group: Group) -> int:
    """The unit of a value for each pair of a chosen and a rejected completion."""
    return len(group.pairs)


def rows(group: Group) -> int:
    """The unit of a value for each row."""
    return 1


def sequence_tokens(group: Group) -> int:
    """The tokens of all of a group's sequences, scored or not. The prompt counts once for each completion."""
    return sum(len(group.prompt) + len(answer.tokens) for answer in group.answers)


@dataclass(frozen=True)
class Term:
    """Unreduced values that an objective returns, one `per` unit, such as one for each token.

    The learner sums them over the whole update, and divides by the update's count of `over`, which defaults to
    `per`. The mean of a `Term` is only logged; that of a `Loss` is also trained on.
    """

    values: Tensor
    per: Unit
    over: Unit | None = None
    weight: float = 0.0

    @property
    def denominator(self) -> Unit:
        """The unit by whose count the sum is divided."""
        return self.over or self.per


@dataclass(frozen=True)
class Loss(Term):
    """A term that is trained on. The update's loss is the weighted sum of these terms' means."""

    weight: float = 1.0


#: What an objective returns: terms by the names under which they are logged.
Terms = dict[str, Term]
