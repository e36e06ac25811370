"""CSV, TSV and xlsx as spreadsheets save them. Every cell of a text file stays text: `007` and `NA` are not parsed."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from alignkit.core.errors import UserError, suggest
from alignkit.data.formats.columns import FormattedNumber, Row, is_blank, normal
from alignkit.data.reading.file_warnings import warn_once
from alignkit.data.reading.headers import HEAD_ROWS, Line, find_header, rows_below_header
from alignkit.data.reading.lines import MAX_ROW_CHARACTERS, FileTooLarge, bounded_lines
from alignkit.data.reading.workbooks import Sheet, open_sheets

DELIMITERS = ",;\t|"
SCORE_COLUMN = re.compile(r"(chosen_|rejected_)?(score|rank|rating|margin)(_?\w|_chosen|_rejected)?")
#: Rows at the top that show whether a column's points mark decimals.
SAMPLE_ROWS = 1000
#: Short lines and empty cells take far more memory than their characters, so they have limits of their own.
MAX_LINES_IN_A_ROW = 1_000_000
MAX_DELIMITERS_IN_A_LINE = 1_000_000

_NUMBER_OR_BLANK = re.compile(r"[-+\d.,%\s]{0,40}")
_POINT = re.compile(r"[-+]?\d*\.\d+")
_POINT_OR_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")


def delimited(file: IO[str], path: Path, default: str, names: Collection[str]) -> Iterator[tuple[str, Row]]:
    """The location and the row of each line of a CSV or TSV file. `names` are the user's own column names."""
    # The delimiter is the one under which the header has the most known columns. On a tie it is the default.
    delimiter = max([default, *DELIMITERS], key=lambda candidate: _known_columns(file, path, candidate, names))
    is_spaced = _has_spaced_header(file, path, delimiter, names)
    location = f"{path}, line"

    first_pass = rows_below_header(_lines(file, path, delimiter, is_spaced), names, location, delimiter)
    doubtful = _columns_with_doubtful_points(first_pass, names, has_semicolons=delimiter == ";")
    lines = _lines(file, path, delimiter, is_spaced)
    for number, row in rows_below_header(lines, names, location, delimiter, partial(warn_once, path)):
        _refuse_doubtful_points(row, doubtful, f"{location} {number}")
        if delimiter == ";":
            _replace_decimal_commas(row)
        yield f"line {number}", row


def workbook(path: Path, sheet_name: str | None, names: Collection[str]) -> Iterator[tuple[str, Row]]:
    """The location and the row of each row of a workbook's sheet. `names` are the user's own column names."""
    with open_sheets(path) as sheets:
        if sheet_name is None:
            sheet_name = _default_sheet(sheets, path, names)
        elif sheet_name not in sheets:
            raise UserError(f"{path} has no sheet `{sheet_name}`. {suggest(sheet_name, sheets)}")
        sheet = sheets[sheet_name]
        location = f"{path}, row"
        doubtful = _columns_with_doubtful_points(rows_below_header(sheet.rows(), names, location), names)
        for number, row in rows_below_header(sheet.rows(warn=True), names, location, warn=partial(warn_once, path)):
            _refuse_doubtful_points(row, doubtful, f"{location} {number}")
            yield f"row {number}", row


def _default_sheet(sheets: dict[str, Sheet], path: Path, names: Collection[str]) -> str:
    """The title of the one sheet with a known header, or else of the first sheet."""
    with_header = []
    for title, sheet in sheets.items():
        _, known_columns = find_header(list(islice(sheet.rows(), HEAD_ROWS)), names)
        if known_columns:
            with_header.append(title)
    if len(with_header) > 1:
        raise UserError(f"{path} has rows on the sheets {', '.join(with_header)}. Choose one with the key `name`.")
    titles = with_header or list(sheets)
    return titles[0]


def _known_columns(file: IO[str], path: Path, delimiter: str, names: Collection[str]) -> int:
    """How many known columns the header has if the file is read with this delimiter."""
    head: list[Line] = []
    try:
        head.extend(islice(_lines(file, path, delimiter), HEAD_ROWS))
    except FileTooLarge:
        raise
    except UserError:
        pass  # the fault may come from trying the wrong delimiter
    _, known_columns = find_header(head, names)
    return known_columns


def _has_spaced_header(file: IO[str], path: Path, delimiter: str, names: Collection[str]) -> bool:
    """Whether the header is typed as `a, b, c`. Then a space after the delimiter is no part of a cell."""
    head = list(islice(_lines(file, path, delimiter, strict=False), HEAD_ROWS))
    if not head:
        return False
    header_index, _ = find_header(head, names)
    _, (first, *others) = head[header_index]
    return bool(others) and not first.startswith(" ") and all(name.startswith(" ") for name in others)


def _replace_decimal_commas(row: Row) -> None:
    """In a file with semicolons, a comma in a score marks decimals."""
    for name, cell in row.items():
        if SCORE_COLUMN.fullmatch(normal(name)) and "." not in cell and "[" not in cell:
            row[name] = cell.replace(",", ".")


def _columns_with_doubtful_points(
    rows: Iterator[tuple[int, Row]], names: Collection[str], has_semicolons: bool = False
) -> list[str]:
    """The columns of scores in which `1.250` may mean 1250, judged by the first rows.

    That is so where commas mark decimals, as they do in files with semicolons, unless a value such as `0.5` shows that
    points do. A column of `names` may hold scores if it has only numbers.
    """
    columns: dict[str, None] = {}
    with_text: set[str] = set()
    with_commas: set[str] = set()
    with_decimal_points: set[str] = set()
    with suppress(UserError):  # it is raised again when the row is really read
        for _, row in islice(rows, SAMPLE_ROWS):
            columns = columns or dict.fromkeys(row)
            if all(name == cell for name, cell in row.items()):
                continue  # a repeated header
            for name, cell in row.items():
                text = _typed_text(cell)
                if not _NUMBER_OR_BLANK.fullmatch(text):
                    with_text.add(name)
                elif "," in text:
                    with_commas.add(name)
                elif _POINT.fullmatch(text) and not _POINT_OR_THOUSANDS.fullmatch(text):
                    with_decimal_points.add(name)
    doubtful = []
    for name in columns:
        may_hold_scores = SCORE_COLUMN.fullmatch(normal(name)) or (normal(name) in names and name not in with_text)
        commas_mark_decimals = has_semicolons or name in with_commas
        if may_hold_scores and commas_mark_decimals and name not in with_decimal_points:
            doubtful.append(name)
    return doubtful


def _refuse_doubtful_points(row: Row, columns: Sequence[str], origin: str) -> None:
    for name in columns:
        text = _typed_text(row[name])
        if _POINT_OR_THOUSANDS.fullmatch(text):
            raise UserError(
                f"{origin}: `{name}` is {text}, where the point may mark thousands or decimals. "
                f"Write {text.replace('.', '')} for thousands, or {text}0 for decimals."
            )


def _typed_text(cell: Any) -> str:
    """The cell's text, or nothing if a workbook stores it as a number, which is never in doubt."""
    if isinstance(cell, str) and not isinstance(cell, FormattedNumber):
        return cell.strip()
    return ""


def _lines(file: IO[str], path: Path, delimiter: str, is_spaced: bool = False, strict: bool = True) -> Iterator[Line]:
    """The first line's number and the cells of each row that is not blank, from the start of the file."""
    file.seek(0)
    number = 1
    row_lines: list[str] = []  # the lines of the row that is being read

    def recorded_lines() -> Iterator[str]:
        characters = 0
        for text in bounded_lines(file, path):
            characters = characters + len(text) if row_lines else len(text)
            if characters > MAX_ROW_CHARACTERS or len(row_lines) > MAX_LINES_IN_A_ROW:
                raise csv.Error(f"a row may have 16 MB at most, in {MAX_LINES_IN_A_ROW:,} lines")
            if text.count(delimiter) > MAX_DELIMITERS_IN_A_LINE:
                raise csv.Error(f"a line may have {MAX_DELIMITERS_IN_A_LINE:,} delimiters at most")
            row_lines.append(text)
            yield text

    reader = csv.reader(recorded_lines(), delimiter=delimiter, skipinitialspace=is_spaced, strict=strict)
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            # A TSV file need not quote at all, so a cell may be: "Hi" he said
            is_unquoted_tsv = delimiter == "\t" and len(row_lines) == 1 and "expected after" in str(error)
            if not is_unquoted_tsv:
                raise UserError(
                    f"{path}, line {number}: {error}. Check the row's quotes, and that {delimiter!r} parts the cells."
                ) from None
            cells = row_lines[0].rstrip("\n").split("\t")
        if cells is None:
            return
        spans_lines = len(row_lines) > 1 and len(cells) > 1
        if spans_lines and all(text.count("\t") == len(cells) - 1 for text in row_lines):
            raise UserError(f"{path}, line {number}: a quote joins lines that look like whole rows. Save it as CSV.")
        if not all(map(is_blank, cells)):
            yield number, cells
        number += len(row_lines)
        row_lines.clear()
