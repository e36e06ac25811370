"""A generated turn in the columns of a row: `completion`, with `reasoning_content` and `tool_calls` if it has any."""

from collections.abc import Mapping
from typing import Any

from alignkit.data.conversation import Message
from alignkit.data.formats.tool_calls import read_tool_calls
from alignkit.data.formats.values import as_text

#: The columns for the fields of a turn that stand beside its content.
FURTHER_COLUMNS = ("reasoning_content", "tool_calls", "raw_completion")


def as_columns(turn: Message) -> dict[str, Any]:
    """The assistant's turn as columns of a row. Only `completion` is always among them."""
    fields = turn.as_dict()
    if turn.raw_text is not None:
        fields["raw_completion"] = turn.raw_text
    columns = {"completion": turn.content}
    for name in FURTHER_COLUMNS:
        if name in fields:
            columns[name] = fields[name]
    return columns


def from_columns(content: str, row: Mapping[str, Any]) -> Message:
    """The assistant's turn with this content, and with the row's reasoning and tool calls."""
    reasoning = as_text(row.get("reasoning_content"), "reasoning_content")
    calls = read_tool_calls(row.get("tool_calls"), "tool_calls")
    raw_text = as_text(row.get("raw_completion"), "raw_completion")
    # If someone has edited the content since it was generated, the raw text no longer stands for it.
    is_current = bool(raw_text) and all(word in raw_text for word in content.split())
    return Message("assistant", content, reasoning, tuple(calls), raw_text=raw_text if is_current else None)
