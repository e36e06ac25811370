"""On SIGTERM or SIGUSR1, save the last complete round and exit, whatever the main thread is waiting for.

A thread of each rank writes that rank's snapshot, with no collective. A lock keeps it out while the snapshot is
wrong, which is from an optimizer step to the next snapshot. Ranks take that lock together or not at all, so all
save the same round.
"""

import logging
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NoReturn

import torch

from alignkit.core.errors import UserError, explain
from alignkit.distributed.context import DistributedContext
from alignkit.distributed.launch import launcher_is_gone
from alignkit.distributed.store_signal import POLL, StoreSignal
from alignkit.engine.checkpoints import Checkpoints, Snapshot

logger = logging.getLogger(__name__)

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
#: The most that a rank copies aside in a round of several steps. With more, a signal waits for the round's end.
MAX_COPY_BYTES = 4 << 30
#: Seconds for the trackers to flush.
FAREWELL = 5

# A forked child, such as a reward function's worker, must die of SIGTERM, and not wake its parent's thread.
_handlers = ExitStack()
os.register_at_fork(after_in_child=_handlers.close)


class Preemption:
    def __init__(self, checkpoints: Checkpoints, ranks: DistributedContext) -> None:
        self._checkpoints, self._ranks = checkpoints, ranks
        self._lock, self._held = threading.Lock(), False
        #: The last complete round, unless it is on the disk.
        self._unsaved: Snapshot | None = None
        #: Optimizer steps in this round, and whether any round had several.
        self._steps, self._several = 0, False
        #: The signal to stop for.
        self._asked = 0

    @contextmanager
    def watching(self, farewell: Callable[[], None]) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # only that one may set handlers
            yield
            return
        caught: list[int] = []
        reader, writer = socket.socketpair()
        with reader, writer, _handlers:
            writer.setblocking(False)
            # Python runs handlers between bytecodes of the main thread, but writes to this socket at once.
            _handlers.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            for number in SIGNALS:
                _handlers.callback(signal.signal, number, signal.signal(number, lambda n, _: caught.append(n)))
            watcher = threading.Thread(target=self._watch, args=(reader, StoreSignal("stop"), farewell), daemon=True)
            watcher.start()
            try:
                yield
            finally:
                if self._held:  # an error, in the middle of a step
                    self._release(None)
                writer.send(b"\0")
                watcher.join()
        for late in caught:
            signal.raise_signal(late)

    def before_step(self) -> None:
        self._steps += 1
        if self._steps == 1 and self._unsaved is not None:
            self._hold()
            if self._several and max(self._ranks.gather(self._unsaved.bytes)) <= MAX_COPY_BYTES:
                self._release(self._unsaved.copy())

    def keep(self, snapshot: Snapshot) -> None:
        """A round is complete."""
        self._steps, self._several = 0, self._several or self._steps > 1
        if self._ranks.device.type == "cuda":
            torch.cuda.synchronize()
        self._hold()
        self._release(snapshot)

    def save(self, snapshot: Snapshot) -> None:
        """An ordinary checkpoint, which a signal waits for."""
        self._hold()
        self._checkpoints.save(snapshot)
        self._release(None)

    def _hold(self) -> None:
        if self._held:
            return
        self._held = self._lock.acquire(blocking=False)  # the watcher sets `_asked` before it takes the lock
        if asked := max(self._ranks.gather(self._asked)):
            self._asked = asked
            if self._held:
                self._release(self._unsaved)
            threading.Event().wait()  # for the watcher to end the process

    def _release(self, unsaved: Snapshot | None) -> None:
        self._unsaved, self._held = unsaved, False
        self._lock.release()

    def _watch(self, reader: socket.socket, alarm: StoreSignal, farewell: Callable[[], None]) -> None:
        received = b""
        while 0 not in received:
            received = reader.recv(64) if select.select([reader], [], [], POLL)[0] else b""
            asked = next((number for number in received if number in SIGNALS), self._asked) or int(alarm.heard() or 0)
            if asked or alarm.cut_off or launcher_is_gone():
                self._asked = int(alarm.sound(str(asked or signal.SIGTERM.value)))
                self._stop(farewell)

    def _stop(self, farewell: Callable[[], None]) -> NoReturn:
        self._lock.acquire()
        name, device, snapshot = signal.Signals(self._asked).name, self._ranks.device, self._unsaved
        try:
            # The main thread's stream may be waiting in a collective that will never end.
            with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext():
                saved = snapshot and self._checkpoints.rescue(snapshot) and f"Round {snapshot.step} is saved."
            logger.warning("Stopped by %s. %s Run it again to resume.", name, saved or "The last checkpoint stands.")
        except (UserError, OSError) as error:
            logger.error("Stopped by %s, and could not save: %s", name, explain(error))
        finally:
            flushing = threading.Thread(target=farewell, daemon=True)
            flushing.start()
            flushing.join(FAREWELL)
            try:
                sys.stderr.flush()
            finally:
                os._exit(128 + self._asked)
