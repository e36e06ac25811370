"""A system prompt that stands in a column of its own."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from alignkit.core.errors import UserError
from alignkit.data.conversation import INSTRUCTING_ROLES, Message
from alignkit.data.formats.columns import normal
from alignkit.data.formats.content_parts import is_part_list, joined_text
from alignkit.data.formats.values import contains_text, is_filled
from alignkit.data.reading.cells import structured

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")

#: What the common chat templates write at the start of a turn.
_TURN_OPENING = re.compile(
    r"<\|(?:im_start|start_header_id|start|system|user|assistant)\|>|<start_of_turn>|<\|turn>|\[INST\]"
    r"|<\uff5c(?:User|Assistant)\uff5c>"
)


class SystemPrompt(NamedTuple):
    """A row's system prompt, and the column that holds it."""

    column: str
    text: str


def read_system_prompt(row: Mapping[str, Any]) -> SystemPrompt | None:
    """The first of the row's `SYSTEM_COLUMNS` that is filled, with text or with a list of text parts."""
    for column in row:
        if normal(str(column)) not in SYSTEM_COLUMNS or not is_filled(row[column]):
            continue
        text = joined_text(_with_parts_decoded(row[column], column), column)
        if text.strip():
            return SystemPrompt(column, text)
    return None


def _with_parts_decoded(value: Any, column: str) -> Any:
    """A table holds a list of text parts as text."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(UserError):
            decoded = structured({column: value}, column, list)
            if is_part_list(decoded):
                return decoded
    return value


def opens_with_system_prompt(turns: list[Message], text: str) -> bool:
    """Whether one of the conversation's first two turns is a system or developer turn with this text."""
    return any(turn.role in INSTRUCTING_ROLES and turn.content.strip() == text.strip() for turn in turns[:2])


def with_system_turn(turns: list[Message], text: str) -> list[Message]:
    """The conversation with a system turn of this text first, unless it opens with the same text already."""
    if opens_with_system_prompt(turns, text):
        return turns
    return [Message("system", text), *turns]


def is_rendered(prompt: str) -> bool:
    """Whether a plain prompt has been through a chat template already."""
    return _TURN_OPENING.search(prompt) is not None


def needs_system_turn(prompt: str, system_text: str) -> bool:
    """Whether a plain prompt must become a conversation, so that the system prompt can go before it.

    A prompt that holds the system prompt needs no second copy. One that is rendered must not be rendered again.
    """
    return not is_rendered(prompt) and not contains_text(prompt, system_text)
