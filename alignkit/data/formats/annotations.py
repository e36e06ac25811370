"""Rows of votes between two completions, and the exports of the annotation tools Label Studio and Argilla."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.formats.columns import ANSWERS, VOTES, Row, first_of, is_blank, normal, number, numbered, read_label
from alignkit.data.formats.converters import prompt_in, scored
from alignkit.data.formats.system_prompts import SYSTEM_COLUMNS
from alignkit.data.reading.cells import structured

#: The first completion's result under each key of a source's `vote_values`.
RESULTS = {"first": 1.0, "second": 0.0, "tie": 0.5}
#: The first completion's result for each usual spelling of a vote.
VOTE_WORDS = {
    **dict.fromkeys(["a", "left", "first"], 1.0),
    **dict.fromkeys(["b", "right", "second"], 0.0),
    **dict.fromkeys(["tie", "draw", "equal", "same", "both", "neither", "none", "both_good", "both_bad"], 0.5),
    "tie_(bothbad)": 0.5,
}
#: The parts of a vote that say nothing, so that `response_a_is_better` is `a`.
_FILLER = re.compile(rf"^(?:{'|'.join(ANSWERS)}|model|option)_?(?=.)|_(?:is_)?(?:better|wins)$|\.0$")
#: Found in the name of a question that asks what is better.
_ASKS_WHAT_IS_BETTER = re.compile(
    "|".join([*VOTES, "rank", "best", "thumb", r"(?<![a-z])(?<!not_)(good|helpful|correct)"])
)
#: Responses that mean nothing without such a question.
_BARE_RESPONSE = re.compile(r"[\d.]+|yes|no|true|false", re.IGNORECASE)
#: Chatbot Arena has a column of 0 or 1 for each outcome.
_ARENA_COLUMNS = {"winner_model_a": "a", "winner_model_b": "b", "winner_tie": "tie"}

#: A source's `vote_values`.
VoteValues = Mapping[Any, Sequence[str]]
#: For each question of an annotation tool, the annotators' responses.
Responses = Mapping[str, list[Any]]


class Annotations(list[float]):
    """Each annotator's result for the first of two completions: 1 for a win, 0 for a loss, or 0.5 for a tie."""

    #: The models that generated the two completions, if the row says.
    models: tuple[str, str] | None = None
    #: The votes that were bare numbers, and were read by the names of the completions' columns.
    numbers: frozenset[str] = frozenset()


def majority(votes: Sequence[float]) -> float:
    """The commonest result, or a tie if there is no single one."""
    commonest = Counter(votes).most_common(2)
    if not commonest:
        return RESULTS["tie"]
    result, count = commonest[0]
    if len(commonest) == 2 and commonest[1][1] == count:
        return RESULTS["tie"]
    return result


def named_models(row: Row) -> tuple[str, str] | None:
    """The names of the two models that the row compares, if it gives both."""
    if "models" in row:
        names = structured(row, "models", list)
    elif "left" in row and "right" in row:
        names = [row["left"], row["right"]]
    else:
        names = [row[column] for column in numbered(tuple(row), ("model",)).values()]
    if len(names) != 2 or any(map(is_blank, names)):
        return None
    return str(names[0]), str(names[1])


# Rows of votes


def has_votes(row: Row) -> bool:
    """Whether the row has two completions, or two models, and votes on them."""
    has_two_columns = len(numbered(tuple(row), ANSWERS)) == 2
    has_unscored_list = "completions" in row and "scores" not in row
    if not (has_two_columns or has_unscored_list or named_models(row)):
        return False
    return bool(_vote_columns(row)) or "winner_model_a" in row


def votes(row: Row, meanings: VoteValues) -> Row:
    """Convert a row of votes into a ranking of its two completions, with its `Annotations` under `votes`."""
    if "winner_model_a" in row:
        outcomes = [word for column, word in _ARENA_COLUMNS.items() if read_label(row.get(column))]
        return _from_votes(row, outcomes, {})
    given = []
    for column in _vote_columns(row):
        if str(row[column]).startswith("["):
            given += structured(row, column, list)
        else:
            given.append(row[column])
    return _from_votes(row, given, meanings)


def _vote_columns(row: Row) -> list[str]:
    if "votes" in row:
        return ["votes"]
    one_for_each_annotator = numbered(tuple(row), ("vote", "label", "annotator", "rater", "judge", "worker"))
    if one_for_each_annotator:
        return list(one_for_each_annotator.values())
    column = first_of(row, VOTES)
    return [column] if column else []


def _from_votes(row: Row, given: Sequence[Any], meanings: VoteValues) -> Row:
    """The ranking that the majority of the `given` votes makes. A row that names only models has blank texts."""
    columns = numbered(tuple(row), ANSWERS)
    models = named_models(row)
    completions = structured(row, "completions", list) or [row[column] for column in columns.values()]
    names_only_models = models is not None and not completions
    if len(completions) != 2 and not names_only_models:
        raise UserError(
            f"has {len(completions)} completions, and a vote needs two. Name them: columns: {{completions: [a, b]}}."
        )

    results = _stated_results(meanings) or _usual_results(list(columns), models)
    words = [_vote_word(vote) for vote in given if not is_blank(vote)]
    for word in words:
        if word not in results:
            raise UserError(
                f"has the vote {word!r:.40}, which names no side. Say what the values mean in the source, as in "
                "vote_values: {first: 0, second: 1, tie: 2}."
            )
    annotations = Annotations(results[word] for word in words)
    annotations.models = models
    if not meanings:
        annotations.numbers = frozenset(word for word in words if word.isdigit())

    result = majority(annotations)
    return {
        "prompt": "" if names_only_models else prompt_in(row),
        "completions": ["", ""] if names_only_models else completions,
        "scores": [result, 1 - result],
        "votes": annotations,
    }


def _stated_results(meanings: VoteValues) -> dict[str, float]:
    """The first completion's result for each vote that `vote_values` lists."""
    results = {}
    for side, values in meanings.items():
        for value in values:
            results[_vote_word(value)] = RESULTS[side]
    return results


def _usual_results(suffixes: list[str], models: tuple[str, str] | None) -> dict[str, float]:
    """The first completion's result for a model's name, a usual word, or the suffix of a completion's column."""
    results = {}
    sides = (RESULTS["first"], RESULTS["second"])
    if models and models[0] != models[1]:
        for name, result in zip(map(_vote_word, models), sides, strict=True):
            if not name.isdigit():
                results[name] = result
    results.update(VOTE_WORDS)
    results.update(zip(suffixes, sides, strict=False))
    if suffixes == ["1", "2"]:
        results["0"] = RESULTS["tie"]
    return results


def _vote_word(vote: Any) -> str:
    return _FILLER.sub("", normal(str(vote)[:200]))


# Label Studio


def label_studio(row: Row, meanings: VoteValues) -> Row:
    """Convert a task of Label Studio's full JSON export. Cancelled annotations do not count."""
    responses: dict[str, list[Any]] = defaultdict(list)
    for annotation in structured(row, "annotations", list):
        if annotation.get("was_cancelled"):
            continue
        for result in annotation.get("result", ()):
            responses[result.get("from_name", "")] += _label_studio_responses(result.get("value", {}))

    fields = _normalised(structured(row, "data", dict))
    for value in list(fields.values()):
        if isinstance(value, list):
            _unpack_ranker_list(value, fields, responses)
    return _from_responses(fields | row, responses, meanings)


def _label_studio_responses(value: Row) -> list[Any]:
    """What an annotator gave in a Pairwise, Rating, Choices or Ranker control."""
    buckets = [bucket for bucket in value.get("ranker", {}).values() if bucket]
    if len(buckets) > 1:
        raise UserError("has a Ranker with several buckets, whose order is unknown. Map `columns`.")
    choices = value.get("choices", [])
    if len(choices) > 1:
        choices = ["both"]
    responses = [value.get("selected"), value.get("rating"), *choices, *buckets]
    return [response for response in responses if response is not None]


def _unpack_ranker_list(items: list[Any], fields: Row, responses: Responses) -> None:
    """Add each item of a Ranker's List to `fields` as a column, and put those columns' names into the rankings."""
    bodies = {}
    for item in items:
        if isinstance(item, dict) and "id" in item and "body" in item:
            bodies[item["id"]] = item["body"]
    columns = {}
    for position, (item_id, body) in enumerate(bodies.items(), start=1):
        columns[item_id] = f"completion_{position}"
        fields[columns[item_id]] = body
    for given in responses.values():
        for index, response in enumerate(given):
            if isinstance(response, list):
                given[index] = [columns.get(item_id, item_id) for item_id in response]


# Argilla


def is_argilla(row: Row) -> bool:
    """Whether the row is an Argilla record, nested or flat."""
    is_nested = "fields" in row and "responses" in row
    return is_nested or any(column.endswith(".responses") for column in row)


def argilla(row: Row, meanings: VoteValues) -> Row:
    """Convert a record of Argilla 2, nested or flat, or of an Argilla 1 feedback dataset."""
    responses = defaultdict(list)
    for question, value, status in _argilla_responses(row):
        if status in (None, "submitted") and value is not None:
            responses[question].append(value)
    fields = _normalised(structured(row, "fields", dict))
    return _from_responses(fields | row, responses, meanings)


def _argilla_responses(row: Row) -> Iterator[tuple[str, Any, Any]]:
    """The question, the value and the status of each response."""
    if str(row.get("responses")).startswith("{"):  # version 2, nested: a list for each question
        for question, given in structured(row, "responses", dict).items():
            for response in given:
                yield question, response.get("value"), response.get("status")
    else:  # version 1: an entry for each annotator
        entries = structured(row, "responses", list)
        if "fields" in row:
            for entry in entries:
                for question, response in entry["values"].items():
                    yield question, response.get("value"), entry.get("status")

    flat_columns = [column for column in row if column.endswith(".responses")]
    for column in flat_columns:
        values = structured(row, column, list)
        statuses = structured(row, f"{column}.status", list)
        for index, value in enumerate(values):
            status = statuses[index] if statuses else None
            yield column.removesuffix(".responses"), value, status


# What the two tools share


def _normalised(fields: Row) -> Row:
    return {normal(name): value for name, value in fields.items()}


def _from_responses(fields: Row, responses: Responses, meanings: VoteValues) -> Row:
    """Convert the texts that annotators saw, and their responses, into a row of TRL's."""
    fields = {name: value for name, value in fields.items() if name != "responses"}
    responses = {normal(question): given for question, given in responses.items() if given}
    system_prompts = {name: fields[name] for name in SYSTEM_COLUMNS if name in fields}

    rating_questions = numbered(tuple(responses), ("rating", "score", "stars"))  # one for each completion
    if not rating_questions:
        return system_prompts | _from_deciding_question(fields, responses, meanings)
    mean_ratings = {}
    for suffix, question in rating_questions.items():
        mean_ratings[f"score_{suffix}"] = fmean(number(rating, question) for rating in responses[question])
    return system_prompts | scored(fields | mean_ratings)


def _from_deciding_question(fields: Row, responses: Responses, meanings: VoteValues) -> Row:
    """Of the questions that have responses, exactly one must say which completion is better."""
    rows: dict[str, Row] = {}
    errors = []
    for question, given in responses.items():
        try:
            if not meanings:
                _require_clear_meaning(question, given)
            rows[question] = _from_question(fields, given, meanings)
        except UserError as error:
            errors.append(error)

    asking_what_is_better = [question for question in rows if _ASKS_WHAT_IS_BETTER.search(question)]
    candidates = asking_what_is_better or list(rows)
    if len(candidates) > 1:
        raise UserError(f"has several questions that could be the verdict: {', '.join(candidates)}. Map `columns`.")
    if candidates:
        return rows[candidates[0]]
    if errors:
        raise errors[0]
    return _from_votes(fields, [], meanings)


def _require_clear_meaning(question: str, given: list[Any]) -> None:
    is_bare = any(_BARE_RESPONSE.fullmatch(str(response)) for response in given)
    if is_bare and not _ASKS_WHAT_IS_BETTER.search(question):
        raise UserError(f"has {given[0]!r} for `{question}`, which may not say what is better. Map `columns`.")


def _from_question(fields: Row, given: list[Any], meanings: VoteValues) -> Row:
    """Read the responses to one question as rankings, as votes, or as labels of a single completion."""
    columns = list(numbered(tuple(fields), ANSWERS).values())
    if columns and all(isinstance(response, list) for response in given):
        return _from_rankings(fields, given, columns)
    single_column = first_of(fields, ANSWERS)
    if columns or "completions" in fields or single_column is None:
        return _from_votes(fields, given, meanings)
    return _from_labels(fields, given, single_column)


def _from_rankings(fields: Row, rankings: list[list[Any]], columns: list[str]) -> Row:
    """A completion's score is its mean rank, negated, since the lowest rank is the best."""
    ranks_by_annotator = [_ranks(ranking, columns) for ranking in rankings]
    scores = [-fmean(ranks) for ranks in zip(*ranks_by_annotator, strict=True)]
    return {"prompt": prompt_in(fields), "completions": [fields[column] for column in columns], "scores": scores}


def _ranks(ranking: list[Any], columns: list[str]) -> list[float]:
    """The rank of each column. A ranking lists names in their order, or items with a `value` and a `rank`."""
    ranks = {}
    for position, item in enumerate(ranking):
        if isinstance(item, dict):
            ranks[_vote_word(item.get("value"))] = number(item.get("rank"), "rank")
        else:
            ranks[_vote_word(item)] = float(position)
    if set(ranks) != set(map(_vote_word, columns)):
        raise UserError(f"a ranking should name each of {', '.join(columns)}, but is {ranking!r:.80}.")
    return [ranks[_vote_word(column)] for column in columns]


def _from_labels(fields: Row, given: list[Any], column: str) -> Row:
    """An unpaired row with the majority's label. A tie gives a ranking of one completion, which compares nothing."""
    labels = []
    for response in given:
        label = read_label(response)
        if label is None or str(response).isdigit():  # a number may be a count of stars
            raise UserError(f"has one completion, so its verdicts should be up or down, not {given!r:.60}.")
        labels.append(label)
    result = majority(labels)
    if result == RESULTS["tie"]:
        return {"prompt": prompt_in(fields), "completions": [fields[column]], "scores": [result]}
    return {"prompt": prompt_in(fields), "completion": fields[column], "label": bool(result)}
