"""Which of a source's columns reach the model, so that the others can be reported."""

import re
from collections.abc import Collection, ItemsView, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from alignkit.config.source import DatasetFormat, Source
from alignkit.core.errors import UserError
from alignkit.data.formats.columns import Row, is_blank, normal
from alignkit.data.formats.parsing import parse_row

#: Rows with different sets of filled columns that are kept, to be parsed for the report.
_LAYOUTS_KEPT = 64
_NAMES_SHOWN = 20


class TrackedRow(dict[str, Any]):
    """A row that adds the name of each column that is read to `read`."""

    def __init__(self, row: Row, read: set[str]) -> None:
        super().__init__(row)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        self._read.update(self)
        return super().items()

    def __ror__(self, other: Row) -> Row:  # type: ignore[override]
        return other | dict(self.items())


@dataclass
class ColumnUse:
    """What one pass over a source has seen of its columns."""

    #: Each column that has a value in some row, with the origin of the first such row.
    filled: dict[str, str] = field(default_factory=dict)
    #: The columns that the source's options and the conversion of its format read, in their normal spelling.
    converted: set[str] = field(default_factory=set)
    #: The origin and the value of the first `label` that says neither good nor bad.
    unclear_label: tuple[str, str] | None = None
    _samples: dict[tuple[str, ...], Row] = field(default_factory=dict)

    @classmethod
    def of(cls, source: Source) -> "ColumnUse":
        """Starts with the columns that the source's `columns`, `where` and `join` name."""
        expressions = [source.where or "", source.join.key if source.join else ""]
        for value in source.columns.values():
            expressions += [value] if isinstance(value, str) else value
        names = {normal(name) for expression in expressions for name in (expression, *re.findall(r"\w+", expression))}
        return cls(converted=names)

    def add_stored(self, origin: str, row: Row) -> None:
        for name, value in row.items():
            if name not in self.filled and _is_filled(value):
                self.filled[name] = origin

    def add_converted(self, row: Row) -> None:
        if len(self._samples) < _LAYOUTS_KEPT:
            layout = tuple(name for name, value in row.items() if _is_filled(value))
            self._samples.setdefault(layout, row)

    def unused(self, shapes: Sequence[DatasetFormat], read_elsewhere: Collection[str] = ()) -> list[str]:
        """The filled columns that are read neither as one of `shapes` nor by a reward function or the like."""
        used = self.converted | set(map(normal, read_elsewhere))
        for row in self._samples.values():
            with suppress(UserError):
                used |= parse_row(row, shapes).columns
        return [name for name in self.filled if normal(str(name)) not in used]

    def label_warnings(self, read_elsewhere: Collection[str] = ()) -> Iterator[str]:
        if self.unclear_label and "label" not in read_elsewhere:
            origin, value = self.unclear_label
            yield (
                f"{origin}: `label` is {value}, which says neither good nor bad, so such answers are used as good "
                "ones. Keep the good rows with the source's `where`, or write the labels as true and false."
            )

    def warnings(
        self, label: str, shapes: Sequence[DatasetFormat], read_elsewhere: Collection[str] = ()
    ) -> Iterator[str]:
        """What to tell the user about the source called `label`."""
        if "prompt_completion" in shapes:
            yield from self.label_warnings(read_elsewhere)
        if names := self.unused(shapes, read_elsewhere):
            yield (
                f"{label}: these columns do not reach the model: {listed(names)}. If one should, map it with the "
                "source's `rename` or `columns`."
            )


def listed(names: Sequence[object]) -> str:
    shown = ", ".join(f"`{name!s:.60}`" for name in names[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"


def _is_filled(value: Any) -> bool:
    if isinstance(value, list | dict):
        return bool(value)
    return not (isinstance(value, str | float | None) and is_blank(value))
