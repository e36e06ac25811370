"""Apply a source's `rename` and `columns` to its rows."""

from typing import Any

from alignkit.config.source import Source
from alignkit.core.errors import UserError, suggest
from alignkit.data.formats.columns import OWN, Row, column, normal, pick
from alignkit.data.formats.values import as_text


def map_columns(row: Row, source: Source) -> Row:
    """The row after the source's `rename` and `columns`, with TRL's columns in TRL's spelling."""
    new_names = _new_names(row, source)
    mapped = {}
    for name, value in row.items():
        if name not in new_names:
            mapped[_trl_spelling(name, row)] = value
    for name, new_name in new_names.items():
        if new_name is not None:
            mapped[new_name] = row[name]
    for new_name, expression in source.columns.items():
        mapped[new_name] = _evaluate(expression, row, new_name)
    return mapped


def _new_names(row: Row, source: Source) -> dict[str, str | None]:
    """The source's `rename`, with the names as this row spells them. A column to be left out may be missing."""
    new_names = {}
    for name, new_name in source.rename.items():
        spelling = column(row, name)
        if spelling is not None:
            new_names[spelling] = new_name
        elif new_name is not None:
            raise UserError(f"`rename` names the column `{name}`, which is missing. {suggest(name, row)}")
    return new_names


def _trl_spelling(name: str, row: Row) -> str:
    """`Chosen` becomes `chosen`, unless the row has that too. Other columns keep their names."""
    spelling = normal(str(name))
    return spelling if spelling in OWN and spelling not in row else name


def _evaluate(expression: str | list[str], row: Row, new_name: str) -> Any:
    """The value of an entry of `columns`. A list gives a list, but for `prompt` and `text` it gives paragraphs."""
    if isinstance(expression, str):
        return pick(row, expression)
    values = [pick(row, part) for part in expression]
    if new_name not in ("prompt", "text"):
        return values
    paragraphs = [as_text(value, new_name) for value in values]
    return "\n\n".join(text for text in paragraphs if text.strip())


def header_names(source: Source) -> set[str]:
    """The column names that the source's options give, by which a table's header is found."""
    names = [*source.rename, *source.column_expressions()]
    if source.join:
        names.append(source.join.key)
    return set(map(normal, names))
