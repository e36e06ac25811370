"""Mark work during which a rank may stand still for long, so that it is not taken for a hung one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class LongWork:
    """An open `may_take_long` block."""

    description: str
    #: When it began, by `time.monotonic`.
    started: float


#: The blocks that are open in this process, the innermost last.
_under_way: list[LongWork] = []


@contextmanager
def may_take_long(description: str) -> Iterator[None]:
    """Inside, this rank counts as busy even while one call blocks it, as a user's server or a slow disk may.

    The block must not wait for other ranks. `description` names the work in a warning, if it does take long.
    """
    work = LongWork(description, time.monotonic())
    _under_way.append(work)
    try:
        yield
    finally:
        _under_way.remove(work)


def current_long_work() -> LongWork | None:
    """The innermost `may_take_long` block that is open, if any is. Any thread may ask."""
    return next(reversed(_under_way.copy()), None)
