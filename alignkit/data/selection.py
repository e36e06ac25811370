"""Decide what a method trains on from each row: the whole of it, a cut of it, or nothing, with the reason."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Literal

from alignkit.config.source import DatasetFormat
from alignkit.core.errors import UserError
from alignkit.core.groups import Group
from alignkit.data.conversation import Message, as_json, text_of, user_turns
from alignkit.data.formats.columns import is_blank, number
from alignkit.data.formats.parsing import Example, last_turn_of, parse_row, prompt_of
from alignkit.data.reading.files import Row
from alignkit.data.rendering.renderer import Renderer

#: The shapes in which a prompt has an answer.
ANSWERED: tuple[DatasetFormat, ...] = ("unpaired", "prompt_completion", "messages", "preference", "ranking")


@dataclass(frozen=True)
class RowNeeds:
    """What a method asks of its rows."""

    #: The shapes that it takes, the preferred one first.
    shapes: tuple[DatasetFormat, ...]
    #: `best`: a row's best answer. `compared`: answers that make pairs. `all`: every answer. `none`: the prompt alone.
    answers: Literal["best", "compared", "all", "none"]
    #: Shapes whose every token is trained.
    scored_whole: tuple[DatasetFormat, ...] = ()
    #: Whether groups carry their row's columns.
    keep_row: bool = False
    #: Whether the policy will answer the prompt itself, beside the row's own answer.
    prompted: bool = False
    #: With `best`: whether an answer labelled false is kept too, with a score of 0.
    undesirable: bool = False


class Dropped(Exception):
    """Carries a key of `DROP_REASONS`."""


@dataclass(frozen=True)
class Selector:
    """Turns a row into the group of tokens that a method trains on, within `max_length`."""

    renderer: Renderer
    needs: RowNeeds
    max_length: int
    cut_prompts: bool = False
    #: Columns that the run reads apart from its tokens, such as a reward function's. They are not reported as unused.
    read_elsewhere: frozenset[str] = frozenset()

    def __call__(self, origin: str, row: Row, shape: DatasetFormat | None = None) -> tuple[Group, list[str]]:
        """The row's group and its `NOTES`. Raises `Dropped` for a row that is of no use."""
        try:
            example, group, notes = self._fit_prompt(self.example(row, shape))
            kept = self._columns(row, example) if self.needs.keep_row else {}
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
        if self.needs.answers == "compared" and len({answer.score for answer in group.answers}) < 2:
            raise Dropped("tied_scores")

        limit = self.max_length - len(group.prompt)
        answers = [cut for answer in group.answers if (cut := answer.cut(limit))]
        needed = min(len(group.answers), 1) if self.needs.answers == "best" else len(group.answers)
        if len(answers) < needed:
            raise Dropped("prompt_too_long")
        is_truncated = tuple(answers) != group.answers
        fitted = Group(group.prompt, tuple(answers), origin, kept)
        if len({answer.score for answer in answers}) > 1 and not fitted.pairs:
            texts_differ = any(answer != example.answers[0] for answer in example.answers)
            raise Dropped("identical_after_truncation" if is_truncated and texts_differ else "identical_answers")

        if is_truncated:
            notes.append("truncated")
        if not example.prompt and example.format not in ("text", "messages"):
            notes.append("no_prompt")
        return fitted, notes

    def example(self, row: Row, shape: DatasetFormat | None = None) -> Example:
        """The row with the completions that the method takes. Raises `Dropped` if it has none."""
        example = self._choose_answers(parse_row(row, [shape] if shape else self.needs.shapes))
        asked = user_turns(example.prompt)
        if isinstance(example.prompt, list) and asked and not asked[-1].strip():
            raise Dropped("empty_prompt")
        return example

    def _choose_answers(self, example: Example) -> Example:
        unanswered = example.format == "messages" and "prompt" in self.needs.shapes and _ends_unanswered(example)
        if self.needs.answers == "none" or example.format == "prompt" or unanswered:
            return prompt_of(example)
        if example.scores is None:
            raise UserError("has `completions` but no `scores`. Add one number for each completion.")
        if self.needs.answers == "best" and example.answers:
            good = example.format != "unpaired" or example.scores[0]
            if not (good or self.needs.undesirable):
                raise Dropped("undesirable")
            if example.format in ("unpaired", "preference", "ranking"):
                best = example.answers[example.scores.index(max(example.scores))]
                example = replace(example, format="prompt_completion", answers=[best], scores=[float(good)])
            elif self.needs.prompted:
                example = last_turn_of(example)
        said = [a[1:] if example.format == "messages" else a for a in example.answers]  # nothing prompts a first turn
        if not said or not all(text_of(answer).strip() for answer in said):
            raise Dropped("empty_answer")
        if len(said) > 1 and any(isinstance(answer, list) and answer[0].role != "assistant" for answer in said):
            raise Dropped("different_prompts")
        return example

    def _fit_prompt(self, example: Example) -> tuple[Example, Group, list[str]]:
        group, notes = self._encode(example)
        if self.cut_prompts and len(group.prompt) >= self.max_length:
            # Cut until the completions fit too, or only the last exchange is left.
            shorter = _ShorterPrompts(example)
            cuts = range(shorter.most_cuts)
            example = shorter[bisect_left(cuts, True, key=lambda count: self._fits_whole(shorter[count]))]
            group, notes = self._encode(example)
            notes.append("prompt_cut")
        if len(group.prompt) >= self.max_length:
            raise Dropped("prompt_too_long")
        return example, group, notes

    def _fits_whole(self, example: Example) -> bool:
        """A completion that is yet to be generated gets half of `max_length`."""
        group, _ = self._encode(example)
        return max(map(len, group.sequences), default=2 * len(group.prompt)) <= self.max_length

    def _encode(self, example: Example) -> tuple[Group, list[str]]:
        if example.answers:
            return self.renderer.group(example, self.max_length)
        return self.renderer.prompt_group(example, self.max_length)

    def _columns(self, row: Row, example: Example) -> Row:
        if self.needs.answers != "compared":
            return row | {"prompt": as_json(example.prompt)}
        return row | {"margin": None if is_blank(row.get("margin")) else number(row["margin"], "margin")}


def _ends_unanswered(example: Example) -> bool:
    (whole,) = example.answers
    return isinstance(whole, list) and bool(whole) and whole[-1].role != "assistant"


class _ShorterPrompts:
    """An example without its oldest exchanges, indexed by how many are cut. An opening system turn stays."""

    def __init__(self, example: Example) -> None:
        self._example = example
        turns = example.answers[0] if example.format == "messages" else example.prompt
        self._turns: list[Message] = [] if isinstance(turns, str) else turns
        self._starts = [index for index, message in enumerate(self._turns) if message.role == "user"]
        if example.format == "messages":  # a trained turn must be left
            last_trained = max(index for index, message in enumerate(self._turns) if text_of([message]).strip())
            self._starts = [index for index in self._starts if index < last_trained]
        self.most_cuts = max(len(self._starts) - 1, 0)

    def __getitem__(self, cuts: int) -> Example:
        if cuts == 0:
            return self._example
        first, kept = self._starts[0], self._starts[cuts]
        rest = self._turns[:first] + self._turns[kept:]
        if self._example.format == "messages":
            return replace(self._example, answers=[rest])
        return replace(self._example, prompt=rest)
