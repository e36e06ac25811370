"""Turn a record into the rows of an output: pairs, rankings, unpaired labels, SFT rows or prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations
from statistics import fmean

from alignkit.config.preparation import Output, Prepare
from alignkit.config.source import DatasetFormat
from alignkit.curation.ledger import Ledger
from alignkit.curation.records import Record, whole_text
from alignkit.data.conversation import Content, as_json, as_turns, text_of
from alignkit.data.formats.parsing import prompt_of
from alignkit.data.reading.files import Row

#: What each dataset format gives, unless another output is asked for.
DEFAULT_OUTPUTS: dict[DatasetFormat, Output] = {
    "preference": "pairs",
    "ranking": "pairs",
    "unpaired": "unpaired",
    "prompt_completion": "sft",
    "messages": "sft",
    "text": "sft",
    "prompt": "prompts",
}


class _Unusable(Exception):
    """The record gives no row. The message is a key of `REASONS`."""


def output_records(record: Record, output: Output, options: Prepare, ledger: Ledger) -> list[Record]:
    """One record for each row that `record` gives. What gives no row is rejected in the ledger."""
    try:
        if output == "prompts":
            return [_prompt_only(record)]
        if _ends_with_blank_user_turn(record):
            raise _Unusable("empty_prompt")
        if record.example.format in ("preference", "ranking"):
            return _from_comparison(record, output, options, ledger)
        return [_from_single_completion(record, output)]
    except _Unusable as reason:
        record.reject(ledger, str(reason))
        return []


def as_row(record: Record, chat: bool) -> Row:
    """The record in TRL's columns. With `chat`, a plain prompt and its completions become conversations."""
    example = record.example
    prompt = as_json(as_turns(example.prompt, "user") if chat else example.prompt)
    completions = [as_json(as_turns(content, "assistant") if chat else content) for content in example.answers]
    scores = list(example.scores or ())

    row: Row
    if example.format in ("messages", "text"):
        row = {example.format: as_json(example.answers[0])}
    elif example.format == "ranking":
        row = {"prompt": prompt, "completions": completions, "scores": scores}
    elif example.format == "preference":
        row = {"prompt": prompt, "chosen": completions[0], "rejected": completions[1]}
    elif example.format == "unpaired":
        row = {"prompt": prompt, "completion": completions[0], "label": bool(scores[0])}
    elif example.format == "prompt_completion":
        row = {"prompt": prompt, "completion": completions[0]}
    else:
        row = {"prompt": prompt}

    template_arguments = dict(example.template_arguments)
    if "tools" in template_arguments:
        row["tools"] = template_arguments.pop("tools")
    if template_arguments:
        row["chat_template_kwargs"] = template_arguments
    return row | record.columns


def _prompt_only(record: Record) -> Record:
    example = prompt_of(record.example)
    if not whole_text(example.prompt).strip():
        raise _Unusable("empty_prompt")
    return replace(record, example=example, shared_rows=record.source_rows, completion_rows=[])


def _ends_with_blank_user_turn(record: Record) -> bool:
    if not isinstance(record.example.prompt, list):
        return False
    turns = record.user_turns
    return bool(turns) and not turns[-1].strip()


def _from_single_completion(record: Record, output: Output) -> Record:
    """The row of a record that compares nothing. For SFT, a labelled completion must be a good one."""
    example = record.example
    if example.format == "prompt" or output not in ("sft", DEFAULT_OUTPUTS[example.format]):
        raise _Unusable("wrong_shape")
    if _is_blank(example.answers[0]):
        raise _Unusable("empty_answer")
    if example.format != "unpaired" or output == "unpaired":
        return record
    is_desirable = example.scores and example.scores[0]
    if not is_desirable:
        raise _Unusable("undesirable")
    return _select(record, "prompt_completion", [0], [1.0])


def _from_comparison(record: Record, output: Output, options: Prepare, ledger: Ledger) -> list[Record]:
    """The rows of a preference pair or a ranking."""
    order = _best_first(record, ledger)
    scores = list(record.example.scores or ())
    best = order[0]
    worst = order[-1]
    is_tie = scores[best] == scores[worst]

    if output == "sft" and not is_tie:
        return [_select(record, "prompt_completion", [best], [1.0])]
    if output == "sft" and record.votes is None:  # equal scores may be good ones, but tied votes say nothing
        target = _select(record, "prompt_completion", [best], [1.0])
        return [replace(target, unopposed_score=scores[best])]

    if len(order) < 2:
        raise _Unusable("single_answer")
    if len({record.completion_keys[index] for index in order}) < 2:
        raise _Unusable("identical_answers")
    if is_tie:
        raise _Unusable("tie")
    if output == "rankings":
        return [_select(record, "ranking", order, [scores[index] for index in order])]

    if output == "pairs" and options.pairs == "all":
        candidates = [(winner, loser) for winner, loser in permutations(order, 2) if scores[winner] > scores[loser]]
    else:
        candidates = [(best, worst)]
    pairs = list(_pairs(record, candidates, options.min_margin, ledger))
    if output == "pairs":
        return pairs
    labelled = []
    for pair in pairs:
        labelled.append(_select(pair, "unpaired", [0], [1.0]))
        labelled.append(_select(pair, "unpaired", [1], [0.0]))
    return labelled


def _best_first(record: Record, ledger: Ledger) -> list[int]:
    """The indices of the completions that are not blank, by falling score. Raises if they cannot be compared."""
    completions = record.example.answers
    filled = [index for index, completion in enumerate(completions) if not _is_blank(completion)]
    needed = 2 if len(completions) > 1 else 1
    if len(filled) < needed:
        raise _Unusable("empty_answer")
    if record.completion_rows:
        for index in sorted(set(range(len(completions))) - set(filled)):
            ledger.reject(record.completion_rows[index], record.origin, "empty_answer")
    for completion in completions:
        if isinstance(completion, list) and completion and completion[0].role != "assistant":
            raise _Unusable("different_prompts")
    if record.votes is not None and not record.votes:
        raise _Unusable("no_votes")
    scores = record.example.scores or ()
    return sorted(filled, key=lambda index: -scores[index])


def _pairs(record: Record, candidates: list[tuple[int, int]], min_margin: float, ledger: Ledger) -> Iterator[Record]:
    """A preference pair for each winner and loser whose texts differ, and whose margin is large enough."""
    for winner, loser in candidates:
        pair = _select(record, "preference", [winner, loser], [1.0, 0.0])
        if record.completion_keys[winner] == record.completion_keys[loser]:
            pair.reject(ledger, "identical_answers")
        elif round(_margin(record, winner, loser), 9) < min_margin:  # rounded, so that 0.3 - 0.2 reaches 0.1
            pair.reject(ledger, "small_margin")
        else:
            yield pair


def _margin(record: Record, winner: int, loser: int) -> float:
    if record.margin is not None:
        return record.margin
    if record.votes:
        # |share of the first - share of the second|, with a tie as half a vote for each
        return abs(2 * fmean(record.votes) - 1)
    scores = record.example.scores or ()
    return scores[winner] - scores[loser]


def _select(record: Record, dataset_format: DatasetFormat, indices: Sequence[int], scores: list[float]) -> Record:
    """The record in another format, with only the completions at `indices` and their source rows."""
    completions = [record.example.answers[index] for index in indices]
    example = replace(record.example, format=dataset_format, answers=completions, scores=scores)
    completion_rows = [record.completion_rows[index] for index in indices] if record.completion_rows else []
    return replace(record, example=example, completion_rows=completion_rows)


def _is_blank(completion: Content) -> bool:
    return not text_of(completion).strip()
