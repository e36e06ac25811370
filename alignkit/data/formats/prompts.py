"""Find a row's prompt: in its own column, in `messages`, or at the start that its completions share."""

from collections.abc import Mapping
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.conversation import INSTRUCTING_ROLES, Content, Message, as_turns, text_of, user_turns
from alignkit.data.formats.columns import is_blank, normal
from alignkit.data.formats.messages import read_content, read_conversation
from alignkit.data.reading.cells import holds_conversation

#: Opens the assistant's turn in a transcript of plain text.
TURN_MARKER = "\n\nAssistant:"
#: Names of columns that probably hold the prompt of a pair whose completions do not.
PROMPT_LIKE = frozenset(
    {"prompts", "question", "query", "instruction", "input", "inputs", "context", "problem", "task", "request"}
    | {"conversation", "conversations", "history", "chat", "dialog", "dialogue", "user", "human", "message"}
)


def messages_as_prompt(row: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """The row's `messages`, if they are the prompt of completions in other columns, as in Axolotl's layout."""
    if not is_blank(row.get("prompt")) or is_blank(row.get("messages")):
        return None
    is_pair = any(row.get(name) is not None for name in ("chosen", "rejected"))
    if not is_pair and row.get("completion") is None and row.get("completions") is None:
        return None
    conversation = read_conversation(row["messages"], "messages")
    is_answered = bool(conversation) and conversation[-1].role == "assistant"
    if is_answered and not is_pair:
        return None
    if is_answered:
        answers = [read_content(row.get(name), name) for name in ("chosen", "rejected")]
        if any(isinstance(answer, list) and user_turns(answer) for answer in answers):
            return None  # the completions are whole conversations, and `messages` is a copy of one
        if conversation[-1].text not in map(text_of, answers):
            raise UserError(
                "`messages` is the prompt of `chosen` and `rejected`, but ends with a turn of the assistant's. "
                "Remove that turn. If both completions continue it, give the source rename: {messages: prompt}."
            )
        conversation.pop()
    return [message.as_dict() for message in conversation]


def align_prompt(prompt: Content, answers: list[Content]) -> tuple[Content, list[Content]]:
    """Give an explicit prompt and its completions one form: all plain text, or all conversations."""
    if all(isinstance(content, str) for content in (prompt, *answers)):
        return prompt, answers
    conversations = [as_turns(answer, "assistant") for answer in answers]
    opening_roles = {turns[0].role for turns in conversations if turns}
    if not opening_roles & {*INSTRUCTING_ROLES, "user"}:
        prompt = as_turns(prompt, "user")
        if "tool" not in opening_roles:
            prompt = _with_prefill(prompt)
        return prompt, [*conversations]

    # The completions are whole conversations.
    if isinstance(prompt, list):
        return prompt, [_without_start(turns, prompt) for turns in conversations]
    shared, rest = split_shared([*conversations])
    if any(map(user_turns, conversations)):
        return shared, rest  # as in UltraFeedback, `prompt` repeats the user's turn
    return [*as_turns(shared, "user"), Message("user", prompt)], rest


def _with_prefill(prompt: list[Message]) -> list[Message]:
    """A prompt that ends in the assistant's own words is continued, as in TRL."""
    if not prompt or prompt[-1].role != "assistant" or prompt[-1].tool_calls:
        return prompt
    *context, begun = prompt
    if not begun.content and not begun.reasoning:
        return context
    return [*context, replace(begun, is_prefill=True)]


def _without_start(turns: list[Message], start: list[Message]) -> list[Message]:
    return turns[len(start) :] if turns[: len(start)] == start else turns


def split_shared(answers: list[Content]) -> tuple[Content, list[Content]]:
    """Take the implicit prompt off the completions: the turns, or the whole words, that all of them start with."""
    texts = [answer for answer in answers if isinstance(answer, str)]
    if len(texts) == len(answers):
        size = _shared_characters(texts)
        return texts[0][:size], [text[size:] for text in texts]
    conversations = [as_turns(answer, "assistant") for answer in answers]
    filled = [turns for turns in conversations if turns] or conversations
    size = 0
    while all(size < len(turns) - 1 and turns[size] == filled[0][size] for turns in filled):
        size += 1
    return filled[0][:size], [turns[size:] for turns in conversations]


def _shared_characters(texts: list[str]) -> int:
    shared = commonprefix(texts)
    if TURN_MARKER in shared:
        return shared.rfind(TURN_MARKER) + len(TURN_MARKER)
    return max(shared.rfind(" "), shared.rfind("\n"), 0)


def require_no_stray_prompt(row: Mapping[str, Any], implicit_prompt: Content) -> None:
    """Refuse a pair without `prompt` if another column looks like its prompt, and the completions do not hold it."""
    if isinstance(implicit_prompt, list) and user_turns(implicit_prompt):
        return
    for name, value in row.items():
        if name in ("prompt", "chosen", "rejected", "messages") or is_blank(value) or value == []:
            continue
        if not _looks_like_prompt(normal(str(name)), value):
            continue
        is_in_completions = bool(implicit_prompt) and str(value).strip() in str(row["chosen"])
        if not is_in_completions:
            raise UserError(
                f"has no `prompt`. If `{name}` is it, give the source rename: {{{name}: prompt}}; "
                f"if not, rename: {{{name}: unused}}."
            )


def _looks_like_prompt(name: str, value: Any) -> bool:
    words = set(name.split("_"))
    if words & {"unused", "system", "id", "chosen", "rejected"}:
        return False
    if isinstance(value, list):
        return name in PROMPT_LIKE or all(isinstance(item, dict) and {"role", "from"} & set(item) for item in value)
    if not isinstance(value, str):
        return False
    return name in PROMPT_LIKE or bool(words & {"prompt", "question", "instruction"}) or holds_conversation(value)
