"""Decide what a method trains on from each row: the whole of it, a cut of it, or nothing, with the reason."""

from dataclasses import dataclass, replace
from typing import Literal

from alignkit.config.source import Shape
from alignkit.core.errors import UserError
from alignkit.core.groups import Group
from alignkit.data.columns import is_blank, number
from alignkit.data.encoder import Encoder
from alignkit.data.readers import Row
from alignkit.data.shapes import Example, last_turn_of, parse_row, prompt_of, text_of

#: The shapes in which a prompt has an answer.
ANSWERED: tuple[Shape, ...] = ("unpaired", "prompt_completion", "messages", "preference", "ranking")


@dataclass(frozen=True)
class RowNeeds:
    """What a method asks of its rows."""

    #: The shapes that it takes, the preferred one first.
    shapes: tuple[Shape, ...]
    #: `best`: a row's best answer. `compared`: answers that make pairs. `all`: every answer. `none`: the prompt alone.
    answers: Literal["best", "compared", "all", "none"]
    #: Shapes whose every token is trained.
    scored_whole: tuple[Shape, ...] = ()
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
    encoder: Encoder
    needs: RowNeeds
    max_length: int
    cut_prompts: bool = False

    def __call__(self, origin: str, row: Row, shape: Shape | None = None) -> tuple[Group, list[str]]:
        """The row's group and its `NOTES`. Raises `Dropped` for a row that is of no use."""
        try:
            example = self._choose_answers(parse_row(row, [shape] if shape else self.needs.shapes))
            example, group, notes = self._fit_prompt(example)
            kept = self._columns(row, example) if self.needs.keep_row else {}
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
        if self.needs.answers == "compared" and not group.pairs:
            raise Dropped("tied_scores" if len({a.score for a in group.answers}) < 2 else "identical_answers")
        room = self.max_length - len(group.prompt)
        answers = [cut for answer in group.answers if (cut := answer.cut(room))]
        if len(answers) < len(group.answers[:1] if self.needs.answers == "best" else group.answers):
            raise Dropped("prompt_too_long")
        notes += ["truncated"] * (tuple(answers) != group.answers)
        notes += ["no_prompt"] * (not example.prompt and example.shape not in ("text", "messages"))
        fitted = Group(group.prompt, tuple(answers), origin, kept)
        if len({a.score for a in answers}) > 1 and not fitted.pairs:
            raise Dropped("identical_after_truncation" if group.pairs else "identical_answers")
        return fitted, notes

    def _choose_answers(self, example: Example) -> Example:
        unanswered = example.shape == "messages" and "prompt" in self.needs.shapes and _ends_unanswered(example)
        if self.needs.answers == "none" or example.shape == "prompt" or unanswered:
            return replace(prompt_of(example), shape="prompt", answers=[], scores=[])
        if example.scores is None:
            raise UserError("has `completions` but no `scores`. Add one number for each completion.")
        if self.needs.answers == "best" and example.answers:
            good = example.shape != "unpaired" or example.scores[0]
            if not (good or self.needs.undesirable):
                raise Dropped("undesirable")
            if example.shape in ("unpaired", "preference", "ranking"):
                best = example.answers[example.scores.index(max(example.scores))]
                example = replace(example, shape="prompt_completion", answers=[best], scores=[float(good)])
            elif self.needs.prompted:
                example = last_turn_of(example)
        said = [a[1:] if example.shape == "messages" else a for a in example.answers]  # nothing prompts a first turn
        if not said or not all(text_of(answer).strip() for answer in said):
            raise Dropped("empty_answer")
        if len(said) > 1 and any(isinstance(answer, list) and answer[0]["role"] != "assistant" for answer in said):
            raise Dropped("different_prompts")
        return example

    def _fit_prompt(self, example: Example) -> tuple[Example, Group, list[str]]:
        group, has_control_token = self._encode(example)
        notes = ["control_token"] if has_control_token else []
        if self.cut_prompts and len(group.prompt) >= self.max_length:
            notes.append("prompt_cut")
            # Cut until the answers fit too, or only the last exchange is left. An answer to come gets half the room.
            while max(map(len, group.sequences), default=2 * len(group.prompt)) > self.max_length:
                if (shorter := _without_oldest_turn(example)) is None:
                    break
                example, (group, _) = shorter, self._encode(shorter)
        if len(group.prompt) >= self.max_length:
            raise Dropped("prompt_too_long")
        return example, group, notes

    def _encode(self, example: Example) -> tuple[Group, bool]:
        return self.encoder.group(example) if example.answers else (Group(self.encoder.prompt(example)), False)

    def _columns(self, row: Row, example: Example) -> Row:
        if self.needs.answers != "compared":
            return row | {"prompt": example.prompt}
        return row | {"margin": None if is_blank(row.get("margin")) else number(row["margin"], "margin")}


def _ends_unanswered(example: Example) -> bool:
    (whole,) = example.answers
    return isinstance(whole, list) and bool(whole) and whole[-1]["role"] != "assistant"


def _without_oldest_turn(example: Example) -> Example | None:
    """Cut from the first user turn to the second. A system turn stays."""
    turns = example.answers[0] if example.shape == "messages" else example.prompt
    if isinstance(turns, str):
        return None
    users = [i for i, message in enumerate(turns) if message["role"] == "user"]
    if len(users) < 2:
        return None
    rest = turns[: users[0]] + turns[users[1] :]
    if example.shape == "messages":
        return replace(example, answers=[rest]) if text_of(rest).strip() else None
    return replace(example, prompt=rest)
