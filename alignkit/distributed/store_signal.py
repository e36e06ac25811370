"""A message to all ranks that arrives while they are stuck in a collective: it goes through the launch's store."""

import os
import time
from contextlib import suppress

import torch.distributed as dist

#: Seconds between two checks for a message.
POLL = 0.25


def connect_to_store() -> dist.Store:
    """Open a new connection to the process group's store, for one thread to use."""
    store: dist.Store = dist.group.WORLD.get_group_store().clone()  # type: ignore[union-attr]
    return store


def store_key(name: str) -> str:
    """The store's key for `name`. The store outlives a restart by the launcher, so each start has keys of its own."""
    return f"alignkit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


class StoreSignal:
    """A message that any rank can send to all, through the key-value store of the process group.

    It has its own connection to the store, so another thread may use it. In a single process, no message ever arrives.
    """

    def __init__(self, name: str) -> None:
        has_other_ranks = dist.is_initialized() and dist.get_world_size() > 1
        self._store = connect_to_store() if has_other_ranks else None
        self._key = store_key(name)
        #: Whether the store has gone, and so the process that hosted it.
        self.cut_off = False

    def send(self, message: str) -> str:
        """Send `message`, and return the first message that any rank has sent. That is the one that all receive."""
        with suppress(dist.DistError):
            if self._store and not self.cut_off:
                return str(self._store.compare_set(self._key, "", message).decode())
        return message

    def receive(self) -> str | None:
        """Return the message if a rank has sent one, and otherwise None."""
        try:
            if self._store and not self.cut_off and self._store.check([self._key]):
                return str(self._store.get(self._key).decode())
        except dist.DistError:
            self.cut_off = True
        return None

    def acknowledge(self, seconds: float) -> None:
        """Confirm the message, and wait up to `seconds` until all ranks have confirmed it."""
        deadline = time.monotonic() + seconds
        key = f"{self._key}/acknowledged"
        with suppress(dist.DistError):
            count = self._store.add(key, 1) if self._store else 0
            while self._store and count < dist.get_world_size() and time.monotonic() < deadline:
                time.sleep(0.05)
                count = self._store.add(key, 0)
