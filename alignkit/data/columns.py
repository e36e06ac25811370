"""Columns as people name and fill them."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from unicodedata import normalize

import jmespath
from jmespath.exceptions import JMESPathError

from alignkit.core.errors import UserError, first_line, suggest

Row = dict[str, Any]

#: The columns of TRL's shapes.
OWN = frozenset(
    {"prompt", "completion", "completions", "chosen", "rejected", "label", "scores", "messages", "text"}
    | {"tools", "chat_template_kwargs", "margin", "constraints", "suffix"}
)
PROMPTS = ("prompt", "instruction", "question", "query", "input", "text")
ANSWERS = ("completion", "response", "answer", "output", "reply", "result", "summary")
THUMBS = ("label", "thumbs", "thumb", "feedback", "kto_tag", "rating", "vote")
VOTES = ("winner", "votes", "vote", "choice", "preference", "preferred", "better", "verdict", "label")
#: What tells several columns of one kind apart, as in `response_a` and `annotator2`.
SUFFIX = r"(?:_?(\d+|[a-d])|_([e-z]|left|right|tie))"
_OTHERS = ("conversations", "message_id", "parent_id", "role", "score", "rank", "ranks", "model", "annotator")
_KNOWN = re.compile(f"(?:{'|'.join([*OWN, *PROMPTS, *ANSWERS, *THUMBS, *VOTES, *_OTHERS])}){SUFFIX}?")
LABELS = {
    **dict.fromkeys(["true", "1", "1.0", "+1", "yes", "up", "thumbs_up", "👍", "good", "like", "positive"], 1.0),
    **{"thumbsup": 1.0, "helpful": 1.0, "thumbsdown": 0.0, "unhelpful": 0.0, "not_helpful": 0.0},
    **dict.fromkeys(["false", "0", "0.0", "-1", "no", "down", "thumbs_down", "👎", "bad", "dislike", "negative"], 0.0),
}


@lru_cache(maxsize=4096)
def normal(name: str) -> str:
    """`Response A ` is `response_a`."""
    return re.sub(r"(?<=\w)[\s-]+", "_", name.strip().lower())


def is_known(name: str) -> bool:
    return len(name) < 40 and bool(_KNOWN.fullmatch(normal(name)))


def first_of(row: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in row), None)


@lru_cache(maxsize=256)
def numbered(names: tuple[str, ...], stems: tuple[str, ...]) -> dict[str, str]:
    """The columns of the first stem that has several, by their suffix and in its order."""
    for stem in stems:
        found = {m[1] or m[2]: name for name in names if (m := re.fullmatch(stem + SUFFIX, name))}
        if len(found) > 1:
            return {suffix: found[suffix] for suffix in sorted(found, key=lambda suffix: suffix.zfill(9))}
    return {}


def column(row: Row, name: str) -> str | None:
    """The row's spelling of a name."""
    return name if name in row else next((own for own in row if normal(own) == normal(name)), None)


def pick(row: Row, expression: str) -> Any:
    """A column by its name, or else a JMESPath expression over the row."""
    if (name := column(row, expression)) is not None:
        return row[name]
    if re.fullmatch(r"[\w ]+", expression):
        raise UserError(f"the column `{expression}` is missing. {suggest(expression, row)}")
    try:
        return jmespath.search(expression, row)
    except (JMESPathError, TypeError) as error:
        raise UserError(f"`{expression}` is no column, and fails as JMESPath ({first_line(error)}).") from None


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def number(value: Any, name: str) -> float:
    """A decimal comma is taken as one, unless it might part thousands."""
    text = normalize("NFKC", str(value)).strip().replace("\N{MINUS SIGN}", "-")
    if grouped := re.fullmatch(r"[-+]?\d{1,3}([ ,.'])\d{3}(?:\1\d{3})*((?!\1)[.,]\d+)?", text):
        text = text.replace(grouped[1], "") if grouped[2] or grouped[1] in " '" else text
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise UserError(f"`{name}` is {text}, where the comma may mark decimals or thousands. Use a point, or nothing.")
    try:
        result = float(value) if isinstance(value, bool) else float(text.replace(",", "."))
    except ValueError:
        result = math.nan
    if not math.isfinite(result):
        raise UserError(f"`{name}` should be a number, not {value!r:.60}.")
    return result


def thumb(value: Any) -> float | None:
    """1 for a good answer, 0 for a bad one, and None if the value says neither."""
    return LABELS.get(normal(str(value)[:40]))
