"""Checks of the text that a user types or pipes in as a prompt."""

import re
from collections.abc import Iterable
from typing import Any

from alignkit.core.errors import UserError

#: Python keeps a byte that it cannot decode as a lone surrogate. UTF-16 that is read as UTF-8 is full of NULs.
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")


def checked_texts(texts: Any, name: str) -> list[str]:
    """One text or several as a list, in which none is blank or wrongly encoded. Errors call each of them `name`."""
    is_collection = isinstance(texts, Iterable) and not isinstance(texts, str | bytes | dict)
    listed = list(texts) if is_collection else [texts]
    if not listed:
        raise UserError(f"Give at least one {name}.")
    for number, text in enumerate(listed, 1):
        origin = f"{name} {number}" if len(listed) > 1 else name
        if not isinstance(text, str):
            raise UserError(f"{origin} should be text, not {text!r:.60}.")
        if not text.strip():
            raise UserError(f"{origin} is blank. Give it a text, or remove it.")
        require_utf8(text, origin)
    return listed


def require_utf8(text: str, origin: str) -> None:
    """Refuse a text that came in another encoding. The tokenizer would fail on it, or the model read nonsense."""
    if _NOT_TEXT.search(text):
        raise UserError(f"{origin} is not UTF-8 text. Save the file as UTF-8, or set the terminal to it.")
