"""Apply a source's `where` to rows whose numbers may be text, as in every CSV file."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.parser import ParsedResult

from alignkit.core.errors import UserError, first_line, suggest
from alignkit.data.formats.ambiguity import ScoreScale
from alignkit.data.formats.columns import FormattedNumber, Row, normal, number

_NUMBER_OR_BOOLEAN = re.compile(r"true|false|-?(0|[1-9]\d{0,17})(\.\d+)?", re.IGNORECASE | re.ASCII)
_PERCENTAGE = re.compile(r"-?\d{1,18}(\.\d+)?\s?%", re.ASCII)
_ORDERS_A_QUOTED_NUMBER = re.compile(r"[<>]=?\s*'-?[\d.]+'")
#: JMESPath nodes whose later children see the first child's result, not the row.
_CHAINS = ("subexpression", "index_expression", "projection", "filter_projection", "value_projection", "pipe")


def apply_where(rows: Iterable[tuple[str, Row]], where: str | None) -> Iterator[tuple[str, Row, bool]]:
    """Each row with its origin, and whether `where` keeps it. A column that no row has is an error."""
    if not where:
        for origin, row in rows:
            yield origin, row, True
        return
    expression = _compile(where)
    columns = sorted(set(_columns(expression.parsed)))
    # In approved == 'FALSE', the user compares a cell's text, so the cells must stay text.
    quoted_texts = re.findall(r"'(.*?)'", where)
    compares_text = any(_NUMBER_OR_BOOLEAN.fullmatch(text) for text in quoted_texts)
    orders_numbers = "<" in where or ">" in where
    scales = {column: ScoreScale() for column in columns} if orders_numbers else {}

    seen: set[str] = set()
    for origin, row in rows:
        values = _under_both_spellings(row)
        seen.update(values)
        for column, scale in scales.items():
            scale.add(values.get(column), column, origin)
        if not compares_text:
            values = {name: _typed(value) for name, value in values.items()}
        try:
            is_kept = bool(expression.search(values))
        except (JMESPathError, TypeError) as error:
            raise UserError(f"{origin}: `where` fails on this row ({first_line(error)}). Check its values.") from None
        yield origin, row, is_kept

    for column in columns:
        if seen and column not in seen:
            raise UserError(f"where: no row has the column `{column}`. {suggest(column, seen)}")


def _compile(where: str) -> ParsedResult:
    try:
        expression = jmespath.compile(where)
    except JMESPathError as error:
        raise UserError(f"where: `{where}` is no JMESPath ({first_line(error)}). Write it as in score > `5`.") from None
    if _ORDERS_A_QUOTED_NUMBER.search(where):
        raise UserError(f"where: `{where}` would compare a number as text. Write it as in score > `5`.")
    return expression


def _under_both_spellings(row: Row) -> Row:
    """The row with each column under its normal spelling too."""
    normalised = {normal(str(name)): value for name, value in row.items()}
    return normalised | row


def _typed(value: Any) -> Any:
    """The number or the boolean that a cell holds as text. Other values stay as they are."""
    if isinstance(value, FormattedNumber):
        return value.number
    if not isinstance(value, str):
        return value
    text = value.strip()
    if _PERCENTAGE.fullmatch(text):
        return number(text, "where")
    if _NUMBER_OR_BOOLEAN.fullmatch(text):
        return json.loads(text.lower())
    return value


def _columns(node: Any) -> Iterator[str]:
    """The columns of the row that a node of a parsed JMESPath expression reads."""
    if not isinstance(node, dict) or node["type"] == "expref":
        return
    if node["type"] == "field":
        yield node["value"]
    children = node["children"][:1] if node["type"] in _CHAINS else node["children"]
    for child in children:
        yield from _columns(child)
