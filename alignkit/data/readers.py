"""Stream the rows of one file, each with the place that a message can name."""

import csv
import gzip
import json
import zlib
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from alignkit.core.errors import UserError, first_line
from alignkit.data import tables
from alignkit.data.cells import MAX_NESTING, extent

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]

MAX_ROW_CHARACTERS = 16 << 20
TOO_DEEP = f"a row may nest {MAX_NESTING} levels at most. Flatten or remove it."
_TEXT = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
SUFFIXES = (*_TEXT, ".parquet", ".xlsx", *(f"{suffix}.gz" for suffix in _TEXT))


def suffix_of(path: Path) -> str | None:
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), None)


def read_file(path: Path, names: Collection[str] = (), sheet: str | None = None) -> Rows:
    """A table's header is found by alignkit's own column names, and by `names`."""
    try:
        for place, row in _read(path, names, sheet):
            if not isinstance(row, dict):
                raise UserError(f"{path}, {place}: a row is an object with named columns, not {row!r:.60}.")
            size, depth = extent(row)
            if depth > MAX_NESTING:
                raise UserError(f"{path}, {place}: {TOO_DEEP}")
            if size > MAX_ROW_CHARACTERS:
                raise UserError(f"{path}, {place}: a row may have 16 MB at most. Split or remove it.")
            yield f"{path}, {place}", row
    except UnicodeDecodeError:
        raise UserError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: not a whole gzip file ({first_line(error)}). Fetch or write it again.") from None


def _read(path: Path, names: Collection[str], sheet: str | None) -> Iterator[tuple[str, Any]]:
    suffix = suffix_of(path)
    if suffix is None:
        raise UserError(f"{path}: cannot tell the format from this name. Use one of {', '.join(SUFFIXES)}.")
    if suffix in (".parquet", ".xlsx"):
        yield from _parquet(path) if suffix == ".parquet" else tables.workbook(path, sheet, names)
        return
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with (
        gzip.open(path, "rt", encoding="utf-8-sig")
        if suffix.endswith(".gz")
        else path.open(encoding="utf-8-sig") as file
    ):
        if "json" not in suffix:
            yield from tables.delimited(file, path, "\t" if "tsv" in suffix else ",", names)
            return
        # `Dataset.to_json` writes JSON Lines under the suffix .json.
        is_array = suffix.removesuffix(".gz") == ".json" and file.read(4096).lstrip().startswith("[")
        file.seek(0)
        if is_array:
            yield from ((f"row {i}", row) for i, row in enumerate(_parse_json(file.read(), path, 1), start=1))
        else:
            yield from _json_lines(file, path)


def _json_lines(file: IO[str], path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: a row may have 16 MB at most. Split or remove it.")
        if line.strip():
            yield f"line {number}", _parse_json(line.rstrip(), path, number)


def _parse_json(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {line + error.lineno - 1}: invalid or cut-off JSON at column {error.colno} ({error.msg}). "
            "Mend or remove the row. A file holds one object a line or, if named .json, one array of objects."
        ) from None
    except RecursionError:
        raise UserError(f"{path}, line {line}: {TOO_DEEP}") from None
    except ValueError as error:
        raise UserError(f"{path}, line {line}: {first_line(error)}. Mend or remove the row.") from None


def _parquet(path: Path) -> Rows:
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield f"row {number}", without_filler(row)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: not a whole Parquet file ({first_line(error)}). Write it again.") from None


def without_filler(row: Row) -> Row:
    """Arrow gives every message and tool call the keys of all others, as nulls. A template must not see them."""

    def strip(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strip(item) for key, item in value.items() if item is not None}
        return [strip(item) for item in value] if isinstance(value, list) else value

    return {column: strip(value) for column, value in row.items()}
