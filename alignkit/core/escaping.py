"""Show users' text as text, so that it cannot steer a terminal or reorder a page."""

import json
import re

#: Control characters other than tabs and line ends, overrides of the writing direction, and lone surrogates.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)",
)


def visible(text: str) -> str:
    r"""Spell out control characters as Python does, so that an escape becomes the four characters `\x1b`."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def visible_line(text: str) -> str:
    """Spell out control characters, line ends and tabs, for text that must stay on its line or in its cell."""
    return visible(text).replace("\r", "\\r").replace("\n", "\\n").replace("\t", "\\t")


def visible_json(document: str) -> str:
    """Spell out the control characters of a JSON document with JSON's own escapes, which keeps its value."""
    return _UNSAFE.sub(lambda match: json.dumps(match[0])[1:-1], document)
