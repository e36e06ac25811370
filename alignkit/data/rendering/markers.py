"""Put a marker in the place of each part of a conversation, to see which parts a chat template writes.

Looking for a part's own text would not do: a short text may occur by chance, and a call is written in the template's
own syntax.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from alignkit.data.conversation import Message, ToolCall

PartKind = Literal["content", "reasoning", "call", "tool"]


@dataclass(frozen=True)
class Part:
    """Something of a row that should reach the model."""

    kind: PartKind
    #: The index of its message, or of the tool definition.
    index: int
    #: Which of the message's calls it is.
    number: int = 0

    @property
    def marker(self) -> str:
        """A text that stands for this part, and that no template writes by itself."""
        return f"zq{self.kind}{self.index}x{self.number}qz"


def parts_of(messages: Sequence[Message]) -> list[Part]:
    """The texts, reasoning and calls of a conversation that are not blank."""
    parts = []
    for index, message in enumerate(messages):
        if message.content.strip():
            parts.append(Part("content", index))
        if message.reasoning.strip():
            parts.append(Part("reasoning", index))
        parts += [Part("call", index, number) for number in range(len(message.tool_calls))]
    return parts


def tool_parts(arguments: Mapping[str, Any]) -> list[Part]:
    """The tools that are functions."""
    tools = arguments.get("tools") or []
    return [Part("tool", index) for index, tool in enumerate(tools) if _is_function(tool)]


def builtin_tool_parts(arguments: Mapping[str, Any]) -> list[Part]:
    """The tools that are not functions, such as `{"type": "web_search"}`. They have no name to put a marker in."""
    tools = arguments.get("tools") or []
    return [Part("tool", index) for index, tool in enumerate(tools) if not _is_function(tool)]


def marked_messages(messages: Sequence[Message]) -> list[Message]:
    """The conversation with each of its parts replaced by that part's marker."""
    marked = []
    for index, message in enumerate(messages):
        content = Part("content", index).marker if message.content.strip() else ""
        reasoning = Part("reasoning", index).marker if message.reasoning.strip() else ""
        calls = [_marked_call(call, Part("call", index, number)) for number, call in enumerate(message.tool_calls)]
        marked.append(replace(message, content=content, reasoning=reasoning, tool_calls=tuple(calls), original=None))
    return marked


def marked_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The template's arguments with each function's name replaced by its marker."""
    marked = dict(arguments)
    if parts := tool_parts(arguments):
        marked["tools"] = tools = list(arguments["tools"])
        for part in parts:
            tool = tools[part.index]
            tools[part.index] = tool | {"function": tool["function"] | {"name": part.marker}}
    return marked


def _marked_call(call: ToolCall, part: Part) -> ToolCall:
    return replace(call, arguments={"marker": part.marker})


def _is_function(tool: Any) -> bool:
    return isinstance(tool, dict) and isinstance(tool.get("function"), dict)
