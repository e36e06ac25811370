"""Find a row's prompt: in its own column, in `messages`, or at the start that its completions share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.conversation import INSTRUCTING_ROLES, Content, Message, as_turns, text_of, user_turns
from alignkit.data.formats.columns import is_blank, normal
from alignkit.data.formats.messages import read_completion, read_messages
from alignkit.data.formats.values import contains_text, is_filled
from alignkit.data.reading.cells import holds_conversation

#: Opens the assistant's turn in a transcript of plain text.
TURN_MARKER = "\n\nAssistant:"
#: Names of columns that probably hold the prompt of a pair whose completions do not.
PROMPT_LIKE = frozenset(
    {"prompts", "question", "query", "instruction", "input", "inputs", "context", "problem", "task", "request"}
    | {"conversation", "conversations", "history", "chat", "dialog", "dialogue", "user", "human", "message"}
)

Conversation = list[Message]


def messages_as_prompt(row: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """The row's `messages`, if they are the prompt of completions in other columns, as in Axolotl's layout."""
    if not is_blank(row.get("prompt")) or is_blank(row.get("messages")):
        return None
    is_pair = row.get("chosen") is not None or row.get("rejected") is not None
    if not is_pair and row.get("completion") is None and row.get("completions") is None:
        return None
    conversation = read_messages(row["messages"], "messages")
    is_answered = bool(conversation) and conversation[-1].role == "assistant"
    if is_answered:
        if not is_pair:
            return None
        completions = [read_completion(row, "chosen"), read_completion(row, "rejected")]
        if any(isinstance(completion, list) and user_turns(completion) for completion in completions):
            return None  # the completions are whole conversations, and `messages` is a copy of one
        if conversation[-1].text not in map(text_of, completions):
            raise UserError(
                "`messages` is the prompt of `chosen` and `rejected`, but ends with a turn of the assistant's. "
                "Remove that turn. If both completions continue it, give the source rename: {messages: prompt}."
            )
        conversation.pop()
    return [message.as_dict() for message in conversation]


def align_prompt(prompt: Content, completions: Sequence[Content]) -> tuple[Content, Sequence[Content]]:
    """Give an explicit prompt and its completions one form: all plain text, or all conversations.

    Completions that are whole conversations lose the turns that belong to the prompt.
    """
    if all(isinstance(content, str) for content in (prompt, *completions)):
        return prompt, completions
    conversations = [as_turns(completion, "assistant") for completion in completions]
    if not _are_whole(conversations):
        prompt = as_turns(prompt, "user")
        starts_with_reply = any(turns and turns[0].role == "tool" for turns in conversations)
        if not starts_with_reply:
            prompt = _with_prefill(prompt)
        return prompt, conversations

    if isinstance(prompt, list):
        prompt, conversations = _without_repeated_turns(prompt, conversations)
        return _with_shared_question(prompt, conversations)
    shared, rest = _split_shared_turns(conversations)
    if any(map(user_turns, conversations)):
        return shared, rest  # as in UltraFeedback, `prompt` should repeat the user's turn: see `is_prompt_left_out`
    return [*shared, Message("user", prompt)], rest


def is_prompt_left_out(prompt: Content, completions: Sequence[Content]) -> bool:
    """Whether `align_prompt` loses text: the prompt is plain, and is no copy of what whole conversations say."""
    if not isinstance(prompt, str) or not prompt.strip():
        return False
    conversations = [as_turns(completion, "assistant") for completion in completions]
    if not _are_whole(conversations) or not any(map(user_turns, conversations)):
        return False
    return not any(contains_text(_all_content(turns), prompt) for turns in conversations)


def _all_content(turns: Conversation) -> str:
    return "\n".join(turn.content for turn in turns)


def _are_whole(conversations: Sequence[Conversation]) -> bool:
    """Whether a completion starts as a whole conversation does, with a system turn or the user's."""
    return any(turns and turns[0].role in (*INSTRUCTING_ROLES, "user") for turns in conversations)


def _with_prefill(prompt: Conversation) -> Conversation:
    """A prompt that ends in the assistant's own words is continued, as in TRL."""
    if not prompt or prompt[-1].role != "assistant" or prompt[-1].tool_calls:
        return prompt
    *context, prefill = prompt
    if not prefill.content and not prefill.reasoning:
        return context
    return [*context, replace(prefill, is_prefill=True)]


def _without_repeated_turns(
    prompt: Conversation, conversations: list[Conversation]
) -> tuple[Conversation, list[Conversation]]:
    """Take the turns that repeat the prompt's last ones off each completion. Either side may have the system turn."""
    instructions, exchange = _split_instructions(prompt)
    completions = []
    added_instructions: list[Conversation] = []
    for turns in conversations:
        their_instructions, their_exchange = _split_instructions(turns)
        repeated = _overlap(exchange, their_exchange)
        if not repeated and exchange:
            completions.append(turns)
            continue
        completions.append(their_exchange[repeated:])
        added_instructions.append([turn for turn in their_instructions if not _occurs_in(turn, instructions)])

    if not added_instructions:
        return prompt, conversations
    if any(added != added_instructions[0] for added in added_instructions):
        return prompt, conversations  # their system turns differ, so they have no prompt in common
    return [*instructions, *added_instructions[0], *exchange], completions


def _split_instructions(turns: Conversation) -> tuple[Conversation, Conversation]:
    """The opening system and developer turns, and the turns after them."""
    size = 0
    while size < len(turns) and turns[size].role in INSTRUCTING_ROLES:
        size += 1
    return turns[:size], turns[size:]


def _overlap(first: Conversation, second: Conversation) -> int:
    """The largest number of turns with which `first` ends and `second` starts, from a turn of the user's on."""
    for size in range(min(len(first), len(second)), 0, -1):
        is_whole_exchange = size == len(first) or second[0].role == "user"
        if is_whole_exchange and all(map(_is_same_turn, first[-size:], second)):
            return size
    return 0


def _is_same_turn(first: Message, second: Message) -> bool:
    return first.role == second.role and first.text.strip() == second.text.strip()


def _occurs_in(turn: Message, turns: Conversation) -> bool:
    return any(_is_same_turn(turn, other) for other in turns)


def _with_shared_question(
    prompt: Conversation, completions: list[Conversation]
) -> tuple[Conversation, list[Conversation]]:
    """If the prompt asks nothing yet, as a lone system turn does, it gets the user's turn that completions share."""
    if prompt and prompt[-1].role == "user":
        return prompt, completions
    if not all(completions):
        return prompt, completions
    question = completions[0][0]
    if question.role != "user" or any(turns[0] != question for turns in completions):
        return prompt, completions
    return [*prompt, question], [turns[1:] for turns in completions]


def split_shared(completions: Sequence[Content]) -> tuple[Content, Sequence[Content]]:
    """Take the implicit prompt off the completions: the turns, or the whole words, that all of them start with."""
    texts = [completion for completion in completions if isinstance(completion, str)]
    if len(texts) < len(completions):
        return _split_shared_turns([as_turns(completion, "assistant") for completion in completions])
    size = _shared_characters(texts)
    return texts[0][:size], [text[size:] for text in texts]


def _split_shared_turns(conversations: list[Conversation]) -> tuple[Conversation, list[Conversation]]:
    """Each conversation keeps at least its last turn. An empty one has no say in what is shared."""
    filled = [turns for turns in conversations if turns] or conversations
    first = filled[0]
    most_shared = min(map(len, filled)) - 1
    size = 0
    while size < most_shared and all(turns[size] == first[size] for turns in filled):
        size += 1
    return first[:size], [turns[size:] for turns in conversations]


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
        if name in ("prompt", "chosen", "rejected", "messages") or not is_filled(value):
            continue
        if not _looks_like_prompt(normal(str(name)), value):
            continue
        is_in_completions = bool(implicit_prompt) and str(value).strip() in str(row["chosen"])
        if not is_in_completions:
            raise UserError(
                f"has no `prompt`. If `{name}` is it, give the source rename: {{{name}: prompt}}; "
                f"if not, rename: {{{name}: null}}."
            )


def _looks_like_prompt(name: str, value: Any) -> bool:
    words = set(name.split("_"))
    if words & {"unused", "system", "id", "chosen", "rejected"}:
        return False
    if name in PROMPT_LIKE:
        return isinstance(value, list | str)
    if isinstance(value, list):
        return all(isinstance(item, dict) and ("role" in item or "from" in item) for item in value)
    if isinstance(value, str):
        return bool(words & {"prompt", "question", "instruction"}) or holds_conversation(value)
    return False
