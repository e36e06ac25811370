"""A recipe's source, opened: local files, a Hub data set, or rows passed in Python."""

import inspect
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from glob import escape
from itertools import chain, islice
from pathlib import Path
from typing import Any

from alignkit.config.fields import HUB_ID
from alignkit.config.locations import matching_files
from alignkit.config.source import DatasetFormat, Source
from alignkit.core import user_code
from alignkit.core.errors import UserError, suggest
from alignkit.core.hashing import file_fingerprint, fingerprint
from alignkit.data.formats.blank_prompts import without_blank_prompts
from alignkit.data.formats.column_use import ColumnUse
from alignkit.data.formats.columns import column
from alignkit.data.formats.conversion import convert, header_names
from alignkit.data.formats.parsing import COLUMNS
from alignkit.data.formats.threads import Converted
from alignkit.data.reading.files import SUFFIXES, Row, Rows, read_file, suffix_of, without_filler
from alignkit.data.reading.hub_rows import hub_rows
from alignkit.data.reasons import LEFT_OUT


class DatasetReader:
    """A source's rows in TRL's shapes. It can be read any number of times."""

    def __init__(self, source: Source, default_split: str, group_answers: bool = False) -> None:
        """`group_answers` is for readers that compare completions. Rows of one scored completion each then become a
        ranking for each prompt, and a row whose prompt is blank is left out."""
        self.source, self._group_answers = source, group_answers
        self.label = source.path if isinstance(source.path, str) else "the given rows"
        #: The shape that the source names, if it is one of TRL's.
        self.format = next((shape for shape in COLUMNS if shape == source.format), None)
        #: The last reading's stored rows that became no row, by their reason.
        self.left_out = Counter[str]()
        #: What the last reading saw of the columns.
        self.column_use = ColumnUse()
        self._files: list[Path] = []
        self._rows: Any = source.path
        self._joined = source.join and DatasetReader(Source(path=source.join.path), default_split)
        if isinstance(source.path, str):
            split = source.split or default_split
            self._files = _local_files(source, split)
            self._rows = None if self._files else hub_rows(source, split)

    def __iter__(self) -> Rows:
        self.left_out.clear()
        for item in self.converted(self.raw()):
            if item.reason == "malformed":
                raise UserError(f"{item.origin}: {item.detail}")
            if item.reason is None:
                yield item.origin, item.row
            else:
                self.left_out[item.reason] += 1

    @property
    def files(self) -> list[Path]:
        """Its local files, if it has any."""
        return self._files

    @property
    def is_local(self) -> bool:
        return bool(self._files) or not isinstance(self.source.path, str)

    def raw(self) -> Rows:
        """The rows as they are stored, after `fraction` and `max_rows`."""
        share = self.source.fraction
        kept = (item for i, item in enumerate(self._all()) if math.ceil((i + 1) * share) > math.ceil(i * share))
        return islice(kept, self.source.max_rows)

    def converted(self, raw: Rows) -> Iterator[Converted]:
        """The stored rows `raw` in TRL's formats, each with the reason why it is left out, if there is one."""
        self.column_use = ColumnUse.of(self.source)
        items = convert(self._with_joined(raw), self.source, self._group_answers, self.column_use)
        for item in without_blank_prompts(items) if self._group_answers else items:
            if item.reason is None:
                self.column_use.add_converted(item.row)
            yield item

    def formats(self, wanted: Sequence[DatasetFormat]) -> Sequence[DatasetFormat]:
        """The formats to read its rows as: the one that it names, or else those that the reader wants."""
        return [self.format] if self.format else wanted

    def column_warnings(self, wanted: Sequence[DatasetFormat], read_elsewhere: Collection[str] = ()) -> list[str]:
        """What the last reading found out about columns that do not reach the model."""
        return list(self.column_use.warnings(self.label, self.formats(wanted), read_elsewhere))

    @cached_property
    def fingerprint(self) -> str:
        """Depends on the rows and on how they are taken, but not on where they lie."""
        source, content = self.source, [file_fingerprint(path) for path in self._files]
        if not self._files:
            digest = ""
            for _, row in self.raw():
                digest = fingerprint(digest, row)
            content = [digest]
        keys = {"fraction", "max_rows", "format", "rename", "columns", "where", "vote_values", "name"}
        joined = source.join and self._joined and [self._joined.fingerprint, source.join.key]
        settings = source.model_dump(include=keys, exclude_defaults=True)
        if source.format and user_code.is_named(source.format):
            module = inspect.getmodule(user_code.load(source.format, "format"))
            file = getattr(module, "__file__", None)
            settings["format"] = source.format.rpartition(":")[2], file and file_fingerprint(Path(file))
        return fingerprint(content, settings, joined)

    def _all(self) -> Rows:
        names = header_names(self.source)
        files = (read_file(path, names, self.source.name) for path in self._files)
        return chain.from_iterable(files) if self._files else self._from_memory()

    def _with_joined(self, rows: Rows) -> Rows:
        """Where both rows have a column, the source's own wins."""
        if not (self.source.join and self._joined):
            yield from rows
            return
        key, table = self.source.join.key, dict[str, Row]()

        def value(origin: str, row: Row) -> str:
            if (name := column(row, key)) is None:
                raise UserError(f"{origin}: `join` needs the column `{key}`, which is missing. {suggest(key, row)}")
            return str(row[name]).strip()

        for origin, row in self._joined.raw():
            if table.setdefault(value(origin, row), row) is not row:
                raise UserError(f"{origin}: `join` needs each `{key}` once, and {value(origin, row)} is repeated.")
        for origin, row in rows:
            if value(origin, row) not in table:
                raise UserError(f"{origin}: {self._joined.label} has no row with the `{key}` {value(origin, row)}.")
            yield origin, table[value(origin, row)] | row

    def _from_memory(self) -> Iterator[tuple[str, Row]]:
        from_arrow = hasattr(self._rows, "with_format")
        for number, row in enumerate(self._rows.with_format(None) if from_arrow else self._rows, start=1):
            origin = f"{self.label}, row {number}"
            if not isinstance(row, Mapping):
                raise UserError(f"{origin}: a row is a mapping of column names to values, not {row!r:.60}.")
            yield origin, without_filler(dict(row)) if from_arrow else dict(row)


def left_out_warnings(source: DatasetReader) -> list[str]:
    """For commands that have no summary: the stored rows that the last reading left out unasked."""
    return [
        f"{source.label}: {count} left out as {reason}: {LEFT_OUT[reason]}."
        for reason, count in source.left_out.items()
        if reason != "filtered"
    ]


def split_files(folder: str, split: str, patterns: list[str] | None = None) -> list[Path]:
    patterns = patterns or [*(split + suffix for suffix in SUFFIXES), f"{split}-*", f"{split}/*", f"data/{split}-*"]
    return [file for pattern in patterns for file in matching_files(f"{escape(folder)}/{pattern}") if suffix_of(file)]


def _local_files(source: Source, split: str) -> list[Path]:
    """The source's files, or none if it is a Hub id."""
    path = source.path
    if Path(path).is_dir():
        files = split_files(path, split, source.data_files)
        if not files:
            wanted = (source.data_files or [f"{split}.jsonl"])[0]
            raise UserError(f"{path}: this folder has no {wanted} or the like. Name a file, or set `split`.")
        misplaced = ["name", "revision"]
    else:
        files = matching_files(path)
        if not files and HUB_ID.fullmatch(path) and not suffix_of(Path(path)):
            return []
        if not files:
            raise UserError(f"{path}: no such file. Check the path; a Hub id has the form owner/name.")
        misplaced = ["name", "revision", "split", "data_files"]
    for key in misplaced:
        if getattr(source, key) is not None and not (key == "name" and suffix_of(files[0]) == ".xlsx"):
            raise UserError(f"{path}: `{key}` has no meaning for this local source. Remove it.")
    return files
