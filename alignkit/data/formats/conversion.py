"""Recognise a source's rows, and turn them into TRL's. Training and `data prepare` both read through here."""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from alignkit.config.source import Source
from alignkit.core import user_code
from alignkit.core.errors import UserError, suggest
from alignkit.data.formats import annotations, threads
from alignkit.data.formats import converters as dialects
from alignkit.data.formats.column_use import ColumnUse, TrackedRow
from alignkit.data.formats.columns import ANSWERS, OWN, PROMPTS, Row, column, first_of, normal, numbered, pick, thumb
from alignkit.data.formats.filters import sieve
from alignkit.data.formats.parsing import COLUMNS
from alignkit.data.formats.threads import Converted
from alignkit.data.formats.values import as_text

#: How much a shape says. Of those that fit a row, the one that says most wins.
PROMPT, ANSWERED, LABELLED, COMPARED = range(1, 5)
#: The columns that decide a TRL row's shape. A converted row keeps all others.
SHAPING = {"scores", *chain.from_iterable(COLUMNS.values())}
#: With this many votes of 0 and 1 and none of 2, the numbers probably do not name the columns 1 and 2.
SUSPICIOUS_VOTES = 10


@dataclass(frozen=True)
class Dialect:
    #: How much the row says if it is of this dialect, and else 0.
    fit: Callable[[Row], int]
    convert: Callable[[Row, annotations.Meanings], Row]


def _has(row: Row, *names: str) -> bool:
    return all(row.get(name) is not None for name in names)


def _level(row: Row, has_answer: object) -> int:
    if "chosen" in row and "rejected" in row:
        return COMPARED
    return PROMPT if not has_answer else LABELLED if dialects.label_column(row) else ANSWERED


def _is_scored(row: Row) -> bool:
    listed = first_of(row, ("completions", "responses", "answers", "outputs"))
    if listed and first_of(row, ("scores", "ratings", "ranks")):
        return True
    return bool(numbered(tuple(row), ANSWERS) and numbered(tuple(row), ("score", "rating", "rank")))


def _is_thumbs(row: Row) -> bool:
    answered = "messages" in row or (first_of(row, PROMPTS) and first_of(row, ANSWERS) and "instruction" not in row)
    return bool(answered and dialects.label_column(row))


def _alpaca_fit(row: Row) -> int:
    return _level(row, first_of(row, ANSWERS)) if _has(row, "instruction") else 0


def _question_fit(row: Row) -> int:
    if dialects.has_answer_to_messages(row):
        return COMPARED if dialects.compared_columns(row) else ANSWERED
    asked = row.get(first_of(row, PROMPTS) or "")
    if not isinstance(asked, str) or "instruction" in row or "conversations" in row:
        return 0
    if names := dialects.compared_columns(row):
        return 0 if asked and str(row[names[0]]).startswith(asked) else COMPARED  # the answers may hold their prompt
    answer = row.get(first_of(row, ANSWERS) or "")
    return ANSWERED if isinstance(answer, str | int | float) and first_of(row, PROMPTS) != "text" else 0


DIALECTS = {
    "transcript": Dialect(
        lambda row: dialects.is_transcript(row) * (COMPARED + 1), lambda r, _: dialects.transcript(r)
    ),
    "sharegpt": Dialect(
        lambda row: _has(row, "conversations") and _level(row, True), lambda r, _: dialects.sharegpt(r)
    ),
    "alpaca": Dialect(_alpaca_fit, lambda r, _: dialects.alpaca(r)),
    "openai": Dialect(
        lambda row: ({"input", "preferred_output", "non_preferred_output"} <= set(row)) * COMPARED,
        lambda r, _: dialects.openai(r),
    ),
    "question": Dialect(_question_fit, lambda r, _: dialects.question(r)),
    "scored": Dialect(lambda row: _is_scored(row) * COMPARED, lambda r, _: dialects.scored(r)),
    "votes": Dialect(lambda row: annotations.has_votes(row) * COMPARED, annotations.votes),
    "thumbs": Dialect(lambda row: _is_thumbs(row) * LABELLED, lambda r, _: dialects.thumbs(r)),
    "label_studio": Dialect(
        lambda row: ({"data", "annotations"} <= set(row)) * (COMPARED + 1), annotations.label_studio
    ),
    "argilla": Dialect(lambda row: annotations.is_argilla(row) * (COMPARED + 1), annotations.argilla),
}
#: TRL's shapes, each of which wins over a dialect that says no more.
OWN_LEVELS = {
    ("prompt", "chosen", "rejected"): COMPARED,
    ("prompt", "completions", "scores"): COMPARED,
    ("prompt", "completion", "label"): LABELLED,
    ("prompt", "completion"): ANSWERED,
    ("messages",): ANSWERED,
    ("prompt",): PROMPT,
}


def convert(
    rows: Iterable[tuple[str, Row]], source: Source, group_answers: bool, use: ColumnUse
) -> Iterator[Converted]:
    """With `group_answers`, rows of one scored answer each become a ranking for each prompt.

    `use` is told of the columns that are seen and read.
    """
    items = _wanted(rows, source.where)
    if source.format and user_code.is_named(source.format):
        function, source = user_code.load(source.format, "format"), source.model_copy(update={"format": None})
        items = (item if item.reason else _through(function, item) for item in items)
    mapped = _seen_by(use, (_mapped(item, source) for item in items))
    for item in mapped:
        if item.reason is None:
            break
        yield item
    else:
        return
    first, shape, skipped = _normalised(item.row), source.format, list[Converted]()
    if shape is None and threads.is_tree(first):
        shape = "oasst"
    elif shape is None and group_answers and threads.is_rated(first) and max(_fits(first).values()) < COMPARED:
        shape = "rated"
    if shape not in ("oasst", "rated"):
        yield from _one_by_one(chain([item], mapped), source, use)
        return

    def usable() -> Iterator[Converted]:
        for one in chain([item], mapped):
            if one.reason:
                skipped.append(one)
            else:
                yield replace(one, row=TrackedRow(_normalised(one.row), use.converted))

    yield from (threads.trees if shape == "oasst" else threads.rated)(usable())
    yield from skipped


def _wanted(rows: Iterable[tuple[str, Row]], where: str | None) -> Iterator[Converted]:
    """Number the stored rows, and mark those that repeat the header or fail `where`."""
    for number, (origin, row, is_kept) in enumerate(sieve(rows, where)):
        if _repeats_header(row):
            yield Converted(origin, [number], row, "repeated_header")
        else:
            yield Converted(origin, [number], row, None if is_kept else "filtered")


def _repeats_header(row: Row) -> bool:
    """Files that were joined keep their headers, and each later one its byte-order mark too."""
    for name, value in row.items():
        if not isinstance(value, str) or normal(value[:200].strip('\ufeff"')) != normal(str(name)):
            return False
    return bool(row)


def _seen_by(use: ColumnUse, items: Iterable[Converted]) -> Iterator[Converted]:
    for item in items:
        if item.reason is None:
            use.add_stored(item.origin, item.row)
        yield item


def _through(function: Callable[[Row], Any], item: Converted) -> Converted:
    """A user's function returns the row in a known shape, or None to leave it out."""
    try:
        row = function(deepcopy(item.row))
    except (Exception, SystemExit) as error:
        return replace(item, reason="malformed", detail=f"the function of `format` raised {error!r}.")
    if row is not None and not isinstance(row, dict):
        return replace(item, reason="malformed", detail=f"the function of `format` returned {row!r:.60}, not a row.")
    return replace(item, reason="filtered") if row is None else replace(item, row=row)


def _one_by_one(items: Iterable[Converted], source: Source, use: ColumnUse) -> Iterator[Converted]:
    numbers, count = set[str](), 0
    for item in items:
        row = _normalised(item.row)
        name = None if item.reason else source.format or _recognise(row, item.origin)
        if not item.reason and use.unclear_label is None and _has_unclear_label(row):
            use.unclear_label = item.origin, f"{row['label']!r:.40}"
        if name not in DIALECTS:
            yield item
            continue
        try:
            converted = DIALECTS[name].convert(TrackedRow(row, use.converted), source.vote_values)
        except UserError as error:
            yield replace(item, reason="malformed", detail=str(error))
        except (LookupError, TypeError, AttributeError) as error:  # exports nest too deeply to check each level
            yield replace(item, reason="malformed", detail=f"is not laid out as `{name}` rows are ({error!r}).")
        else:
            votes = converted.get("votes", annotations.Annotations())
            numbers, count = numbers | votes.numbers, count + len(votes)
            others = {key: value for key, value in item.row.items() if key not in SHAPING}
            yield replace(item, row=others | converted)
    if numbers == {"0", "1"} and count >= SUSPICIOUS_VOTES and "0" not in numbered(tuple(row), ANSWERS):
        raise UserError(
            f"{item.origin}: up to here all votes are 0 or 1, so 0 may be a tie or an answer. Say which in the "
            "source, as in vote_values: {first: 0, second: 1}."
        )


def _has_unclear_label(row: Row) -> bool:
    """Whether the row has one answer, with a `label` that is neither good nor bad."""
    return "label" in row and thumb(row["label"]) is None and max(_fits(row).values()) == ANSWERED


def _fits(row: Row) -> dict[str, int]:
    own = max((level for names, level in OWN_LEVELS.items() if _has(row, *names)), default=0)
    if isinstance(row.get("chosen"), list) and "conversations" not in row:  # whole conversations need no prompt
        own = COMPARED
    if own == ANSWERED and dialects.has_answer_to_messages(row):
        own = PROMPT
    if _has(row, "messages") and "conversations" not in row and (_has(row, "chosen") or _has(row, "rejected")):
        own = COMPARED  # `messages` is the prompt
    return {"": own} | {name: dialect.fit(row) for name, dialect in DIALECTS.items()}


def _recognise(row: Row, origin: str) -> str:
    """The dialect's name, or none for TRL's shapes."""
    fits = _fits(row)
    best = [name for name, level in fits.items() if level == max(fits.values())]
    if best[0] and len(best := [name for name in best if name != "question"] or best) > 1:
        raise UserError(f"{origin}: its columns fit the shapes {' and '.join(best)}. Name one, as in format={best[0]}.")
    return best[0]


def _normalised(row: Row) -> Row:
    return {normal(str(name)): value for name, value in row.items()}


def _mapped(item: Converted, source: Source) -> Converted:
    """Apply `rename` and `columns`, and give TRL's columns their spelling."""
    row = item.row
    if item.reason:
        return item
    try:
        for theirs in source.rename:
            if column(row, theirs) is None:
                raise UserError(f"`rename` names the column `{theirs}`, which is missing. {suggest(theirs, row)}")
        renamed = {column(row, theirs): ours for theirs, ours in source.rename.items()}
        spelt = {name: own for name in row if (own := normal(str(name))) in OWN and own not in row}
        kept = {spelt.get(name, name): value for name, value in row.items() if name not in renamed}
        new = {ours: row[str(theirs)] for theirs, ours in renamed.items()}
        return replace(item, row=kept | new | {ours: _picked(row, ours, x) for ours, x in source.columns.items()})
    except UserError as error:
        raise UserError(f"{item.origin}: {error}") from None


def _picked(row: Row, name: str, expression: str | list[str]) -> Any:
    if isinstance(expression, str):
        return pick(row, expression)
    values = [pick(row, part) for part in expression]
    return "\n\n".join(filter(str.strip, (as_text(v, name) for v in values))) if name in ("prompt", "text") else values


def header_names(source: Source) -> set[str]:
    """The user's own column names, by which a table's header is found."""
    mapped = (x for value in source.columns.values() for x in ([value] if isinstance(value, str) else value))
    return {normal(name) for name in (*source.rename, *mapped, *([source.join.key] if source.join else []))}
