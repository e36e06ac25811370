"""The rows of an `IterableDataset`, which may be endless, slow, or different each time that it is read."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.spool import Spool

#: Reading a stream is given up after this many rows with nothing to show for them, since it may be endless.
ROW_LIMIT = 100_000


def unformatted(rows: Any) -> Iterable[Any]:
    """The rows as plain Python values, even if they are a dataset that is set to give tensors."""
    plain_rows: Iterable[Any] = rows.with_format(None) if hasattr(rows, "with_format") else rows
    return plain_rows


class Stream:
    """A stream that is read for as long as its rows are wanted. It is refused once it gives no usable rows."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._rows_since_usable = 0

    def __iter__(self) -> Iterator[Any]:
        self._rows_since_usable = 0
        for row in unformatted(self._dataset):
            if self._rows_since_usable >= ROW_LIMIT:
                raise UserError(
                    f"data.train: {ROW_LIMIT:,} consecutive rows of the IterableDataset gave nothing to train on. "
                    "Check the source's `where` and `format`. Trees and `rated` rows are grouped once all are read, "
                    "so they need `max_rows`."
                )
            self._rows_since_usable += 1
            yield row

    def row_was_usable(self) -> None:
        """Note that the rows read so far have given a row to train on."""
        self._rows_since_usable = 0


class StreamCopy:
    """A stream that serves as a dataset. It is read once, into a temporary file, so every pass gives the same rows.

    Unless the reader stops by itself, as `is_limited` says, the stream must end within `ROW_LIMIT` rows.
    """

    def __init__(self, dataset: Any, is_limited: bool) -> None:
        self._unread = self._read(dataset, is_limited)
        self._copy = Spool[Any]()

    def __iter__(self) -> Iterator[Any]:
        for index in count():
            if index == len(self._copy):
                try:
                    self._copy.append(next(self._unread))
                except StopIteration:
                    return
            yield self._copy[index]

    @staticmethod
    def _read(dataset: Any, is_limited: bool) -> Iterator[Any]:
        for number, row in enumerate(unformatted(dataset), start=1):
            if number > ROW_LIMIT and not is_limited:
                raise UserError(
                    f"An IterableDataset that is read to its end has more than {ROW_LIMIT:,} rows, and may be "
                    "endless. Say how many to take, as in {'path': dataset, 'max_rows': 500}."
                )
            yield row
