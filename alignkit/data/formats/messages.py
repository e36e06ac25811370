"""Read a row's messages into a typed conversation, whichever toolkit's spelling they have."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

from alignkit.core.errors import UserError
from alignkit.data.conversation import Content, Message, Role, ToolCall
from alignkit.data.formats.columns import normal
from alignkit.data.formats.content_parts import MessageParts, holds_replies, is_part_list, read_parts, reply_text
from alignkit.data.formats.media import refuse_media_keys
from alignkit.data.formats.tool_calls import (
    join_calls,
    read_tool_calls,
    refuse_malformed_arguments,
    with_replies_in_call_order,
)
from alignkit.data.formats.train_marks import MARK_KEYS, mark_of_turn, read_train_mark
from alignkit.data.formats.values import as_text, is_filled
from alignkit.data.reading.cells import holds_conversation, structured

#: Names of roles whose content is a tool call.
_CALLING_ROLES = ("function_call", "tool_call")
#: Each name of a role that is understood, with the role that it means.
ROLES: dict[str, Role] = {
    **{role: role for role in get_args(Role)},
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", *_CALLING_ROLES], "assistant"),
    **dict.fromkeys(["function", "observation", "ipython", "tool_response", "function_response"], "tool"),
}

# The spellings of each field of a message, the preferred one first.
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALL_KEYS = ("tool_calls", "function_call")


def read_content(value: Any, column: str) -> Content:
    """A column's prompt or completion. A table holds a conversation as text, and it is read from there."""
    if isinstance(value, str) and holds_conversation(value):
        container = dict if _is_mapping_text(value) else list
        value = structured({column: value}, column, container)
    return read_text_or_turns(value, column)


def read_completion(row: Mapping[str, Any], column: str) -> Content:
    """The completion in a column of the row.

    Text such as `{"role": "assistant", "content": "Hi"}` may be a table's way to hold a message, or the JSON that the
    model was asked for. It is a message only if it is the assistant's, and the row's prompt is written out likewise.
    """
    value = row.get(column)
    if not isinstance(value, str) or not _is_mapping_text(value):
        return read_content(value, column)
    if _has_written_out_prompt(row):
        content = read_content(value, column)
        if isinstance(content, list) and content[0].role == "assistant":
            return content
    return as_text(value, column)


def _is_mapping_text(text: str) -> bool:
    return text.lstrip().startswith("{")


def _has_written_out_prompt(row: Mapping[str, Any]) -> bool:
    cells = [row.get(column) for column in ("prompt", "messages", "conversations")]
    return any(isinstance(cell, str) and holds_conversation(cell) for cell in cells)


def read_text_or_turns(value: Any, column: str) -> Content:
    """A value that is text, one message or a list of messages. Text stays text, whatever it looks like."""
    if isinstance(value, dict):
        return read_messages([value], column)
    if isinstance(value, list):
        return read_messages(value, column)
    return as_text(value, column)


def read_conversation(value: Any, column: str) -> list[Message]:
    """A list of messages, perhaps as a table's text, in which every trained tool call must be well formed."""
    conversation = read_messages(value, column)
    refuse_malformed_arguments(conversation)
    return conversation


def read_messages(value: Any, column: str) -> list[Message]:
    """A list of messages, perhaps as a table's text. Malformed arguments of a tool call are kept as text."""
    conversation: list[Message] = []
    for item in structured({column: value}, column, list):
        fields = _fields_of(item, column)
        role_name = _role_name(fields, column)
        messages = _read_message(item, fields, role_name, column)
        # ms-swift gives each call of one turn a message of its own, with the role `tool_call`.
        if role_name == "tool_call" and conversation and conversation[-1].role == "assistant":
            conversation[-1] = _merged(conversation[-1], messages[-1], column)
        else:
            conversation += messages
    return with_replies_in_call_order(conversation)


def _merged(turn: Message, continuation: Message, column: str) -> Message:
    return replace(
        turn,
        content=turn.content + continuation.content,
        reasoning=turn.reasoning + continuation.reasoning,
        tool_calls=turn.tool_calls + continuation.tool_calls,
        train=mark_of_turn([turn.train, continuation.train], column),
        extra={**continuation.extra, **turn.extra},
    )


def _fields_of(item: Any, column: str) -> dict[str, Any]:
    """The message with its keys in their normal spelling."""
    fields = {}
    if isinstance(item, Mapping):
        fields = {normal(str(key)): value for key, value in item.items()}
    has_body = any(key in fields for key in (*_CONTENT_KEYS, *_CALL_KEYS, *_REASONING_KEYS))
    if _first_filled(fields, _ROLE_KEYS) is None or not has_body:
        raise UserError(f"a message in `{column}` needs `role` and `content`, but is {item!r:.80}.")
    return fields


def _role_name(fields: Mapping[str, Any], column: str) -> str:
    speaker = _first_filled(fields, _ROLE_KEYS)
    role_name = normal(str(speaker)[:40])
    if role_name not in ROLES:
        raise UserError(f"has the unknown role {speaker!r:.40} in `{column}`. Use one of {', '.join(get_args(Role))}.")
    return role_name


def _read_message(item: Mapping[str, Any], fields: Mapping[str, Any], role_name: str, column: str) -> list[Message]:
    """One message of the row. It gives several if it holds tools' replies as content parts, as Anthropic's do."""
    refuse_media_keys(fields, column)
    calls: list[ToolCall] = []
    for key in _CALL_KEYS:
        calls = join_calls(calls, read_tool_calls(fields.get(key), key), column)
    message = Message(
        ROLES[role_name],
        reasoning=as_text(_first_filled(fields, _REASONING_KEYS), column),
        tool_calls=tuple(calls),
        train=read_train_mark(fields, column),
        extra=_extra_keys(item, fields),
        original=item,
    )
    content = _first_filled(fields, _CONTENT_KEYS)

    if message.role == "tool":
        message = _with_call_reference(message)
        if not holds_replies(content):
            return [replace(message, content=reply_text(content, column))]
    if role_name in _CALLING_ROLES and not calls:
        return [_with_calls_from(content, message, role_name)]
    if is_part_list(content):
        return _with_parts(message, read_parts(content, column), column)
    return [replace(message, content=as_text(content, column))]


def _first_filled(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """The value of the first of `keys` that is neither null nor empty text."""
    for key in keys:
        if fields.get(key) not in (None, ""):
            return fields[key]
    return None


def _extra_keys(item: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """What the message holds beside its fields. That includes a second spelling of a field with another value."""
    read_keys = {*_CALL_KEYS, *MARK_KEYS}
    for spellings in (_ROLE_KEYS, _CONTENT_KEYS, _REASONING_KEYS):
        value = _first_filled(fields, spellings)
        read_keys.update(key for key in spellings if key in fields and fields[key] == value)
    return {key: value for key, value in item.items() if normal(str(key)) not in read_keys and is_filled(value)}


def _with_call_reference(reply: Message) -> Message:
    """Move the keys by which a tool's reply names its call into their fields."""
    references: dict[str, str] = {}
    extra = {}
    for key, value in reply.extra.items():
        if normal(str(key)) in ("tool_call_id", "name"):
            references[normal(key)] = str(value)
        else:
            extra[key] = value
    return replace(reply, tool_call_id=references.get("tool_call_id"), tool_name=references.get("name"), extra=extra)


def _with_calls_from(content: Any, message: Message, role_name: str) -> Message:
    """ShareGPT writes a call as the content of its turn, in LLaMA-Factory perhaps after a `<think>` block."""
    if isinstance(content, str) and content.lstrip().startswith("<"):
        message = replace(message, content=content).with_reasoning_apart()
        content = message.content
    return replace(message, content="", tool_calls=tuple(read_tool_calls(content, role_name)))


def _with_parts(message: Message, parts: MessageParts, column: str) -> list[Message]:
    """The message with what its content parts hold, after any tools' replies among them."""
    reasoning = message.reasoning
    if parts.reasoning != reasoning:
        reasoning += parts.reasoning
    message = replace(
        message,
        content=parts.text,
        reasoning=reasoning,
        tool_calls=tuple(join_calls(message.tool_calls, parts.tool_calls, column)),
        train=mark_of_turn([message.train, *parts.train_marks], column),
        extra={**message.extra, **parts.extra},
    )
    is_only_replies = bool(parts.replies) and not message.text and not message.reasoning
    if is_only_replies:
        return [replace(reply, extra={**message.extra, **reply.extra}) for reply in parts.replies]
    return [*parts.replies, message]
