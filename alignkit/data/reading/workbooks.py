"""The cells of an xlsx workbook, as the user sees them.

openpyxl streams the rows. It does not report merged cells or formulas without a value while it does so, and it has no
limits, so each sheet's XML is scanned once beforehand.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime, time
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.parsers import expat
from zipfile import BadZipFile, ZipFile

from alignkit.core.errors import UserError, first_line
from alignkit.data.formats.columns import FormattedNumber, is_blank
from alignkit.data.reading.file_warnings import warn_once
from alignkit.data.reading.lines import MAX_ROW_CHARACTERS, TOO_LONG
from alignkit.data.reading.number_formats import SIGNIFICANT_DIGITS, shown_text

#: The limits of a sheet in Excel.
MAX_ROWS = 1 << 20
MAX_COLUMNS = 1 << 14
MAX_UNPACKED_BYTES = 512 << 20
#: Real sheets unpack to about ten times their size. A part that is larger than a row may be, may not exceed this.
MAX_COMPRESSION = 200

#: How a workbook stores a control character or a protected underscore, such as `_x000D_` for a carriage return.
_ESCAPE = re.compile(r"_x(00[01][0-9a-fA-F]|005[fF])_")
#: The last is the base class of ElementTree's and lxml's errors.
_DAMAGE = (BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError, expat.ExpatError, SyntaxError)


@contextmanager
def open_sheets(path: Path) -> Iterator[dict[str, "Sheet"]]:
    """The workbook's sheets by their titles."""
    from openpyxl import load_workbook  # slow to import

    try:
        with ZipFile(path) as archive:
            _require_sane_size(archive, path)
            # Programs that cannot calculate, such as XlsxWriter, save 0 for every formula and set this flag.
            is_uncalculated = "xl/workbook.xml" in archive.namelist() and (
                b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
            )
        with closing(load_workbook(path, read_only=True, data_only=True)) as book:
            yield {sheet.title: Sheet(sheet, path, is_uncalculated) for sheet in book.worksheets}
    except _DAMAGE as error:
        raise UserError(f"{path}: not a whole xlsx workbook ({first_line(error)}). Save it again.") from None


def _require_sane_size(archive: ZipFile, path: Path) -> None:
    """`zipfile` never unpacks more than a part's stated size, so the stated sizes can be trusted."""
    parts = [part for part in archive.infolist() if not part.filename.startswith("xl/media/")]
    unpacked = sum(part.file_size for part in parts)
    is_inflated = any(part.file_size > max(MAX_ROW_CHARACTERS, MAX_COMPRESSION * part.compress_size) for part in parts)
    if unpacked > MAX_UNPACKED_BYTES or is_inflated:
        raise UserError(
            f"{path} unpacks to {unpacked >> 20:,} MB. A workbook may unpack to {MAX_UNPACKED_BYTES >> 20} MB, and to "
            f"{MAX_COMPRESSION} times its size, at most. Save the sheet as CSV."
        )


class Sheet:
    """One worksheet, which can be read any number of times."""

    def __init__(self, worksheet: Any, path: Path, is_uncalculated: bool) -> None:
        self._worksheet = worksheet
        self._path = path
        self._is_uncalculated = is_uncalculated

    def rows(self, warn: bool = False) -> Iterator[tuple[int, list[Any]]]:
        """The number and the values of each row that is not blank. A merged cell counts for all its rows.

        With `warn`, the first cell in each column that cannot be read as it is shown gets a warning.
        """
        scan = self._scan
        reported: set[tuple[int, str]] = set()
        # For each column with a merged cell: the cell's last row, and its value.
        merged: dict[int, tuple[int, Any]] = {}
        self._worksheet.reset_dimensions()  # some programs write wrong ones
        for number, cells in enumerate(self._worksheet.iter_rows(), start=1):
            values = []
            for column, cell in enumerate(cells):
                value, problem = _read_cell(cell, (number, column) in scan.formulas_without_value)
                values.append(value)
                if warn and problem and (column, problem) not in reported:
                    reported.add((column, problem))
                    self._warn(cell.coordinate, problem)
            for column, last_row in scan.merged_from_row.get(number, ()):
                merged[column] = last_row, values[column] if column < len(values) else ""
            if all(map(is_blank, values)):
                continue
            for column, (last_row, value) in merged.items():
                if number <= last_row:
                    values += [""] * (column + 1 - len(values))
                    values[column] = value
            yield number, values

    def _warn(self, coordinate: str, problem: str) -> None:
        message = f"{self._path}, sheet {self._worksheet.title}, cell {coordinate} and any like it below: {problem}"
        warn_once(self._path, message)

    @cached_property
    def _scan(self) -> "_SheetScan":
        scan = _SheetScan(f"{self._path}, sheet {self._worksheet.title}", self._is_uncalculated)
        parser = expat.ParserCreate(namespace_separator=" ")
        parser.buffer_text = True
        parser.StartElementHandler = scan.start
        parser.EndElementHandler = scan.end
        parser.CharacterDataHandler = scan.text
        with self._worksheet._get_source() as xml:  # private in openpyxl; every test of a workbook passes through here
            parser.ParseFile(xml)
        return scan


def _read_cell(cell: Any, lacks_value: bool) -> tuple[Any, str | None]:
    """The cell's value, and a problem if that is not what the cell shows."""
    value = cell.value
    if lacks_value:
        return "", "its formula has no saved value, so it is read as blank. Recalculate and save it in a spreadsheet."
    if value is None:
        return "", None
    if cell.data_type == "e":
        return "", f"it shows the error {value}, and is read as blank. Fix its formula, or type the text."
    if isinstance(value, str):
        text = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
        return text.replace("\r\n", "\n").replace("\r", "\n"), None  # as in a text file
    if isinstance(value, bool):
        return str(value).upper(), None
    if isinstance(value, float):
        value = float(f"{value:.{SIGNIFICANT_DIGITS}g}")
    code = cell.number_format
    is_number = isinstance(value, int | float)
    if is_number and code.lower() in ("general", "@"):
        return value, None
    shown = shown_text(value, code)
    if shown is not None:
        return FormattedNumber.of(value, shown) if is_number else shown, None
    if isinstance(value, datetime) and value.time() == time.min:
        value = value.date()
    plain = "the plain number" if is_number else "an ISO date or time, such as 2024-01-31"
    problem = f"its format `{code}` is not applied, so it is read as {plain}. To keep what it shows, save as CSV."
    return value if is_number else str(value), problem


class _SheetScan:
    """Handlers for expat that check a sheet's limits, and find its merged cells and its formulas without a value.

    Rows count from 1, as in the sheet. Columns count from 0, as in a row's list of values.
    """

    def __init__(self, origin: str, is_uncalculated: bool) -> None:
        from openpyxl.utils import cell  # slow to import

        self._references = cell
        self._origin = origin
        self._is_uncalculated = is_uncalculated
        #: For each row, the column and the last row of the merged cells that start in it.
        self.merged_from_row: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self.formulas_without_value: set[tuple[int, int]] = set()
        self._row = 0
        self._row_characters = 0
        self._row_cells = 0
        self._cell: dict[str, str] = {}
        self._has_formula = False
        self._saved_value = ""
        self._tag = ""

    def start(self, name: str, attributes: dict[str, str]) -> None:
        self._tag = name.rpartition(" ")[2]
        if self._tag == "c":
            self._row_cells += 1
            self._cell = attributes
            self._has_formula = False
            self._saved_value = ""
        elif self._tag == "f":
            self._has_formula = True
        elif self._tag == "row":
            self._row = int(float(attributes.get("r", self._row + 1)))
            self._row_characters = 0
            self._row_cells = 0
        elif self._tag == "mergeCell":
            first_column, first_row, _, last_row = self._references.range_boundaries(attributes["ref"])
            if first_row and first_column and last_row > first_row:
                self.merged_from_row[first_row].append((first_column - 1, last_row))
        if self._row > MAX_ROWS or self._row_cells > MAX_COLUMNS:
            raise UserError(
                f"{self._origin}: a sheet may have {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns at most. "
                "Save the rows as JSONL."
            )

    def text(self, text: str) -> None:
        self._row_characters += len(text)
        if self._row_characters > MAX_ROW_CHARACTERS:
            raise UserError(f"{self._origin}, row {self._row}: {TOO_LONG}")
        if self._tag == "v":
            self._saved_value += text.strip()

    def end(self, name: str) -> None:
        if not self._has_formula or name.rpartition(" ")[2] != "c":
            return
        is_text = self._cell.get("t") in ("str", "inlineStr")  # then an empty value is the formula's result
        is_missing = not self._saved_value and not is_text
        is_placeholder = self._saved_value == "0" and self._is_uncalculated
        if is_missing or is_placeholder:
            column = self._references.coordinate_to_tuple(self._cell["r"])[1] if "r" in self._cell else self._row_cells
            self.formulas_without_value.add((self._row, column - 1))
