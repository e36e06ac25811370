"""From a record to the rows that are written, one record for each."""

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

#: What each shape gives, unless another output is asked for.
NATURAL: dict[DatasetFormat, Output] = {
    "preference": "pairs",
    "ranking": "pairs",
    "unpaired": "unpaired",
    "prompt_completion": "sft",
    "messages": "sft",
    "text": "sft",
    "prompt": "prompts",
}


class Unusable(Exception):
    """Carries a key of `REASONS`."""


def outputs(record: Record, output: Output, options: Prepare, ledger: Ledger) -> list[Record]:
    try:
        return list(_outputs(record, output, options, ledger))
    except Unusable as reason:
        record.reject(ledger, str(reason))
        return []


def as_row(record: Record, chat: bool) -> Row:
    """In TRL's columns."""
    example, arguments = record.example, dict(record.example.template_arguments)
    prompt = as_json(as_turns(example.prompt, "user") if chat else example.prompt)
    answers = [as_json(as_turns(answer, "assistant") if chat else answer) for answer in example.answers]
    if example.format in ("messages", "text"):
        row: Row = {example.format: as_json(example.answers[0])}
    elif example.format == "ranking":
        row = {"prompt": prompt, "completions": answers, "scores": list(example.scores or ())}
    else:
        names = ("chosen", "rejected") if example.format == "preference" else ("completion",)
        row = {"prompt": prompt, **dict(zip(names, answers, strict=False))}
        row |= {"label": bool(example.scores and example.scores[0])} if example.format == "unpaired" else {}
    row |= {"tools": arguments.pop("tools")} if "tools" in arguments else {}
    return row | ({"chat_template_kwargs": arguments} if arguments else {}) | record.columns


def _outputs(record: Record, output: Output, options: Prepare, ledger: Ledger) -> Iterator[Record]:
    example = record.example
    if output == "prompts":
        asked = prompt_of(example)
        if not whole_text(asked.prompt).strip():
            raise Unusable("empty_prompt")
        yield replace(record, example=asked, numbers=record.all_numbers, answer_numbers=[])
    elif isinstance(example.prompt, list) and record.user_turns and not record.user_turns[-1].strip():
        raise Unusable("empty_prompt")
    elif example.format in ("preference", "ranking"):
        yield from _from_comparison(record, output, options, ledger)
    elif example.format == "prompt" or output not in ("sft", NATURAL[example.format]):
        raise Unusable("wrong_shape")
    elif _is_blank(example.answers[0]):
        raise Unusable("empty_answer")
    elif output == "unpaired" or example.format != "unpaired":
        yield record
    elif example.scores and example.scores[0]:
        yield _with(record, "prompt_completion", [0], [1.0])
    else:
        raise Unusable("undesirable")


def _from_comparison(record: Record, output: Output, options: Prepare, ledger: Ledger) -> Iterator[Record]:
    answers, scores = record.example.answers, list(record.example.scores or ())
    present = [i for i, answer in enumerate(answers) if not _is_blank(answer)]
    if len(present) < min(len(answers), 2) or not present:
        raise Unusable("empty_answer")
    if record.answer_numbers:
        for i in set(range(len(answers))) - set(present):
            ledger.reject(record.answer_numbers[i], record.origin, "empty_answer")
    if any(isinstance(answer, list) and answer and answer[0].role != "assistant" for answer in answers):
        raise Unusable("different_prompts")
    if record.votes == []:
        raise Unusable("no_votes")
    order = sorted(present, key=lambda i: -scores[i])
    best, worst = order[0], order[-1]
    if output == "sft" and (scores[best] > scores[worst] or record.votes is None):
        yield _with(record, "prompt_completion", [best], [1.0])
        return
    if len(order) < 2:
        raise Unusable("single_answer")
    if len({record.answer_keys[i] for i in order}) < 2:
        raise Unusable("identical_answers")
    if scores[best] == scores[worst]:
        raise Unusable("tie")
    if output == "rankings":
        yield _with(record, "ranking", order, [scores[i] for i in order])
        return
    every = output == "pairs" and options.pairs == "all"
    pairs = [(i, j) for i, j in permutations(order, 2) if scores[i] > scores[j]] if every else [(best, worst)]
    for winner, loser in pairs:
        pair = _with(record, "preference", [winner, loser], [1.0, 0.0])
        margin = abs(2 * fmean(record.votes) - 1) if record.votes else scores[winner] - scores[loser]
        if record.answer_keys[winner] == record.answer_keys[loser]:
            pair.reject(ledger, "identical_answers")
        elif round(margin if record.margin is None else record.margin, 9) < options.min_margin:
            pair.reject(ledger, "small_margin")
        elif output == "pairs":
            yield pair
        else:
            yield from (_with(record, "unpaired", [winner], [1.0]), _with(record, "unpaired", [loser], [0.0]))


def _with(record: Record, shape: DatasetFormat, places: Sequence[int], scores: list[float]) -> Record:
    example = replace(record.example, format=shape, answers=[record.example.answers[i] for i in places], scores=scores)
    own = [record.answer_numbers[i] for i in places] if record.answer_numbers else []
    return replace(record, example=example, answer_numbers=own)


def _is_blank(answer: Content) -> bool:
    return not text_of(answer).strip()
