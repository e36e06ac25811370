"""Establish that each part of a row reaches the model. What the chat template leaves out is noted or refused."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from alignkit.core.errors import UserError
from alignkit.core.hashing import fingerprint
from alignkit.data.conversation import THINK_CLOSING, THINK_OPENING, Message
from alignkit.data.reasons import UNUSED_KEY
from alignkit.data.rendering.chat import Arguments, Chat, TurnText
from alignkit.data.rendering.control_tokens import BREAK
from alignkit.data.rendering.markers import Part, marked_arguments, marked_messages, parts_of, tool_parts
from alignkit.data.rendering.template import DATE_KEY, TemplateRefusal

#: Most rows have one of a few structures, and a structure needs to be rendered with markers only once.
_STRUCTURES_KEPT = 4096
_THINK_TAG = re.compile(f"{THINK_OPENING}|{THINK_CLOSING}")
_OTHER_TEMPLATE = "Set model.chat_template to a .jinja file or a model whose template"


class Verifier:
    """Checks renderings of one `Chat`. Each method returns keys of `NOTES`, or raises if the row's meaning is lost."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._missing_by_structure: dict[str, list[Part]] = {}
        self._is_key_written: dict[tuple[str, str], bool] = {}

    def prompt(self, messages: Sequence[Message], arguments: Arguments, text: str) -> set[str]:
        """Check `text`, the generation prompt of `messages`."""
        missing = self._missing("prompt", messages, arguments)
        return self._judge(missing, messages) | _altered(messages, missing, text)

    def finished(self, messages: Sequence[Message], arguments: Arguments, text: str) -> set[str]:
        """Check `text`, the finished conversation that a reward model reads."""
        missing = self._missing("finished", messages, arguments)
        return self._judge(missing, messages) | _altered(messages, missing, text)

    def turn(self, context: Sequence[Message], turn: Message, arguments: Arguments, text: TurnText) -> set[str]:
        """Check that the context is in the prompt, and that the turn is in the completion, which is trained."""
        messages = [*context, turn]
        missing = self._missing("turn", messages, arguments)
        missing_in_turn = [replace(part, index=0) for part in missing if part.index == len(context)]
        notes = self._judge(missing, messages)
        return notes | _altered(context, missing, text.prompt) | _altered([turn], missing_in_turn, text.completion)

    def unused_keys(self, messages: Sequence[Message], arguments: Arguments) -> set[str]:
        """Notes for the further keys of messages, and the `chat_template_kwargs`, that change nothing."""
        template = self._chat.template
        # A template cannot read a variable whose name it does not have.
        unused = {key for key in {**template.defaults, **arguments} if str(key) not in template.source}
        notes = {f"{UNUSED_KEY}chat_template_kwargs.{key}" for key in unused - {DATE_KEY, "tools"}}
        for index, message in enumerate(messages):
            for key in message.extra:
                if (message.role, key) not in self._is_key_written:
                    is_written = self._changes_rendering(messages[: index + 1], key, arguments)
                    self._is_key_written[message.role, key] = is_written
                if not self._is_key_written[message.role, key]:
                    notes.add(f"{UNUSED_KEY}messages.{key}")
        return notes

    def _changes_rendering(self, messages: Sequence[Message], key: str, arguments: Arguments) -> bool:
        """Whether a key of the last message makes a difference."""
        *earlier, last = messages
        others = {name: value for name, value in last.extra.items() if name != key}
        try:
            without_key = self._chat.finished([*earlier, replace(last, extra=others)], arguments)
            return without_key != self._chat.finished(messages, arguments)
        except TemplateRefusal:
            return str(key) in self._chat.template.source

    def _missing(self, purpose: str, messages: Sequence[Message], arguments: Arguments) -> list[Part]:
        """The parts that the template leaves out of a conversation with this structure."""
        marked = marked_messages(messages)
        arguments = marked_arguments(arguments)
        structure = fingerprint(purpose, marked, repr(arguments))
        if structure not in self._missing_by_structure:
            if len(self._missing_by_structure) >= _STRUCTURES_KEPT:
                self._missing_by_structure.clear()
            self._missing_by_structure[structure] = self._find_missing(purpose, marked, arguments)
        return self._missing_by_structure[structure]

    def _find_missing(self, purpose: str, marked: list[Message], arguments: Arguments) -> list[Part]:
        if purpose == "turn":
            turn = self._chat.turn(marked[:-1], marked[-1], arguments)
            context_text, last_text = turn.prompt, turn.completion
        elif purpose == "prompt":
            context_text = last_text = self._chat.prompt(marked, arguments)
        else:
            context_text = last_text = self._chat.finished(marked, arguments)
        missing = []
        for part in parts_of(marked):
            text = last_text if part.index == len(marked) - 1 else context_text
            if part.marker not in text:
                missing.append(part)
        return missing + [part for part in tool_parts(arguments) if part.marker not in context_text]

    def _judge(self, missing: list[Part], messages: Sequence[Message]) -> set[str]:
        """Reasoning, and words beside a call, may be left out. Without any other part the row would mean something
        else."""
        notes = set()
        for part in sorted(missing, key=lambda part: part.kind != "call"):
            if part.kind == "tool" and self._chat.template.trial_calls(1):
                notes.add("tools_dropped")  # DeepSeek's models expect them in the system turn
                continue
            if part.kind == "tool":
                raise UserError(f"has `tools`, which the chat template would leave out. {_OTHER_TEMPLATE} has tools.")
            message = messages[part.index]
            is_last = part.index == len(messages) - 1
            if part.kind == "call":
                raise UserError(_lost_call(part))
            if part.kind == "content" and not message.tool_calls:
                raise UserError(
                    f"has a turn with the role `{message.role}`, which the chat template would leave out. "
                    f"{_OTHER_TEMPLATE} writes it, or move its text into a user's turn."
                )
            if not is_last and message.is_trained:
                continue  # it was checked as a completion, and inference leaves it out of later prompts too
            if part.kind == "content":
                notes.add("text_beside_call_dropped")
            else:
                notes.add("reasoning_dropped" if is_last else "earlier_reasoning_dropped")
        return notes


def _lost_call(part: Part) -> str:
    if part.number == 0:
        return f"has `tool_calls`, which the chat template would leave out. {_OTHER_TEMPLATE} has tools."
    return (
        "has several calls in one turn, and the chat template would write only the first. Give each call a turn of "
        "its own, followed by its reply."
    )


def _altered(messages: Sequence[Message], missing: list[Part], text: str) -> set[str]:
    """Notes a template that has a place for a text, but cuts or changes this one, as some do at a `</think>`."""
    text = text.replace(BREAK, "")
    for part in parts_of(messages):
        if part.kind == "call" or part in missing:
            continue
        message = messages[part.index]
        own = message.content if part.kind == "content" else message.reasoning
        pieces = _THINK_TAG.split(own.replace(BREAK, ""))
        if len(messages) > 1 and message.role == "assistant":
            pieces = pieces[-1:]  # the reasoning of an earlier turn may go
        if not all(_occurs(piece.strip(), text) for piece in pieces):
            return {"text_altered"}
    return set()


def _occurs(piece: str, text: str) -> bool:
    """Some templates write a tool's reply as a JSON string."""
    return piece in text or json.dumps(piece, ensure_ascii=False)[1:-1] in text
