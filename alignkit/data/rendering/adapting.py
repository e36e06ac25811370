"""Restate a conversation in the terms that a chat template writes, where that is unambiguous."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from alignkit.data.conversation import INSTRUCTING_ROLES, Message
from alignkit.data.rendering.chat import Arguments, Chat, continuing, opens_reasoning, with_reasoning_apart
from alignkit.data.rendering.markers import Part, marked_messages
from alignkit.data.rendering.template import ChatTemplate, TemplateRefusal

_SHORT_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")


class _OpenCall(NamedTuple):
    """A tool call that has no reply yet."""

    row_id: str | None
    name: str
    #: The id that the template gets in place of the row's.
    template_id: str | None


def adapt(chat: Chat, messages: Sequence[Message], arguments: Arguments) -> tuple[list[Message], set[str]]:
    """The conversation as the template can write it, and the keys of `NOTES` that say what was changed."""
    adapted = list(messages)
    if any(message.tool_calls for message in adapted):
        adapted = _with_linked_replies(adapted, chat.template)
    if any(message.role == "assistant" for message in adapted):
        adapted = _with_reasoning_in_place(adapted, chat.template)
    if _writes_instructions(chat, adapted, arguments):
        return adapted, set()

    restatements: list[tuple[Callable[[list[Message]], list[Message]], str]] = [
        (_developer_as_system, "developer_as_system"),
        (_opening_instructions_joined, "system_turns_joined"),
        (_later_instructions_in_user_turns, "system_in_user_turn"),
        (_instructions_in_user_turns, "system_in_user_turn"),
    ]
    restated = adapted
    notes = set()
    for restate, note in restatements:
        changed = restate(restated)
        if changed == restated:
            continue
        restated = changed
        notes.add(note)
        if _writes_instructions(chat, restated, arguments):
            return restated, notes
    return adapted, set()  # verifying it will say what is lost


def _with_reasoning_in_place(messages: list[Message], template: ChatTemplate) -> list[Message]:
    """Move `<think>` blocks from the content to the reasoning, if the template writes reasoning.

    A prefill that is nothing but such a block, open or closed, keeps its text, and so does the turn that continues it.
    """
    restated: list[Message] = []
    for message in messages:
        previous = restated[-1] if restated else None
        if previous and previous.is_prefill and opens_reasoning(previous):
            restated.append(continuing(previous, message))
        elif not template.writes_reasoning:
            restated.append(message)
        else:
            apart = with_reasoning_apart(message, template)
            has_nothing_to_continue = message.is_prefill and not apart.content
            restated.append(message if has_nothing_to_continue else apart)
    return restated


def _writes_instructions(chat: Chat, messages: list[Message], arguments: Arguments) -> bool:
    """Whether every system and developer turn reaches the prompt of the conversation's last completion."""
    if not any(message.role in INSTRUCTING_ROLES for message in messages):
        return True
    context = list(messages)
    while context and context[-1].role == "assistant":
        context.pop()
    instructions = [
        Part("content", index)
        for index, message in enumerate(context)
        if message.role in INSTRUCTING_ROLES and message.content.strip()
    ]
    try:
        prompt = chat.prompt(marked_messages(context), arguments)
    except TemplateRefusal:
        return False
    return all(part.marker in prompt for part in instructions)


def _developer_as_system(messages: list[Message]) -> list[Message]:
    return [replace(message, role="system") if message.role == "developer" else message for message in messages]


def _opening_instructions_joined(messages: list[Message]) -> list[Message]:
    size = _opening_size(messages)
    if size < 2:
        return messages
    joined = "\n\n".join(message.content for message in messages[:size])
    return [replace(messages[0], content=joined), *messages[size:]]


def _later_instructions_in_user_turns(messages: list[Message]) -> list[Message]:
    size = _opening_size(messages)
    return [*messages[:size], *_instructions_in_user_turns(messages[size:])]


def _instructions_in_user_turns(messages: list[Message]) -> list[Message]:
    """Put each system turn at the start of the user's turn after it, as Gemma 3 does, or else at the end of the one
    before it. A system turn with no such neighbour stays."""
    restated: list[Message] = []
    for message in messages:
        previous = restated[-1] if restated else None
        if previous and previous.role == "system" and message.role in ("system", "user"):
            restated[-1] = replace(message, content=f"{previous.content}\n\n{message.content}")
        else:
            restated.append(message)
    for index in range(len(restated) - 1, 0, -1):
        previous, message = restated[index - 1 : index + 1]
        if previous.role == "user" and message.role == "system":
            restated[index - 1 : index + 1] = [replace(previous, content=f"{previous.content}\n\n{message.content}")]
    return restated


def _opening_size(messages: list[Message]) -> int:
    """The number of system turns with which the conversation opens."""
    return next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))


def _with_linked_replies(messages: list[Message], template: ChatTemplate) -> list[Message]:
    """Give each call an id that the template takes, and each reply the id and the function's name of its call.

    A reply names its call by id or by function, or else answers the first call that is still open.
    """
    numbers = count(1)

    def usable_id(row_id: str | None) -> str | None:
        if row_id is None and template.writes_optional_call_ids:
            return None
        if row_id is not None and (template.takes_any_call_id or _SHORT_CALL_ID.fullmatch(row_id)):
            return row_id
        return f"call{next(numbers):05d}"

    linked = []
    open_calls: list[_OpenCall] = []
    for message in messages:
        if message.tool_calls:
            open_calls = []
            calls = []
            for call in message.tool_calls:
                template_id = usable_id(call.id)
                open_calls.append(_OpenCall(call.id, call.name, template_id))
                calls.append(replace(call, id=template_id))
            message = replace(message, tool_calls=tuple(calls))
        elif message.role == "tool" and open_calls:
            by_id = [call for call in open_calls if call.row_id is not None and call.row_id == message.tool_call_id]
            by_name = [call for call in open_calls if call.name == message.tool_name]
            answered = [*by_id, *by_name, *open_calls][0]
            open_calls.remove(answered)
            message = replace(message, tool_call_id=answered.template_id, tool_name=message.tool_name or answered.name)
        linked.append(message)
    return linked
