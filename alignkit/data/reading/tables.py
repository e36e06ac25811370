"""CSV, TSV and xlsx as spreadsheets save them. Every cell of a text file stays text: `007` and `NA` are answers."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from alignkit.core.errors import UserError, suggest
from alignkit.data.formats.columns import FormattedNumber, Row, is_blank, is_known, normal
from alignkit.data.reading.lines import MAX_ROW_CHARACTERS, FileTooLarge, bounded_lines
from alignkit.data.reading.workbooks import open_sheets

#: A line's or row's number, and its cells.
Line = tuple[int, Sequence[Any]]

#: Rows at the top in which the header is looked for.
HEAD_ROWS = 12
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
    """The delimiter is the one under which the header has the most known columns, or of `names`."""

    def known_columns(delimiter: str) -> int:
        file.seek(0)
        head: list[Line] = []
        try:
            head.extend(islice(_lines(file, path, delimiter), HEAD_ROWS))
        except FileTooLarge:
            raise
        except UserError:
            pass  # the fault may come from trying the wrong delimiter
        return _find_header(head, names)[1]

    delimiter = max([default, *DELIMITERS], key=known_columns)
    file.seek(0)
    head = list(islice(_lines(file, path, delimiter, strict=False), HEAD_ROWS))
    header = head[_find_header(head, names)[0]][1] if head else []
    # Where the header is typed as `a, b, c`, a space after the delimiter is no part of a cell.
    spaced = len(header) > 1 and not header[0].startswith(" ") and all(name.startswith(" ") for name in header[1:])
    cure = f"{delimiter!r} must part the cells, and text with it needs double quotes."

    def rows() -> Iterator[tuple[int, Row]]:
        file.seek(0)
        return _rows(_lines(file, path, delimiter, spaced), names, f"{path}, line", cure)

    doubtful = _columns_with_doubtful_points(rows(), names, has_semicolons=delimiter == ";")
    for line, row in rows():
        _refuse_doubtful_points(row, doubtful, f"{path}, line {line}")
        if delimiter == ";":  # with semicolons, a comma marks decimals
            for name in row:
                if SCORE_COLUMN.fullmatch(normal(name)) and "." not in row[name] and "[" not in row[name]:
                    row[name] = row[name].replace(",", ".")
        yield f"line {line}", row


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


def _refuse_doubtful_points(row: Row, columns: Sequence[str], place: str) -> None:
    for name in columns:
        text = _typed_text(row[name])
        if _POINT_OR_THOUSANDS.fullmatch(text):
            raise UserError(
                f"{place}: `{name}` is {text}, where the point may mark thousands or decimals. "
                f"Write {text.replace('.', '')} for thousands, or {text}0 for decimals."
            )


def _typed_text(cell: Any) -> str:
    """The cell's text, or nothing if a workbook stores it as a number, which is never in doubt."""
    if isinstance(cell, str) and not isinstance(cell, FormattedNumber):
        return cell.strip()
    return ""


def workbook(path: Path, sheet: str | None, names: Collection[str]) -> Iterator[tuple[str, Row]]:
    """The rows of the sheet that is named, or else of the one with a known header, or else of the first."""
    with open_sheets(path) as sheets:
        if sheet is None:
            headed = []
            for title, candidate in sheets.items():
                _, known_columns = _find_header(list(islice(candidate.rows(), HEAD_ROWS)), names)
                if known_columns:
                    headed.append(title)
            if len(headed) > 1:
                raise UserError(f"{path} has rows on the sheets {', '.join(headed)}. Choose one with the key `name`.")
            sheet = [*headed, *sheets][0]
        elif sheet not in sheets:
            raise UserError(f"{path} has no sheet `{sheet}`. {suggest(sheet, sheets)}")
        where = f"{path}, row"
        doubtful = _columns_with_doubtful_points(_rows(sheets[sheet].rows(), names, where, None), names)
        for number, row in _rows(sheets[sheet].rows(warn=True), names, where, None):
            _refuse_doubtful_points(row, doubtful, f"{where} {number}")
            yield f"row {number}", row


def _lines(file: IO[str], path: Path, delimiter: str, spaced: bool = False, strict: bool = True) -> Iterator[Line]:
    """The first line's number and the cells of each row that is not blank."""
    line = 1
    source: list[str] = []  # the lines of the row that is being read

    def recorded_lines() -> Iterator[str]:
        characters = 0
        for text in bounded_lines(file, path):
            characters = characters + len(text) if source else len(text)
            if characters > MAX_ROW_CHARACTERS or len(source) > MAX_LINES_IN_A_ROW:
                raise csv.Error(f"a row may have 16 MB at most, in {MAX_LINES_IN_A_ROW:,} lines")
            if text.count(delimiter) > MAX_DELIMITERS_IN_A_LINE:
                raise csv.Error(f"a line may have {MAX_DELIMITERS_IN_A_LINE:,} delimiters at most")
            source.append(text)
            yield text

    reader = csv.reader(recorded_lines(), delimiter=delimiter, skipinitialspace=spaced, strict=strict)
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if delimiter != "\t" or len(source) > 1 or "expected after" not in str(error):
                raise UserError(
                    f"{path}, line {line}: {error}. Check the row's quotes, and that {delimiter!r} parts the cells."
                ) from None
            cells = source[0].rstrip("\n").split("\t")  # a TSV file need not quote at all: "Hi" he said
        if cells is None:
            return
        if len(source) > 1 and len(cells) > 1 and all(text.count("\t") == len(cells) - 1 for text in source):
            raise UserError(f"{path}, line {line}: a quote joins lines that look like whole rows. Save it as CSV.")
        if not all(map(is_blank, cells)):
            yield line, cells
        line += len(source)
        source.clear()


def _find_header(head: Sequence[Line], names: Collection[str]) -> tuple[int, int]:
    """Its place, and its known columns. A title may stand above it: a narrower row, or one without known names."""
    best, widest = (0, 0), 0
    for place, (_, cells) in enumerate(head):
        filled = [str(cell) for cell in cells if not is_blank(cell)]
        known = sum(is_known(cell) or normal(cell[:200]) in names for cell in filled)
        if known > best[1] and (len(filled) > widest or widest == 1 or (known == len(filled) > 1 and not best[1])):
            best = place, known
        widest = max(widest, len(filled))
    return best


def _rows(lines: Iterator[Line], names: Collection[str], where: str, cure: str | None) -> Iterator[tuple[int, Row]]:
    """With a `cure`, every row must be as wide as the header."""
    if not (head := list(islice(lines, HEAD_ROWS))):
        return
    start = _find_header(head, names)[0]
    header = [str(cell).strip() for cell in head[start][1]]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise UserError(f"{where} {head[start][0]}: two columns are named `{repeated[0]}`. Rename one.")
    for line, cells in chain(head[start + 1 :], lines):
        fits = not any(map(str.strip, cells[len(header) :])) and not any(header[len(cells) :]) if cure else True
        if not fits:
            raise UserError(
                f"{where} {line}: {len(cells)} cells, but the header has {len(header)}. The first line must name the "
                f"columns, {cure}"
            )
        yield line, {name: cells[i] if i < len(cells) else "" for i, name in enumerate(header) if name}
