"""What code beneath the engine knows of other processes."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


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

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` once. All ranks get its result or its error, so that none is left waiting."""
        return work()
