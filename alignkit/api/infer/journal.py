"""The answers of a `generate` that has not finished, kept beside the file that it will write."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from alignkit.core.errors import DifferentRun, UserError
from alignkit.core.files import append_lines, exclusive, read_lines
from alignkit.data.formats.completion_columns import as_columns
from alignkit.decoding.decoder import Completion

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Journal:
    """JSON Lines: a header, then each finished row's number with its answer, in any order."""

    def __init__(self, target: Path, fingerprint: str, overwrite: bool) -> None:
        self.path = target.with_name(f"{target.name}.unfinished")
        self._header = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint}
        # Another `generate` may be adding to the journal, or may have finished while this one was starting.
        with exclusive(target):
            if target.exists() and not overwrite:
                raise UserError(f"{target} exists. Choose another name, or pass --overwrite.")
            rows = self._read(overwrite)
        self._rows = {row["row"]: row for row in rows}
        if rows:
            logger.info("Continuing after the %d answers in %s.", len(rows), self.path)

    def _read(self, overwrite: bool) -> list[dict[str, Any]]:
        """The rows that an earlier call with the same settings finished."""
        header, *rows = read_lines(self.path) or [self._header]
        if header != self._header:
            if not overwrite:
                raise DifferentRun(
                    f"{self.path} holds {len(rows)} answers for another model, other rows or other options. Repeat "
                    "that command to finish it, or pass --overwrite to start afresh."
                )
            self.path.unlink()
            return []
        return rows

    def answers(self, numbers: Iterable[int]) -> dict[int, Completion]:
        rows = [self._rows.pop(number) for number in numbers if number in self._rows]
        return {row["row"]: Completion((), row["completion"], True, columns=row["columns"]) for row in rows}

    def add(self, answers: dict[int, Completion]) -> None:
        rows = [{"row": i, "completion": answer.text, "columns": _columns(answer)} for i, answer in answers.items()]
        is_new = not self.path.exists() or not self.path.stat().st_size
        append_lines(self.path, [self._header, *rows] if is_new else rows)


def _columns(answer: Completion) -> dict[str, Any]:
    """All that its row in the output gets beside `completion`."""
    further = {name: value for name, value in as_columns(answer.message).items() if name != "completion"}
    return further | dict(answer.columns)
