"""Single values of a row: whether they hold anything, and what they say as text."""

import json
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.formats.columns import is_blank


def as_text(value: Any, column: str) -> str:
    """The value of `column` as text. A number or truth value becomes its JSON, and a missing value empty text."""
    if value is None:
        return ""
    if isinstance(value, bool | int | float):
        is_nan = value != value  # pandas gives NaN for a blank cell
        return "" if is_nan else json.dumps(value)
    if not isinstance(value, str):
        raise UserError(f"`{column}` should be text, not {value!r:.60}.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(f"`{column}` holds half of a surrogate pair, as in a cut-off emoji. Remove it.") from None
    return str(value)


def is_filled(value: Any) -> bool:
    """Whether the value holds anything. Null, NaN, white space, and an empty list or mapping do not."""
    if isinstance(value, list | dict):
        return bool(value)
    if isinstance(value, str | float | None):
        return not is_blank(value)
    return True


def contains_text(whole: str, part: str) -> bool:
    """Whether `part` occurs in `whole`, whatever the white space, and not just as a piece of a longer word."""
    whole = " ".join(whole.split())
    part = " ".join(part.split())
    if part not in whole:
        return False
    is_one_word = part.isascii() and part.isalnum()
    if not is_one_word:
        return True
    words = "".join(character if character.isalnum() else " " for character in whole).split()
    return part in words
