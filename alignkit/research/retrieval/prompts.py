"""How passages are found for a prompt, and put into it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat, PositiveInt, field_validator

from alignkit.config.fields import Location
from alignkit.config.options import Options
from alignkit.core.errors import UserError
from alignkit.data.conversation import Message
from alignkit.data.formats.parsing import Example, parse_row
from alignkit.data.formats.values import as_text
from alignkit.data.rendering.renderer import Renderer


class Retrieving(Options):
    index: Location | None = None
    """The folder that `alignkit index` wrote. It is required."""
    num_passages: PositiveInt = 5
    """Passages that are retrieved for a prompt."""
    template: str = "{passages}\n\n{prompt}"
    """What takes the place of a plain prompt, or of a conversation's last user turn."""
    retrieval_temperature: PositiveFloat = 0.05
    """Divides the cosines between query and passages, whose softmax weighs the passages."""

    @field_validator("template")
    @classmethod
    def _has_both_parts(cls, template: str) -> str:
        if template.count("{passages}") != 1 or "{prompt}" not in template or template.rstrip().endswith("{passages}"):
            raise ValueError("should have {passages} once, and {prompt}, and must not end with {passages}.")
        return template

    def augmented(self, renderer: Renderer, example: Example, texts: Sequence[str], most: int) -> tuple[Example, int]:
        """With as much of `texts` as a prompt of `most` tokens holds, and how many of them have a part in it."""
        joined = "\n\n".join(texts)
        encoded = renderer.tokenizer(joined, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ends = [0, *(end for _, end in encoded["offset_mapping"])]
        while len(ends) > 1:
            filled = self._filled(example, joined[: ends[-1]])
            if (excess := len(renderer.prompt(filled)) - most) <= 0:
                starts = (len("\n\n".join([*texts[:i], ""])) for i in range(len(texts)))
                return filled, sum(start < ends[-1] for start in starts)
            ends = ends[:-excess]
        return example, 0

    def _filled(self, example: Example, passages: str) -> Example:
        def fill(prompt: str) -> str:
            return re.sub(r"\{(passages|prompt)\}", lambda m: prompt if m[1] == "prompt" else passages, self.template)

        if isinstance(example.prompt, str):
            return replace(example, prompt=fill(example.prompt))
        last = _last_user_turn(example.prompt)
        turns = list(example.prompt)
        turns[last] = replace(turns[last], content=fill(turns[last].content))
        return replace(example, prompt=turns)


def asked(row: Mapping[str, Any]) -> Example:
    """The prompt of a row in which that is explicit."""
    return parse_row({key: row[key] for key in ("prompt", "tools", "chat_template_kwargs") if key in row}, ["prompt"])


def query_of(row: Mapping[str, Any]) -> str:
    """The row's `query`; or else its prompt, or the last user turn of that."""
    prompt = asked(row).prompt
    said = prompt if isinstance(prompt, str) else prompt[_last_user_turn(prompt)].content
    return as_text(row["query"], "query") if row.get("query") else said


def _last_user_turn(turns: Sequence[Message]) -> int:
    if not (users := [i for i, turn in enumerate(turns) if turn.role == "user"]):
        raise UserError("has no turn of the user's to put passages into. Add one.")
    return users[-1]
