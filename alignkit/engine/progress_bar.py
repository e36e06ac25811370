"""Show how far a run has come: as a bar on a terminal, and as occasional log lines anywhere else."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

logger = logging.getLogger(__name__)
S = TypeVar("S", bound=Sized)

#: Without a terminal, progress is logged at most once in this many seconds.
LOG_SECONDS = 30


class ProgressBar:
    """The progress of training, with a few metrics, the speed and the time left."""

    def __init__(self, steps_done: int, total_steps: int, metric_names: Sequence[str], visible: bool) -> None:
        console = Console(stderr=True)
        self._metric_names = metric_names
        self._draws_bar = visible and console.is_terminal
        self._logs_lines = visible and not console.is_terminal
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, disable=not self._draws_bar, redirect_stdout=False)
        self._task = self._bar.add_task("", total=total_steps, completed=steps_done)
        self._steps_at_start = steps_done
        self._total_steps = total_steps
        self._num_tokens = 0
        self._start_time = time.monotonic()
        self._last_line_time = -float("inf")

    @contextmanager
    def shown(self) -> Iterator["ProgressBar"]:
        """Draw the bar for as long as the context is open."""
        if not self._draws_bar:
            yield self
            return
        with self._bar:
            yield self

    def close(self) -> None:
        """Give the terminal back, for a process that exits from inside `shown`."""
        if self._draws_bar:
            self._bar.stop()

    def advance(self, steps_done: int, num_tokens: int, metrics: Mapping[str, float]) -> None:
        """Count a step that read `num_tokens` tokens, and show its metrics."""
        now = time.monotonic()
        elapsed = now - self._start_time
        self._num_tokens += num_tokens
        seconds_per_step = elapsed / (steps_done - self._steps_at_start)
        time_left = timedelta(seconds=round(seconds_per_step * (self._total_steps - steps_done)))

        parts = [f"{name} {metrics[name]:.4g}" for name in self._metric_names if name in metrics]
        status = ", ".join([*parts, f"{self._num_tokens / elapsed:,.0f} tokens/s", f"{time_left} left"])
        self._bar.update(self._task, completed=steps_done, description=status)
        is_line_due = now - self._last_line_time >= LOG_SECONDS or steps_done == self._total_steps
        if self._logs_lines and is_line_due:
            self._last_line_time = now
            logger.info("Step %d of %d: %s", steps_done, self._total_steps, status)


def counted(chunks: Iterator[S], total: int) -> Iterator[S]:
    """Pass chunks of rows on, and log how far they have come."""
    done = 0
    last_line = time.monotonic()
    for chunk in chunks:
        yield chunk
        done += len(chunk)
        if time.monotonic() - last_line >= LOG_SECONDS:
            last_line = time.monotonic()
            logger.info("%d of %d rows", done, total)
