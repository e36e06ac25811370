"""What code beneath the engine knows of other processes."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, TypeVar

from alignkit.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
R = TypeVar("R")


class Ranks:
    """The processes that work together. This class is one process alone, and `DistributedContext` extends it."""

    rank = 0
    size = 1

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes files and logs."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Collect every rank's `value`, in the order of the ranks. Every rank gets the whole list."""
        return [value]

    def all_gather(self, values: "Tensor") -> "list[Tensor]":
        """Collect a CPU tensor from every rank, in the order of the ranks. All must have the same shape and dtype."""
        return self.gather(values)

    def all_reduce(self, values: "Tensor") -> "Tensor":
        """Add up a CPU tensor over the ranks. All must have the same shape and dtype, and every rank gets the sum."""
        total: Tensor = reduce(add, self.gather(values))
        return total

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply `function` to `items`, which every rank has. Each rank does an equal share, and gets all results.

        If `function` raises a `UserError`, all ranks raise that of the first such item.
        """
        start = len(items) * self.rank // self.size
        stop = len(items) * (self.rank + 1) // self.size
        own_outcome: list[R] | UserError
        try:
            own_outcome = [function(item) for item in items[start:stop]]
        except UserError as error:
            own_outcome = error

        results = []
        for outcome in self.gather(own_outcome):
            if isinstance(outcome, UserError):
                raise outcome
            results += outcome
        return results

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` once. All ranks get its result or its error, so that none is left waiting."""
        return work()
