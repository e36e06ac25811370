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
#: The ways to write a label, as pairs of good and bad, in the spelling that `normal` gives.
_LABEL_PAIRS = (
    *("true/false", "t/f", "yes/no", "y/n", "1/0", "1.0/0.0", "1,0/0,0", "+1/-1", "1.00/0.00", "+1.0/-1.0"),
    *("up/down", "thumbs_up/thumbs_down", "thumb_up/thumb_down", "thumbsup/thumbsdown", "upvote/downvote"),
    *("good/bad", "like/dislike", "liked/disliked", "positive/negative", "pos/neg", "ok/not_ok"),
    *("helpful/unhelpful", "helpful/not_helpful", "correct/incorrect", "correct/wrong", "desirable/undesirable"),
    *("accepted/rejected", "accept/reject", "approved/rejected", "approve/reject", "chosen/rejected"),
    *("acceptable/unacceptable", "pass/fail", "passed/failed"),
    *("👍/👎", "✅/❌", "✓/✗", "✔/✘"),
    # TRUE and FALSE, as spreadsheets in other languages save them.
    *("wahr/falsch", "vrai/faux", "verdadero/falso", "verdadeiro/falso", "vero/falso", "waar/onwaar"),
    *("sant/falskt", "sand/falsk", "sann/usann", "tosi/epätosi", "prawda/fałsz", "pravda/nepravda", "igaz/hamis"),
    *("истина/ложь", "doğru/yanliş", "doğru/yanlış"),  # noqa: RUF001 (Turkish has a dotless i)
    # Yes and no.
    *("ja/nein", "ja/nee", "ja/nej", "oui/non", "sí/no", "sì/no", "si/no", "sim/não", "да/нет", "是/否"),
)
LABELS = {word: label for pair in _LABEL_PAIRS for word, label in zip(pair.split("/"), (1.0, 0.0), strict=True)}
#: Skin tones, and the mark that asks for an emoji's coloured form.
_EMOJI_MODIFIERS = re.compile("[\U0001f3fb-\U0001f3ff\ufe0f]")


class FormattedNumber(str):
    """A workbook's number under a format. As text it is what the cell shows, and as a score it is the exact number."""

    number: float

    @classmethod
    def of(cls, number: float, shown: str) -> "FormattedNumber":
        text = cls(shown)
        text.number = number
        return text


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
    """The value of the column `name` as a number. `90%` is 0.9, and a comma marks decimals unless that is in doubt."""
    if isinstance(value, FormattedNumber):
        return float(value.number)
    text = normalize("NFKC", str(value)).strip().replace("\N{MINUS SIGN}", "-")
    is_percentage = text.endswith("%")
    text = text.removesuffix("%").rstrip()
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
    return result / 100 if is_percentage else result


def thumb(value: Any) -> float | None:
    """1 for a good answer, 0 for a bad one, and None if the value says neither."""
    if isinstance(value, FormattedNumber):
        value = value.number
    word = _EMOJI_MODIFIERS.sub("", normalize("NFKC", str(value)[:40]))
    return LABELS.get(normal(word))
