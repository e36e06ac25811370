"""End a job in which no rank makes progress any more, and say where each rank stands.

The process group's own timeout cannot do this. It also runs out while a healthy rank is slow, and under NCCL it aborts
the process before anything is saved. So every rank has threads that keep watch, alike under gloo and NCCL.
A job is hung only if *all* its ranks stand still: one rank at work is reason enough for the others to wait.
"""

import _thread
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil
import torch.distributed as dist

from alignkit.core.escaping import visible
from alignkit.core.long_work import current_long_work
from alignkit.distributed.context import DistributedContext
from alignkit.distributed.hang_report import describe_hang, main_thread_position
from alignkit.distributed.store_signal import POLL, connect_to_store, store_key

logger = logging.getLogger(__name__)

#: The most seconds between two looks at the main thread.
MAX_INTERVAL = 2.0
#: Seconds that the ranks of a hung job get to say where they stand.
REPORT_SECONDS = 10
#: Seconds that the save gets. It may need the very device or disk that hangs.
SAVE_SECONDS = 600
#: A signal that nothing else uses. It is never really sent: only Python's handler for it is scheduled.
PROBE = signal.SIGURG

#: Given the ranks that do not answer, saves what it can without collectives. Returns a sentence on what it has saved.
Save = Callable[[Collection[int]], str]


@contextmanager
def ending_hangs(ranks: DistributedContext, timeout: float | None, save: Save) -> Iterator[None]:
    """Inside, once no rank has made progress for `timeout` seconds, call `save` and end the process with exit code 1.

    All ranks enter the block together. It does nothing in a single process, or without a timeout.
    """
    can_set_handlers = threading.current_thread() is threading.main_thread()
    if ranks.size == 1 or timeout is None or not can_set_handlers:
        yield
        return
    hosts = ranks.gather(socket.gethostname())  # also a barrier: no rank counts while another is still loading
    with MainThreadProbe(counts_cpu_time=ranks.device.type == "cpu") as probe:
        watchdog = _Watchdog(ranks.rank, hosts, timeout, probe, save)
        watchdog.start()
        try:
            yield
        finally:
            watchdog.stop()


class MainThreadProbe:
    """Tells another thread whether the main thread has done anything. The main thread enters it as a context.

    Python runs a signal's handler on the main thread, between two bytecodes. So a handler that has been scheduled and
    has not run shows that the main thread is still inside the same blocking call.
    """

    def __init__(self, counts_cpu_time: bool) -> None:
        """With `counts_cpu_time`, computing inside one long call counts too. A thread that waits for a GPU spins."""
        self._counts_cpu_time = counts_cpu_time
        self._cpu_seconds = 0.0
        self._unanswered: dict[int, object] = {}

    def __enter__(self) -> "MainThreadProbe":
        # The handler is a built-in, because `torch.compile` would trace a Python function that interrupts a model.
        self._earlier_handler = signal.signal(PROBE, self._unanswered.pop)
        return self

    def __exit__(self, *error: object) -> None:
        signal.signal(PROBE, self._earlier_handler)

    def has_run(self) -> bool:
        """Whether the main thread has run since the last call of this method."""
        has_run_python = PROBE not in self._unanswered
        self._unanswered[PROBE] = None
        _thread.interrupt_main(PROBE)

        earlier_cpu_seconds = self._cpu_seconds
        if self._counts_cpu_time:
            self._cpu_seconds = _main_thread_cpu_seconds()
        return has_run_python or self._cpu_seconds > earlier_cpu_seconds


class _Watchdog:
    """One rank's two threads. One keeps the time; the other talks to the launch's store, which may itself hang."""

    def __init__(self, rank: int, hosts: list[str], timeout: float, probe: MainThreadProbe, save: Save) -> None:
        self._rank = rank
        self._hosts = hosts
        self._timeout = timeout
        self._interval = min(timeout / 10, MAX_INTERVAL)
        self._probe = probe
        self._save = save
        self._store = connect_to_store()

        self._done = threading.Event()
        self._is_hung = threading.Event()
        #: Whether this rank has made progress that the store has not been told of.
        self._has_news = False
        #: The seconds since any rank made progress. They are counted and not read from a clock, so that a job that
        #: a scheduler suspends does not wake up to find its time gone.
        self._idle_seconds = 0.0
        #: When the last warning of long work was given.
        self._warned_at = 0.0
        #: Where the main thread of each rank that has answered stands.
        self._positions: dict[int, str] = {}

        self._timekeeper = threading.Thread(target=self._keep_time, daemon=True)
        self._messenger = threading.Thread(target=self._exchange, daemon=True)

    def start(self) -> None:
        self._timekeeper.start()
        self._messenger.start()

    def stop(self) -> None:
        """Stop watching. If the job has been found hung, this waits for the save and never returns."""
        self._done.set()
        self._timekeeper.join()
        self._messenger.join(REPORT_SECONDS)

    def _keep_time(self) -> None:
        while not self._is_hung.is_set():
            if self._done.wait(self._interval) and not self._is_hung.is_set():
                return
            if self._probe.has_run() or current_long_work():
                self._has_news = True
                self._idle_seconds = 0.0
            else:
                self._idle_seconds += self._interval
            self._warn_of_long_work()
            if self._idle_seconds >= self._timeout:
                self._is_hung.set()
        self._end_job()

    def _exchange(self) -> None:
        """Share progress through one counter. Once any rank finds the job hung, all report their positions."""
        progress_key = store_key("progress")
        positions_key = store_key("positions")
        known_progress = 0
        with suppress(dist.DistError):  # the store has gone with the process that hosted it
            while not self._is_hung.is_set():
                if self._done.wait(self._interval):
                    return
                has_news = self._has_news
                self._has_news = False
                progress = self._store.add(progress_key, int(has_news))
                if progress != known_progress:
                    known_progress = progress
                    self._idle_seconds = 0.0
                if self._store.check([positions_key]):
                    self._is_hung.set()

            own_line = f"{self._rank} {main_thread_position()}\n"
            self._store.append(positions_key, own_line)  # type: ignore[attr-defined]
            while len(self._positions) < len(self._hosts):
                lines = [line.partition(" ") for line in self._store.get(positions_key).decode().splitlines()]
                self._positions = {int(rank): position for rank, _, position in lines}
                time.sleep(POLL)

    def _warn_of_long_work(self) -> None:
        work = current_long_work()
        now = time.monotonic()
        if work and now - max(work.started, self._warned_at) >= self._timeout:
            self._warned_at = now
            # Ranks other than the main one show only errors.
            logger.error(
                "Rank %d has spent %.0f seconds on %s, %s. The other ranks go on waiting for it.",
                self._rank,
                now - work.started,
                work.description,
                main_thread_position(),
            )

    def _end_job(self) -> NoReturn:
        threading.Timer(REPORT_SECONDS + SAVE_SECONDS, os._exit, [1]).start()
        try:
            self._messenger.join(REPORT_SECONDS)
            positions = self._positions
            # Without the store, nothing is known of the other ranks.
            silent_ranks = set(range(len(self._hosts))) - set(positions) if positions else set()
            is_reporter = self._rank == min(positions, default=self._rank)
            if is_reporter:
                report = describe_hang(self._timeout, positions, self._hosts)
                print(f"error: {visible(report)}", file=sys.stderr, flush=True)
            outcome = self._save(silent_ranks)
            if is_reporter:
                print(f"{visible(outcome)} Run it again to resume.", file=sys.stderr, flush=True)
            else:  # the launcher ends all ranks once one has left, and the reporter may still be pruning
                time.sleep(REPORT_SECONDS)
        finally:
            os._exit(1)


def _main_thread_cpu_seconds() -> float:
    main_id = threading.main_thread().native_id
    threads = psutil.Process().threads()
    return float(sum(thread.user_time + thread.system_time for thread in threads if thread.id == main_id))
