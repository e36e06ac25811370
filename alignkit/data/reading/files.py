"""Stream the rows of one file, each with its origin: the file and line that a message can name."""

import csv
import gzip
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from alignkit.core.errors import UserError, first_line
from alignkit.data.formats.ambiguity import require_unambiguous
from alignkit.data.reading import tables
from alignkit.data.reading.cells import MAX_NESTING, extent
from alignkit.data.reading.json_files import TOO_DEEP, json_array, json_lines
from alignkit.data.reading.lines import MAX_ROW_CHARACTERS, TOO_LONG

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]

PARQUET_BATCH_ROWS = 256
_TEXT = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
SUFFIXES = (*_TEXT, ".parquet", ".xlsx", *(f"{suffix}.gz" for suffix in _TEXT))


def suffix_of(path: Path) -> str | None:
    """The one of `SUFFIXES` that the file's name ends with, in any letter case."""
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), None)


def read_file(path: Path, names: Collection[str] = (), sheet: str | None = None) -> Rows:
    """The origin and the row of each row of a file.

    `names` are the columns that the source maps. A table's header is found by them and by alignkit's own column names.
    """
    try:
        for location, row in _read(path, names, sheet):
            origin = f"{path}, {location}"
            if not isinstance(row, dict):
                raise UserError(f"{origin}: a row is an object with named columns, not {row!r:.60}.")
            characters, depth = extent(row)
            if depth > MAX_NESTING:
                raise UserError(f"{origin}: {TOO_DEEP}")
            if characters > MAX_ROW_CHARACTERS:
                raise UserError(f"{origin}: {TOO_LONG}")
            require_unambiguous(row, origin, names)
            yield origin, row
    except UnicodeDecodeError:
        raise UserError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: not a whole gzip file ({first_line(error)}). Fetch or write it again.") from None


def _read(path: Path, names: Collection[str], sheet: str | None) -> Iterator[tuple[str, Any]]:
    suffix = suffix_of(path)
    if suffix is None:
        raise UserError(f"{path}: cannot tell the format from this name. Use one of {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        yield from _parquet(path)
    elif suffix == ".xlsx":
        yield from tables.workbook(path, sheet, names)
    else:
        yield from _text(path, suffix, names)


def _text(path: Path, suffix: str, names: Collection[str]) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    open_file = gzip.open if suffix.endswith(".gz") else open
    suffix = suffix.removesuffix(".gz")
    with open_file(path, "rt", encoding="utf-8-sig") as file:
        if suffix in (".csv", ".tsv"):
            default_delimiter = "\t" if suffix == ".tsv" else ","
            yield from tables.delimited(file, path, default_delimiter, names)
            return
        # `Dataset.to_json` writes JSON Lines under the suffix .json.
        is_array = suffix == ".json" and file.read(4096).lstrip().startswith("[")
        file.seek(0)
        if is_array:
            yield from json_array(file, path)
        else:
            yield from json_lines(file, path)


def _parquet(path: Path) -> Rows:
    try:
        file = pyarrow.parquet.ParquetFile(path)
        for name, count in Counter(file.schema_arrow.names).items():
            if count > 1:
                raise UserError(f"{path}: two columns are named `{name}`. Rename one.")
        number = 0
        for batch in file.iter_batches(batch_size=_batch_rows(file.metadata, path)):
            for row in batch.to_pylist():
                number += 1
                yield f"row {number}", without_filler(row)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: not a whole Parquet file ({first_line(error)}). Write it again.") from None


def _batch_rows(metadata: Any, path: Path) -> int:
    """How many rows of a Parquet file to unpack at once, by the sizes that its row groups state."""
    batch_rows = PARQUET_BATCH_ROWS
    first_row = 1
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        bytes_per_row = group.total_byte_size // max(group.num_rows, 1) + 1
        if bytes_per_row > 4 * MAX_ROW_CHARACTERS:  # a character takes up to four bytes
            raise UserError(f"{path}, from row {first_row}: {TOO_LONG}")
        batch_rows = min(batch_rows, 1 + MAX_ROW_CHARACTERS // bytes_per_row)
        first_row += group.num_rows
    return batch_rows


def without_filler(row: Row) -> Row:
    """The row without the nulls inside its values.

    Arrow gives every message and tool call the keys of all others, as nulls. A chat template must not see them.
    """

    def strip(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strip(item) for key, item in value.items() if item is not None}
        return [strip(item) for item in value] if isinstance(value, list) else value

    return {column: strip(value) for column, value in row.items()}
