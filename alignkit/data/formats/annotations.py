"""Rows of votes between two answers, and the exports of annotation tools."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.formats.columns import ANSWERS, VOTES, Row, first_of, is_blank, normal, number, numbered, thumb
from alignkit.data.formats.converters import prompt_in, scored
from alignkit.data.reading.cells import structured

#: The first answer's result under each key of a source's `vote_values`.
RESULTS = {"first": 1.0, "second": 0.0, "tie": 0.5}
WORDS = {
    **dict.fromkeys(["a", "left", "first"], 1.0),
    **dict.fromkeys(["b", "right", "second"], 0.0),
    **dict.fromkeys(["tie", "draw", "equal", "same", "both", "neither", "none", "both_good", "both_bad"], 0.5),
    "tie_(bothbad)": 0.5,
}
FILLER = re.compile(rf"^(?:{'|'.join(ANSWERS)}|model|option)_?(?=.)|_(?:is_)?(?:better|wins)$|\.0$")
#: Questions that ask what is better, and answers that mean nothing without such a question.
VERDICT = re.compile("|".join([*VOTES, "rank", "best", "thumb", r"(?<![a-z])(?<!not_)(good|helpful|correct)"]))
BARE = re.compile(r"[\d.]+|yes|no|true|false", re.IGNORECASE)

#: A source's `vote_values`.
Meanings = Mapping[Any, Sequence[str]]


class Annotations(list[float]):
    """Each annotator's result for the first answer: 1, 0, or 0.5 for a tie."""

    #: The models that wrote the two answers, if the row says.
    models: tuple[str, str] | None = None
    #: The votes that were bare numbers, and were read by the answers' column names.
    numbers: frozenset[str] = frozenset()


def majority(votes: Sequence[float]) -> float:
    """The commonest result, or a tie if there is no single one."""
    top = Counter(votes).most_common(2)
    return top[0][0] if top and (len(top) == 1 or top[0][1] > top[1][1]) else 0.5


def has_votes(row: Row) -> bool:
    names = tuple(row)
    has_pair = len(numbered(names, ANSWERS)) == 2 or ("completions" in row and "scores" not in row) or named_models(row)
    return bool(has_pair and (_vote_columns(names) or "winner_model_a" in row))


def votes(row: Row, meanings: Meanings) -> Row:
    if "winner_model_a" in row:
        flags = {"winner_model_a": "a", "winner_model_b": "b", "winner_tie": "tie"}
        return _voted(row, [word for name, word in flags.items() if thumb(row.get(name))], {})
    cells = [(name, row[name]) for name in _vote_columns(tuple(row))]
    lists = (structured(row, name, list) if str(cell).startswith("[") else [cell] for name, cell in cells)
    return _voted(row, [vote for listed in lists for vote in listed], meanings)


def label_studio(row: Row, meanings: Meanings) -> Row:
    """A task of the full JSON export."""
    verdicts = defaultdict[str, list[Any]](list)
    for annotation in structured(row, "annotations", list):
        for result in () if annotation.get("was_cancelled") else annotation.get("result", ()):
            value = result.get("value", {})
            buckets, ticked = list(filter(None, value.get("ranker", {}).values())), value.get("choices", [])
            if len(buckets) > 1:
                raise UserError("has a Ranker with several buckets, whose order is unknown. Map `columns`.")
            found = [value.get("selected"), value.get("rating"), *(["both"] if len(ticked) > 1 else ticked), *buckets]
            verdicts[result.get("from_name", "")] += [verdict for verdict in found if verdict is not None]
    fields = {normal(name): value for name, value in structured(row, "data", dict).items()}
    for items in [value for value in fields.values() if isinstance(value, list)]:  # a Ranker's List
        listed = {item["id"]: item["body"] for item in items if isinstance(item, dict) and {"id", "body"} <= set(item)}
        fields |= {f"completion_{i}": body for i, body in enumerate(listed.values(), start=1)}
        places = {key: f"completion_{i}" for i, key in enumerate(listed, start=1)}
        for given in verdicts.values():
            given[:] = [[places.get(key, key) for key in v] if isinstance(v, list) else v for v in given]
    return _judged(fields | row, verdicts, meanings)


def is_argilla(row: Row) -> bool:
    return {"fields", "responses"} <= set(row) or any(name.endswith(".responses") for name in row)


def argilla(row: Row, meanings: Meanings) -> Row:
    """A record of version 2, nested or flat, or of a version 1 feedback data set."""
    found: list[tuple[str, Any, Any]] = []
    responses = structured(row, "responses", dict if str(row.get("responses")).startswith("{") else list)
    if isinstance(responses, dict):
        found += [(q, r.get("value"), r.get("status")) for q, given in responses.items() for r in given]
    elif "fields" in row:
        found += [(q, v.get("value"), r.get("status")) for r in responses for q, v in r["values"].items()]
    for name in (name for name in row if name.endswith(".responses")):
        values, states = structured(row, name, list), structured(row, f"{name}.status", list)
        found += [(name.removesuffix(".responses"), v, states[i] if states else None) for i, v in enumerate(values)]
    verdicts = defaultdict(list)
    for question, value, status in found:
        if status in (None, "submitted") and value is not None:
            verdicts[question].append(value)
    return _judged({normal(name): v for name, v in structured(row, "fields", dict).items()} | row, verdicts, meanings)


def _judged(fields: Row, verdicts: Mapping[str, list[Any]], meanings: Meanings) -> Row:
    """Of the questions that annotators answered, exactly one must say which answer is better."""
    fields = {name: value for name, value in fields.items() if name != "responses"}
    verdicts = {normal(question): given for question, given in verdicts.items() if given}
    if rated := numbered(tuple(verdicts), ("rating", "score", "stars")):  # each answer has its own
        means = {f"score_{side}": fmean(number(v, name) for v in verdicts[name]) for side, name in rated.items()}
        return scored(fields | means)
    readings, faults = dict[str, Row](), []
    for question, given in verdicts.items():
        try:
            if not (meanings or VERDICT.search(question)) and any(map(BARE.fullmatch, map(str, given))):
                raise UserError(f"has {given[0]!r} for `{question}`, which may not say what is better. Map `columns`.")
            readings |= {question: _reading(fields, given, meanings)}
        except UserError as error:
            faults.append(error)
    named = [question for question in readings if VERDICT.search(question)]
    if len(candidates := named or list(readings)) > 1:
        raise UserError(f"has several questions that could be the verdict: {', '.join(candidates)}. Map `columns`.")
    if not candidates and faults:
        raise faults[0]
    return readings[candidates[0]] if candidates else _voted(fields, [], meanings)


def _reading(fields: Row, given: list[Any], meanings: Meanings) -> Row:
    columns = list(numbered(tuple(fields), ANSWERS).values())
    if columns and all(isinstance(verdict, list) for verdict in given):
        ranks = [_ranks(verdict, columns) for verdict in given]
        scores = [-fmean(column) for column in zip(*ranks, strict=True)]
        return {"prompt": prompt_in(fields), "completions": [fields[name] for name in columns], "scores": scores}
    if columns or "completions" in fields or (answer := first_of(fields, ANSWERS)) is None:
        return _voted(fields, given, meanings)
    labels = [label for verdict in given if not str(verdict).isdigit() and (label := thumb(verdict)) is not None]
    if len(labels) < len(given):
        raise UserError(f"has one answer, so its verdicts should be up or down, not {given!r:.60}.")
    if majority(labels) == 0.5:
        return {"prompt": prompt_in(fields), "completions": [fields[answer]], "scores": [0.5]}
    return {"prompt": prompt_in(fields), "completion": fields[answer], "label": bool(majority(labels))}


def _ranks(verdict: list[Any], columns: list[str]) -> list[float]:
    """From names in their order, or from items with a `value` and a `rank`."""
    items = [(v.get("value"), v.get("rank")) if isinstance(v, dict) else (v, i) for i, v in enumerate(verdict)]
    ranks = {_word(name): number(rank, "rank") for name, rank in items}
    if set(ranks) != set(map(_word, columns)):
        raise UserError(f"a ranking should name each of {', '.join(columns)}, but is {verdict!r:.80}.")
    return [ranks[_word(name)] for name in columns]


def _voted(row: Row, given: Sequence[Any], meanings: Meanings) -> Row:
    columns, models = numbered(tuple(row), ANSWERS), named_models(row)
    answers = structured(row, "completions", list) or [row[name] for name in columns.values()]
    if len(answers) != 2 and (answers or not models):
        raise UserError(
            f"has {len(answers)} answers, and a vote needs two. Name them: columns: {{completions: [a, b]}}."
        )
    known = {_word(word): RESULTS[side] for side, words in meanings.items() for word in words}
    if not known:
        named = dict(zip(map(_word, models), (1.0, 0.0), strict=True)) if models and len(set(models)) == 2 else {}
        named = {name: result for name, result in named.items() if not name.isdigit()}
        known = named | WORDS | dict(zip(columns, (1.0, 0.0), strict=False))
        known |= {"0": 0.5} if list(columns) == ["1", "2"] else {}
    words = [_word(vote) for vote in given if not is_blank(vote)]
    if unknown := [word for word in words if word not in known]:
        raise UserError(
            f"has the vote {unknown[0]!r:.40}, which names no side. Say what the values mean in the source, as in "
            "vote_values: {first: 0, second: 1, tie: 2}."
        )
    annotations = Annotations(known[word] for word in words)
    annotations.models, annotations.numbers = models, frozenset(filter(str.isdigit, [] if meanings else words))
    result = majority(annotations)
    prompt = prompt_in(row) if answers else ""
    return {"prompt": prompt, "completions": answers or ["", ""], "scores": [result, 1 - result], "votes": annotations}


def _word(vote: Any) -> str:
    return FILLER.sub("", normal(str(vote)[:200]))


def _vote_columns(names: tuple[str, ...]) -> list[str]:
    several = numbered(names, ("vote", "label", "annotator", "rater", "judge", "worker"))
    return ["votes"] if "votes" in names else list(several.values()) or [name for name in VOTES if name in names][:1]


def named_models(row: Row) -> tuple[str, str] | None:
    if "models" in row:
        names = structured(row, "models", list)
    elif "left" in row and "right" in row:
        names = [row["left"], row["right"]]
    else:
        names = [row[name] for name in numbered(tuple(row), ("model",)).values()]
    return (str(names[0]), str(names[1])) if len(names) == 2 and not any(map(is_blank, names)) else None
