"""A source's `where`, on rows whose numbers may be text, as in every CSV file."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError

from alignkit.core.errors import UserError, first_line, suggest
from alignkit.data.formats.columns import FormattedNumber, Row, normal, number

_VALUE = re.compile(r"true|false|-?(0|[1-9]\d{0,17})(\.\d+)?", re.IGNORECASE | re.ASCII)
_PERCENTAGE = re.compile(r"-?\d{1,18}(\.\d+)?\s?%", re.ASCII)
#: Their later parts see the first one's result, not the row.
_CHAINS = ("subexpression", "index_expression", "projection", "filter_projection", "value_projection", "pipe")


def sieve(rows: Iterable[tuple[str, Row]], where: str | None) -> Iterator[tuple[str, Row, bool]]:
    """Each row, and whether it is kept. A column that no row has is an error."""
    if not where:
        yield from ((origin, row, True) for origin, row in rows)
        return
    try:
        expression = jmespath.compile(where)
    except JMESPathError as error:
        raise UserError(f"where: `{where}` is no JMESPath ({first_line(error)}). Write it as in score > `5`.") from None
    if re.search(r"[<>]=?\s*'-?[\d.]+'", where):
        raise UserError(f"where: `{where}` would compare a number as text. Write it as in score > `5`.")
    compares_text = any(map(_VALUE.fullmatch, re.findall(r"'(.*?)'", where)))
    seen = set[str]()
    for origin, row in rows:
        values = row if compares_text else {name: _typed(value) for name, value in row.items()}
        seen.update(view := {normal(str(name)): value for name, value in values.items()} | values)
        try:
            kept = bool(expression.search(view))
        except (JMESPathError, TypeError) as error:
            raise UserError(f"{origin}: `where` fails on this row ({first_line(error)}). Check its values.") from None
        yield origin, row, kept
    if seen and (missing := sorted(set(_columns(expression.parsed)) - seen)):
        raise UserError(f"where: no row has the column `{missing[0]}`. {suggest(missing[0], seen)}")


def _typed(value: Any) -> Any:
    """A cell that holds a number or a truth value, as that."""
    if isinstance(value, FormattedNumber):
        return value.number
    if isinstance(value, str) and _PERCENTAGE.fullmatch(value.strip()):
        return number(value, "where")
    return json.loads(value.lower()) if isinstance(value, str) and _VALUE.fullmatch(value.strip()) else value


def _columns(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and node["type"] != "expref":
        yield from [node["value"]] if node["type"] == "field" else []
        for child in node["children"][: 1 if node["type"] in _CHAINS else None]:
            yield from _columns(child)
