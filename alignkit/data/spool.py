"""A list that is kept in a temporary file, so that memory does not grow with the rows' text."""

import os
import pickle
from collections.abc import Iterator
from tempfile import TemporaryFile
from typing import Generic, TypeVar

T = TypeVar("T")


class Spool(Generic[T]):
    """An append-only list of pickled items. Reading an item gives a new copy of it."""

    def __init__(self) -> None:
        self._file = TemporaryFile(buffering=0)  # noqa: SIM115 (it has no name, and goes with the spool)
        #: Item i lies between offsets i and i + 1.
        self._offsets = [0]

    def __del__(self) -> None:
        self._file.close()

    def append(self, item: T) -> None:
        """Store `item` as it is now."""
        unwritten = memoryview(pickle.dumps(item))
        self._offsets.append(self._offsets[-1] + len(unwritten))
        while unwritten:  # an unbuffered file may take only a part
            written = self._file.write(unwritten)
            unwritten = unwritten[written:]

    def __getitem__(self, index: int) -> T:
        start, end = self._offsets[index : index + 2]
        item: T = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return item

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[T]:
        for index in range(len(self)):
            yield self[index]
