"""Column names and cell values as people write them: spellings, numbers and labels."""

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

#: The columns of TRL's dataset formats.
OWN = frozenset(
    {"prompt", "completion", "completions", "chosen", "rejected", "label", "scores", "messages", "text"}
    | {"tools", "chat_template_kwargs", "margin", "constraints", "suffix"}
)
#: The names of a column that holds a prompt, a completion, a label or votes, each with the preferred name first.
PROMPTS = ("prompt", "instruction", "question", "query", "input", "text")
ANSWERS = ("completion", "response", "answer", "output", "reply", "result", "summary")
THUMBS = ("label", "thumbs", "thumb", "feedback", "kto_tag", "rating", "vote")
VOTES = ("winner", "votes", "vote", "choice", "preference", "preferred", "better", "verdict", "label")
#: What tells several columns with one stem apart, as in `response_a` and `annotator2`.
SUFFIX = r"(?:_?(\d+|[a-d])|_([e-z]|left|right|tie))"
_OTHERS = ("conversations", "message_id", "parent_id", "role", "score", "rank", "ranks", "model", "annotator")
#: The column names by which a table's header is recognised. Each may have a `SUFFIX`.
KNOWN_STEMS = (*OWN, *PROMPTS, *ANSWERS, *THUMBS, *VOTES, *_OTHERS)
_KNOWN = re.compile(f"(?:{'|'.join(KNOWN_STEMS)}){SUFFIX}?")
#: A text of this many characters is not a known column name.
MAX_KNOWN_NAME = 40
#: A number in groups of three digits. The groups are the separator, and the decimals behind another mark.
_GROUPED_NUMBER = re.compile(r"[-+]?\d{1,3}([ ,.'])\d{3}(?:\1\d{3})*((?!\1)[.,]\d+)?")
_COMMA_OR_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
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
LABELS = {
    **{pair.partition("/")[0]: 1.0 for pair in _LABEL_PAIRS},
    **{pair.partition("/")[2]: 0.0 for pair in _LABEL_PAIRS},
}
#: Skin tones, and the mark that asks for an emoji's coloured form.
_EMOJI_MODIFIERS = re.compile("[\U0001f3fb-\U0001f3ff\ufe0f]")


class FormattedNumber(str):
    """A workbook's number under a format. As text it is what the cell shows, and as a score it is the exact number."""

    number: float

    @classmethod
    def of(cls, number: float, shown: str) -> "FormattedNumber":
        """The `number` of a cell that shows the text `shown`."""
        text = cls(shown)
        text.number = number
        return text


@lru_cache(maxsize=4096)
def normal(name: str) -> str:
    """A name's normal spelling, in lower case and with underscores: `Response A ` is `response_a`."""
    return re.sub(r"(?<=\w)[\s-]+", "_", name.strip().lower())


def is_known(name: str) -> bool:
    """Whether a dataset format has a column of this name, in any spelling."""
    return len(name) < MAX_KNOWN_NAME and bool(_KNOWN.fullmatch(normal(name)))


def first_of(row: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of `names` that is a column of the row."""
    return next((name for name in names if name in row), None)


@lru_cache(maxsize=256)
def numbered(names: tuple[str, ...], stems: tuple[str, ...]) -> dict[str, str]:
    """The columns of the first stem that has several, by their suffix: `{"a": "response_a", "b": "response_b"}`.

    They are in the order of their suffixes, with 10 after 9.
    """
    for stem in stems:
        columns = {}
        for name in names:
            if match := re.fullmatch(stem + SUFFIX, name):
                columns[match[1] or match[2]] = name
        if len(columns) > 1:
            suffixes = sorted(columns, key=lambda suffix: suffix.zfill(9))
            return {suffix: columns[suffix] for suffix in suffixes}
    return {}


def column(row: Row, name: str) -> str | None:
    """The row's spelling of a column name, or None if it has no such column."""
    if name in row:
        return name
    return next((spelling for spelling in row if normal(spelling) == normal(name)), None)


def pick(row: Row, expression: str) -> Any:
    """The value of the column that `expression` names, or else of that JMESPath expression over the row."""
    name = column(row, expression)
    if name is not None:
        return row[name]
    if re.fullmatch(r"[\w ]+", expression):
        raise UserError(f"the column `{expression}` is missing. {suggest(expression, row)}")
    try:
        return jmespath.search(expression, row)
    except (JMESPathError, TypeError) as error:
        raise UserError(f"`{expression}` is no column, and fails as JMESPath ({first_line(error)}).") from None


def is_blank(value: Any) -> bool:
    """Whether a value is None, NaN, or text of white space alone."""
    if isinstance(value, str):
        return not value.strip()
    return bool(value is None or value != value)


def is_percentage(value: Any) -> bool:
    """Whether a number is written with a percent sign, or a workbook shows it with one."""
    return isinstance(value, str) and "%" in normalize("NFKC", value)


def number(value: Any, name: str) -> float:
    """The value of the column `name` as a number. `90%` is 0.9, and a comma marks decimals unless that is in doubt."""
    if isinstance(value, FormattedNumber):
        return float(value.number)
    if isinstance(value, bool):
        return float(value)
    text = normalize("NFKC", str(value)).strip().replace("\N{MINUS SIGN}", "-")
    has_percent_sign = text.endswith("%")
    text = _without_thousands_separators(text.removesuffix("%").rstrip())
    if _COMMA_OR_THOUSANDS.fullmatch(text):
        raise UserError(f"`{name}` is {text}, where the comma may mark decimals or thousands. Use a point, or nothing.")
    try:
        result = float(text.replace(",", "."))
    except ValueError:
        result = math.nan
    if not math.isfinite(result):
        raise UserError(f"`{name}` should be a number, not {value!r:.60}.")
    return result / 100 if has_percent_sign else result


def _without_thousands_separators(text: str) -> str:
    """Remove separators that cannot be a decimal mark, as in `1 000` and `1.000,5`."""
    grouped = _GROUPED_NUMBER.fullmatch(text)
    if grouped is None:
        return text
    separator, decimals = grouped.groups()
    if decimals or separator in " '":
        return text.replace(separator, "")
    return text


def read_label(value: Any) -> float | None:
    """Read a label: 1 for a good completion, 0 for a bad one, and None if the value says neither."""
    if isinstance(value, FormattedNumber):
        value = value.number
    word = _EMOJI_MODIFIERS.sub("", normalize("NFKC", str(value)[:40]))
    return LABELS.get(normal(word))
