"""Shapes in which several source rows make one: OpenAssistant's trees, and answers that are scored one a row."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.formats.columns import ANSWERS, Row, first_of, is_blank, number, thumb
from alignkit.data.formats.converters import prompt_in

ROLES = {"prompter": "user", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True)
class Converted:
    """A row in one of TRL's shapes, or the reason why some source rows give none."""

    origin: str
    #: The source rows that it rests on, by their number from 0.
    numbers: list[int]
    row: Row = field(default_factory=dict)
    reason: str | None = None
    detail: str = ""
    #: For each answer, the source rows that only it rests on, if answers have rows of their own.
    answer_numbers: list[list[int]] = field(default_factory=list)


def is_tree(row: Row) -> bool:
    nested = isinstance(row.get("prompt"), dict) and "replies" in row["prompt"]
    return nested or {"message_id", "role"} <= set(row)  # a root may lack `parent_id`


def trees(rows: Iterable[Converted]) -> Iterator[Converted]:
    """A ranking for each prompter's message that has replies. The rows may come in any order."""
    replies: dict[str | None, list[Converted]] = defaultdict(list)
    for item in rows:
        for message in _messages(item.row["prompt"], None) if isinstance(item.row.get("prompt"), dict) else [item.row]:
            parent = None if is_blank(message.get("parent_id")) else str(message["parent_id"])
            replies[parent].append(Converted(item.origin, item.numbers, message))
    pending: list[list[Converted]] = [[root] for root in reversed(replies.pop(None, []))]
    while pending:
        *_, last = path = pending.pop()
        if fault := _fault(last):
            yield fault
            continue
        below = replies.pop(str(last.row.get("message_id")), [])
        pending += ([*path, reply] for reply in reversed(below))
        answers = [reply for reply in below if not _fault(reply) and reply.row["role"] == "assistant"]
        if answers and last.row["role"] != "assistant":
            yield _ranking(path, answers)
    for orphan in (item for items in replies.values() for item in items):
        yield Converted(orphan.origin, orphan.numbers, reason="orphan")


def _messages(message: Any, parent: Any) -> Iterator[Row]:
    yield {key: value for key, value in message.items() if key != "replies"} | {"parent_id": parent}
    for reply in message.get("replies") or ():
        yield from _messages(reply, message.get("message_id")) if isinstance(reply, dict) else ()


def _fault(item: Converted) -> Converted | None:
    if thumb(item.row.get("deleted")) or thumb(item.row.get("review_result")) == 0:
        return Converted(item.origin, item.numbers, reason="deleted")
    try:
        if str(item.row.get("role")) not in ROLES:
            raise UserError(f"has the unknown role {item.row.get('role')!r:.40}. Use one of {', '.join(ROLES)}.")
        if not is_blank(item.row.get("rank")):
            number(item.row["rank"], "rank")
    except UserError as error:
        return Converted(item.origin, item.numbers, reason="malformed", detail=str(error))
    return None


def _ranking(path: list[Converted], answers: list[Converted]) -> Converted:
    answers = [answer for answer in answers if not is_blank(answer.row.get("rank"))] or answers
    row = {
        "prompt": [{"role": ROLES[item.row["role"]], "content": item.row.get("text")} for item in path],
        "completions": [answer.row.get("text") for answer in answers],
        "scores": [0 if is_blank(rank := answer.row.get("rank")) else -number(rank, "rank") for answer in answers],
    }
    numbers = [item.numbers[0] for item in path]
    return Converted(path[-1].origin, numbers, row, answer_numbers=[answer.numbers for answer in answers])


def is_rated(row: Row) -> bool:
    return bool(first_of(row, ANSWERS) and (name := first_of(row, ("score", "rank", "rating")))) and (
        name != "rating" or thumb(row[name]) is None or str(row[name])[0].isdigit()
    )


def rated(rows: Iterable[Converted]) -> Iterator[Converted]:
    """A ranking for each prompt, of its rows' answers. An answer in several rows has their mean."""
    prompts: dict[str, dict[str, list[Converted]]] = defaultdict(lambda: defaultdict(list))
    for item in rows:
        try:
            prompt, name = prompt_in(item.row), first_of(item.row, ("score", "rank", "rating")) or "score"
            score = number(item.row.get(name), name) * (-1 if name == "rank" else 1)
        except UserError as error:
            yield Converted(item.origin, item.numbers, reason="malformed", detail=str(error))
            continue
        answer = item.row.get(first_of(item.row, ANSWERS) or "")
        kept = Converted(item.origin, item.numbers, {"prompt": prompt, "answer": answer, "score": score})
        prompts[json.dumps(prompt, default=str)][repr(answer)].append(kept)
    for answers in (list(by_answer.values()) for by_answer in prompts.values()):
        row = {
            "prompt": answers[0][0].row["prompt"],
            "completions": [items[0].row["answer"] for items in answers],
            "scores": [fmean(item.row["score"] for item in items) for items in answers],
        }
        yield Converted(answers[0][0].origin, [], row, answer_numbers=[[i.numbers[0] for i in a] for a in answers])
