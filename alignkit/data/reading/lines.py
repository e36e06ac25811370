"""Read the lines of a text file within limits, since a small gzip file can unpack to a line of any length."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

from alignkit.core.errors import UserError

MAX_ROW_CHARACTERS = 16 << 20
TOO_LONG = "a row may have 16 MB at most. Split or remove it."
#: A spreadsheet may write a blank line for each of its unused rows, and has this many rows.
MAX_BLANK_LINES = 1 << 20


class FileTooLarge(UserError):
    """A text file is past a limit, whichever way it is parsed."""


def bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    """The file's lines, with their line ends. No more than one row's limit is ever read at once."""
    number = 0
    blank_lines = 0
    blank_characters = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise FileTooLarge(f"{path}, line {number}: {TOO_LONG}")
        if line.isspace():
            blank_lines += 1
            blank_characters += len(line)
        else:
            blank_lines = blank_characters = 0
        if blank_lines > MAX_BLANK_LINES or blank_characters > MAX_ROW_CHARACTERS:
            raise FileTooLarge(
                f"{path}, line {number}: a run of blank lines may have {MAX_BLANK_LINES:,} lines and 16 MB at most. "
                "Remove it."
            )
        yield line
