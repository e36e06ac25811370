"""Stream the rows of JSON Lines, or of one JSON array, with no more than a row in memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from alignkit.core.errors import UserError, first_line
from alignkit.data.reading.cells import MAX_NESTING
from alignkit.data.reading.lines import MAX_ROW_CHARACTERS, TOO_LONG, bounded_lines

TOO_DEEP = f"a row may nest {MAX_NESTING} levels at most. Flatten or remove it."
CHUNK_CHARACTERS = 1 << 16

_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()
#: What is decoded this near to the end of the text may be cut off, as `-Infinity` or a `\u` escape would be.
_LONGEST_TOKEN = 16


def json_lines(file: IO[str], path: Path) -> Iterator[tuple[str, Any]]:
    """The location and the value of each line that is not blank."""
    for number, line in enumerate(bounded_lines(file, path), start=1):
        if line.isspace():
            continue
        try:
            row = json.loads(line.rstrip())
        except json.JSONDecodeError as error:
            raise _invalid(path, number, error.colno, error.msg) from None
        except (RecursionError, ValueError) as error:
            raise UserError(f"{path}, line {number}: {_problem(error)}") from None
        yield f"line {number}", row


def json_array(file: IO[str], path: Path) -> Iterator[tuple[str, Any]]:
    """The location and the value of each item of the array that the file holds."""
    reader = _ArrayReader(file, path)
    reader.take("[")
    number = 0
    while reader.peek() != "]":
        if number:
            reader.take(",")
        number += 1
        yield f"row {number}", reader.value(number)
    reader.take("]")
    if reader.peek():
        raise reader.invalid("Extra data")


class _ArrayReader:
    """A window onto a file, from which the standard decoder takes one value at a time."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file = file
        self._path = path
        self._text = ""
        self._position = 0
        # Where in the file the window starts.
        self._line = 1
        self._column = 1

    def peek(self) -> str:
        """Skip white space, and give the next character. It is empty at the end of the file."""
        skipped = 0
        while skipped <= MAX_ROW_CHARACTERS:
            space = _SPACE.match(self._text, self._position)
            assert space is not None
            skipped += space.end() - self._position
            self._position = space.end()
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]
        raise UserError(f"{self._path}, line {self._line}: a run of white space may have 16 MB at most. Remove it.")

    def take(self, character: str) -> None:
        """Step over `character`, which must be the next one after white space."""
        if self.peek() != character:
            raise self.invalid(f"Expecting {character!r}")
        self._position += 1

    def value(self, number: int) -> Any:
        """Decode the next value, which is the row `number`. The window grows until it holds all of the value."""
        self.peek()
        while True:
            try:
                value, self._position = _DECODER.raw_decode(self._text, self._position)
                return value
            except json.JSONDecodeError as error:
                is_cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                if is_cut_off and len(self._text) - self._position > MAX_ROW_CHARACTERS:
                    raise UserError(f"{self._path}, row {number}: {TOO_LONG}") from None
                offset = error.pos - self._position
                if not (is_cut_off and self._read_more()):
                    self._position += offset
                    raise self.invalid(error.msg) from None
            except (RecursionError, ValueError) as error:
                raise UserError(f"{self._path}, row {number}: {_problem(error)}") from None

    def invalid(self, reason: str) -> UserError:
        """The error for a syntax fault at the current position."""
        self._drop_read_text()
        return _invalid(self._path, self._line, self._column, reason)

    def _read_more(self) -> bool:
        """Double the unread part of the window, so that a long row is decoded only a few times."""
        self._drop_read_text()
        size = min(len(self._text), MAX_ROW_CHARACTERS - len(self._text))
        more = self._file.read(max(size, CHUNK_CHARACTERS))
        self._text += more
        return bool(more)

    def _drop_read_text(self) -> None:
        read = self._text[: self._position]
        if "\n" in read:
            self._line += read.count("\n")
            self._column = 1
        self._column += len(read.rpartition("\n")[2])
        self._text = self._text[self._position :]
        self._position = 0


def _invalid(path: Path, line: int, column: int, reason: str) -> UserError:
    return UserError(
        f"{path}, line {line}: invalid or cut-off JSON at column {column} ({reason}). "
        "Fix or remove the row. A file holds one object a line or, if named .json, one array of objects."
    )


def _problem(error: Exception) -> str:
    """Why valid JSON could not be decoded."""
    return TOO_DEEP if isinstance(error, RecursionError) else f"{first_line(error)}. Fix or remove the row."
