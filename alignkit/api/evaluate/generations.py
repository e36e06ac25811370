"""Answers on disk: those that an evaluation keeps, and ready ones that a user brings."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from unicodedata import normalize

from alignkit.core.errors import UserError
from alignkit.core.files import json_line, read_lines, write_text
from alignkit.core.hashing import fingerprint
from alignkit.data.conversation import Content, Message, text_of
from alignkit.data.formats.columns import normal, thumb
from alignkit.data.formats.completion_columns import as_columns, from_columns
from alignkit.data.formats.messages import read_text_or_turns
from alignkit.data.formats.parsing import PROMPT_FORMATS, parse_row, prompt_of
from alignkit.data.formats.values import as_text
from alignkit.data.reading.files import Row, read_file
from alignkit.decoding.decoder import Completion, Decoder, Request
from alignkit.evaluation.examples import EvalExample

logger = logging.getLogger(__name__)


@dataclass
class GenerationCache:
    """One file for each model, decoder and set of prompts, named by their fingerprint."""

    folder: Path
    name: str
    #: All else that decides the answers.
    settings: Callable[[], object]

    def path(self, decoder: Decoder, requests: Sequence[Request]) -> Path:
        asked = [(request.prompt, request.seed, decoder.token_limit(request)) for request in requests]
        columns = [{key: r.row[key] for key in decoder.reads if key in r.row} for r in requests]
        options = type(decoder).__name__, decoder.model_dump(exclude_defaults=True), *filter(None, [decoder.code])
        key = fingerprint(self.settings(), *options, asked, *[columns] * any(columns))[:12]
        label = re.sub(r"[^\w-]+", "_", self.name)[-60:]
        return next(self.folder.glob(f"*-{key}.jsonl"), self.folder / f"{label}-{key}.jsonl")

    def __call__(
        self, decoder: Decoder, requests: Sequence[Request], decode: Callable[[], list[Completion]]
    ) -> list[Completion]:
        path = self.path(decoder, requests)
        if len(rows := read_lines(path)) != len(requests):
            logger.info("%s: generating %d answers.", self.name, len(requests))
            rows = [
                {"prompt": r.row["prompt"], **as_columns(c.message), "finished": c.finished, "completion_ids": c.tokens}
                | {"seconds": c.seconds, **c.columns}
                for r, c in zip(requests, decode(), strict=True)
            ]
            write_text(path, "".join(map(json_line, rows)))
        return [_stored_completion(row) for row in rows]


def _stored_completion(row: Row) -> Completion:
    turn = from_columns(row["completion"], row)
    return Completion(
        tuple(row["completion_ids"]),
        turn.content,
        row["finished"],
        seconds=row.get("seconds"),
        reasoning=turn.reasoning,
        tool_calls=turn.tool_calls,
        raw_text=turn.raw_text,
    )


def read_ready(path: Path, cases: Sequence[EvalExample]) -> list[tuple[Message, float | None]]:
    """A `completion` for each case, in order, and whether it `finished`, if the file says."""
    rows = [(origin, {normal(name): value for name, value in row.items()}) for origin, row in read_file(path)]
    if len(rows) != len(cases):
        raise UserError(
            f"{path} has {len(rows)} rows, and the data {len(cases)}. It needs one answer a row, in order. A table's "
            "blank rows are skipped, so a blank answer needs its prompt beside it."
        )
    answers = []
    for (origin, row), case in zip(rows, cases, strict=True):
        try:
            answers.append((_answer(row, case), thumb(row.get("finished"))))
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
    return answers


def _answer(row: Row, case: EvalExample) -> Message:
    if "completion" not in row:
        raise UserError(f"has the columns {', '.join(row)}, but needs `completion`, as `alignkit generate` writes it.")
    if {"prompt", "messages", "text", "chosen"} & set(row):
        theirs, ours = _words(prompt_of(parse_row(row, PROMPT_FORMATS)).prompt), _words(case.asked.prompt)
        if theirs != ours and case.gold and case.gold.format == "text":
            raise UserError(
                f"continues other text than the first prefix_tokens of {case.origin}. To compare files of "
                "generations, cut the data's `text` into the columns `prompt` and `completion`, and generate anew."
            )
        if theirs != ours:
            start = max(len(commonprefix([theirs, ours])) - 30, 0)
            raise UserError(
                f"answers another prompt than {case.origin}: {theirs[start : start + 70]!r}, where the data has "
                f"{ours[start : start + 70]!r}."
            )
    if isinstance(row["completion"], str):  # it stays text, even if it looks like a conversation
        return from_columns(as_text(row["completion"], "completion"), row)
    answer = read_text_or_turns(row["completion"], "completion")
    if isinstance(answer, list) and len(answer) == 1 and answer[0].role == "assistant":
        return answer[0]
    return Message("assistant", text_of(answer))


def _words(prompt: Content) -> str:
    """Other tools write a chat prompt as a string, and spreadsheets change spaces and accents."""
    text = prompt if isinstance(prompt, str) else " ".join(turn.content for turn in prompt)
    return " ".join(normalize("NFKC", text).split())
