"""Single values of a row, read as text."""

import json
from typing import Any

from alignkit.core.errors import UserError


def as_text(value: Any, column: str) -> str:
    """A number or truth value becomes its JSON, and a missing value becomes empty text."""
    if isinstance(value, bool | int | float):
        is_nan = value != value  # pandas gives NaN for a blank cell
        return "" if is_nan else json.dumps(value)
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UserError(f"`{column}` should be text, not {value!r:.60}.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(f"`{column}` holds half of a surrogate pair, as in a cut-off emoji. Remove it.") from None
    return str(value)
