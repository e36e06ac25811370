"""Read a row's messages into a typed conversation, whichever toolkit's spelling they have."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

from alignkit.core.errors import UserError
from alignkit.data.conversation import Content, Message, Role
from alignkit.data.formats.columns import is_blank, normal
from alignkit.data.formats.tool_calls import read_tool_calls
from alignkit.data.formats.values import as_text
from alignkit.data.reading.cells import holds_conversation, structured

ROLES: dict[str, Role] = {
    **{role: role for role in get_args(Role)},
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["function", "observation", "ipython", "tool_response", "function_response"], "tool"),
}
#: Roles whose content is a tool call.
_CALLING_ROLES = ("function_call", "tool_call")

_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALL_KEYS = ("tool_calls", "function_call")
#: Keys that say whether a turn is trained: OpenAI's, Axolotl's two, LLaMA-Factory's and ms-swift's.
_TRAIN_KEYS = ("weight", "train", "training", "loss_weight", "loss")
#: torchtune's key says the opposite.
_MASK_KEY = "masked"
#: Axolotl's keys that train some characters of a turn and not others.
_DETAIL_KEYS = ("train_detail", "training_detail")
_MARKS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}

_READ_KEYS = frozenset({*_ROLE_KEYS, *_CONTENT_KEYS, *_REASONING_KEYS, *_CALL_KEYS, *_TRAIN_KEYS, _MASK_KEY})
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")
_MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "audio", "audios")


def read_content(value: Any, column: str) -> Content:
    """A column's prompt or completion. A table holds a conversation as text, and it is read from there."""
    if isinstance(value, str) and holds_conversation(value):
        kind = dict if value.lstrip().startswith("{") else list
        value = structured({column: value}, column, kind)
    return read_text_or_turns(value, column)


def read_text_or_turns(value: Any, column: str) -> Content:
    """A value that is text, one message or a list of messages. Text stays text, whatever it looks like."""
    if isinstance(value, dict):
        return read_conversation([value], column)
    if isinstance(value, list):
        return read_conversation(value, column)
    return as_text(value, column)


def read_conversation(value: Any, column: str) -> list[Message]:
    """A list of messages, perhaps as a table's text."""
    conversation: list[Message] = []
    for item in structured({column: value}, column, list):
        for message in _read_message(item, column):
            if _is_further_call(message, conversation):
                calls = conversation[-1].tool_calls + message.tool_calls
                conversation[-1] = replace(conversation[-1], tool_calls=calls)
            else:
                conversation.append(message)
    return conversation


def _is_further_call(message: Message, conversation: list[Message]) -> bool:
    """ms-swift gives each call of one turn a message of its own, with the role `tool_call`."""
    has_calling_role = message.original is not None and message.original.get("role") == "tool_call"
    return has_calling_role and bool(conversation) and conversation[-1].role == "assistant"


def _read_message(item: Any, column: str) -> list[Message]:
    """One message of the row. It gives several if it holds tools' replies as content parts, as Anthropic's do."""
    fields = {normal(str(key)): value for key, value in item.items()} if isinstance(item, Mapping) else {}
    has_body = any(key in fields for key in (*_CONTENT_KEYS, *_CALL_KEYS, *_REASONING_KEYS))
    speaker = _first(fields, _ROLE_KEYS)
    if speaker is None or not has_body:
        raise UserError(f"a message in `{column}` needs `role` and `content`, but is {item!r:.80}.")
    role_name = normal(str(speaker)[:40])
    if role_name not in ROLES:
        raise UserError(f"has the unknown role {speaker!r:.40} in `{column}`. Use one of {', '.join(get_args(Role))}.")
    for key in _MEDIA_KEYS:
        if fields.get(key):
            raise _media_refused(key, column)

    extra = {key: value for key, value in item.items() if normal(str(key)) not in _READ_KEYS and value is not None}
    calls = [call for key in _CALL_KEYS for call in read_tool_calls(fields.get(key), key)]
    message = Message(
        ROLES[role_name],
        reasoning=as_text(_first(fields, _REASONING_KEYS), column),
        tool_calls=tuple(calls),
        train=_train_mark(fields, column),
        extra=extra,
        original=item,
    )
    if message.role == "tool":
        message = _with_call_reference(message)

    content = _first(fields, _CONTENT_KEYS)
    if role_name in _CALLING_ROLES and not calls:
        return [_with_calls_from(content, message, role_name)]
    if isinstance(content, list) and all(map(_is_content_part, content)):
        return _with_parts(content, message, column)
    if message.role == "tool" and isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return [replace(message, content=as_text(content, column))]


def _first(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """The value of the first of `keys` that is filled."""
    return next((fields[key] for key in keys if fields.get(key) not in (None, "")), None)


def _with_call_reference(reply: Message) -> Message:
    """Move the keys by which a tool's reply names its call into their fields."""
    extra = dict(reply.extra)
    call_id = extra.pop("tool_call_id", None)
    name = extra.pop("name", None)
    return replace(
        reply,
        tool_call_id=None if call_id is None else str(call_id),
        tool_name=None if name is None else str(name),
        extra=extra,
    )


def _with_calls_from(content: Any, message: Message, role_name: str) -> Message:
    """ShareGPT writes a call as the content of its turn, in LLaMA-Factory perhaps after a `<think>` block."""
    if isinstance(content, str) and content.lstrip().startswith("<"):
        message = replace(message, content=content).with_reasoning_apart()
        content = message.content
    return replace(message, content="", tool_calls=tuple(read_tool_calls(content, role_name)))


def _train_mark(fields: Mapping[str, Any], column: str) -> bool | None:
    """Whether the message or content part is marked to be trained, or None if it has no mark."""
    for key in _DETAIL_KEYS:
        if fields.get(key):
            raise UserError(
                f"a message in `{column}` has `{key}`, but a turn is trained whole or not at all. Remove the key, "
                "or end the prompt with the part that is context and give the rest as `completion`."
            )
    marks = set()
    for key in (*_TRAIN_KEYS, _MASK_KEY):
        if is_blank(fields.get(key)):
            continue
        mark = _MARKS.get(str(fields[key]).strip().lower())
        if mark is None:
            raise UserError(f"a message in `{column}` has `{key}` {fields[key]!r:.40}. It should be 0 or 1.")
        marks.add(not mark if key == _MASK_KEY else mark)
    if len(marks) > 1:
        raise UserError(f"a message in `{column}` is marked both to be trained and not to be. Keep one mark.")
    return marks.pop() if marks else None


def _is_content_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    if "type" not in part:
        return set(part) == {"text"}
    payload_keys = ("text", "value", "content", "thinking", "refusal", "input", "tool_use_id", "source", *_MEDIA_KEYS)
    return any(key in part for key in payload_keys) or any(word in str(part["type"]) for word in _MEDIA_KEYS)


def _with_parts(parts: list[Mapping[str, Any]], message: Message, column: str) -> list[Message]:
    """Sort a list of content parts into the message's text, reasoning and calls, and into tools' replies."""
    replies: list[Message] = []
    marks = {message.train}
    for part in parts:
        kind = part.get("type", "text")
        payload = _first(part, ("text", "value", "thinking", "refusal", "content"))
        marks.add(_train_mark(part, column))
        if kind in _TEXT_PARTS:
            message = replace(message, content=message.content + as_text(payload, column))
        elif kind in _REASONING_PARTS:
            message = replace(message, reasoning=message.reasoning + _joined_text(payload, column))
        elif kind in ("tool_use", "tool_call"):
            calls = read_tool_calls(part if "name" in part else payload, kind)
            message = replace(message, tool_calls=(*message.tool_calls, *calls))
        elif kind == "tool_result":
            replies.append(Message("tool", _joined_text(payload, column), tool_call_id=part.get("tool_use_id")))
        else:
            raise _media_refused(str(kind), column)
    marks.discard(None)
    if len(marks) > 1:
        raise UserError(f"a message in `{column}` trains some of its parts and not others. Mark the turn as a whole.")
    message = replace(message, train=marks.pop() if marks else None)
    if replies and not message.content:
        return replies
    return [*replies, message]


def _joined_text(value: Any, column: str) -> str:
    """A part's payload, which may itself be a list of text parts."""
    if isinstance(value, list) and all(map(_is_content_part, value)):
        return _with_parts(value, Message("tool"), column)[-1].content
    return as_text(value, column)


def _media_refused(kind: str, column: str) -> UserError:
    return UserError(
        f"a message in `{column}` has content of the kind {kind!r:.40}, and alignkit's models read only text. "
        "Remove it from the message, or leave the row out."
    )
