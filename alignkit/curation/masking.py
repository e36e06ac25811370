"""Take e-mail addresses and access keys out of text. It finds well-known forms, and is no guarantee."""

import re
from collections.abc import Sequence
from typing import Any

_KEY_FORMS = (
    r"hf_[A-Za-z0-9]{30,}",
    r"sk-[\w-]{20,}",
    r"[rs]k_(?:live|test)_\w{16,}",
    r"gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    r"AIza[\w-]{35}",
    r"xox[abprs]-[\w-]{10,}",
    r"eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,}",
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:[\w\s+/=]|\\[nr])*(?:-----END [A-Z ]*PRIVATE KEY-----)?",
)
# A table's cell may hold JSON, in which a match may follow an escape such as `\n`, and must not start inside one.
_AFTER_AN_ESCAPE = r"(?<=\\[nrt])|(?<=\\u[\da-f]{4})"
_NOT_IN_AN_ESCAPE = r"(?!(?<=\\)(?:[nrt]|u[\da-f]{4}))"
# The look-behinds keep a search linear in a long run of letters.
_EMAIL = rf"(?:{_AFTER_AN_ESCAPE}|(?<![\w.%+-])){_NOT_IN_AN_ESCAPE}[\w.%+-]+@(?:[\w-]+\.)+[A-Za-z]{{2,}}"
_KEY = rf"(?:{_AFTER_AN_ESCAPE}|(?<![\w-]))(?:{'|'.join(_KEY_FORMS)})"
#: For each value of the option `mask`, what is looked for and what replaces it.
MASKS = {
    "emails": (re.compile(_EMAIL, re.ASCII), "[EMAIL]"),
    "keys": (re.compile(_KEY, re.ASCII), "[KEY]"),
}


def masked(value: Any, mask_names: Sequence[str]) -> Any:
    """The value with the named masks applied to every text in it, however deeply nested."""
    if not mask_names:
        return value
    if isinstance(value, dict):
        return {key: masked(item, mask_names) for key, item in value.items()}
    if type(value) is list:  # the subclass `Annotations` holds no text, and must keep its type
        return [masked(item, mask_names) for item in value]
    if isinstance(value, str):
        for name in mask_names:
            pattern, replacement = MASKS[name]
            value = pattern.sub(replacement, value)
    return value
