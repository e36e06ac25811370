"""Recognise TRL's row shapes by their columns, and bring them all to one form."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from alignkit.config.source import Shape
from alignkit.core.errors import UserError
from alignkit.data.columns import Row, number, thumb

Message = dict[str, Any]
#: Plain text, or a conversation.
Content = str | list[Message]

TURN_MARKER = "\n\nAssistant:"  # of transcripts in plain text
ROLES = ("system", "developer", "user", "assistant", "tool")
#: Columns that probably hold the prompt of a pair whose answers do not.
PROMPT_LIKE = ("prompt", "prompts", "question", "query", "instruction", "input", "context", "conversations", "history")
COLUMNS: dict[Shape, tuple[str, ...]] = {
    "ranking": ("prompt", "completions"),
    "preference": ("chosen", "rejected"),
    "unpaired": ("prompt", "completion", "label"),
    "prompt_completion": ("prompt", "completion"),
    "messages": ("messages",),
    "text": ("text",),
    "prompt": ("prompt",),
}
#: Where a prompt is taken from.
PROMPT_SHAPES: tuple[Shape, ...] = ("preference", "prompt", "messages", "text")


@dataclass(frozen=True)
class Example:
    """A row as text. The prompt and the answers are all plain, or all conversations."""

    shape: Shape
    prompt: Content
    answers: Sequence[Content]
    #: None if the row does not say which answers are better.
    scores: Sequence[float] | None = None
    #: `tools` and the row's `chat_template_kwargs`.
    template_arguments: dict[str, Any] = field(default_factory=dict)


def parse_row(row: Row, shapes: Sequence[Shape]) -> Example:
    """Read `row` as the first of `shapes` whose columns it has. Errors leave the row's place to the caller."""
    shape = _shape_of(row, shapes)
    prompt: Content = ""
    answers: list[Content] = []
    scores: list[float] | None = [1.0]
    if shape == "messages":
        prompt, answers = [], [_conversation(row["messages"] or [], "messages")]
    elif shape == "text":
        answers = [as_text(row["text"], "text")]
    elif shape == "prompt":
        prompt, scores = as_content(row["prompt"], "prompt"), []
    else:
        if shape == "preference":
            answers, scores = [as_content(row[name], name) for name in ("chosen", "rejected")], [1.0, 0.0]
        elif shape == "ranking":
            answers = [_text_or_turns(item, "completions") for item in structured(row, "completions", list)]
            scores = _scores(row, len(answers))
        else:
            answers = [as_content(row["completion"], "completion")]
            scores = [_label(row["label"])] if shape == "unpaired" else scores
        if shape == "preference" and row.get("prompt") is None:
            prompt, answers = _split_shared(answers)
            others = [name for name in row if name.lower() in PROMPT_LIKE and name != "prompt"]
            if others and (
                not prompt or (isinstance(prompt, str) and str(row[others[0]] or "").strip() not in str(row["chosen"]))
            ):
                raise UserError(
                    f"has no `prompt`. If `{others[0]}` is it, give the source rename: {{{others[0]}: prompt}}."
                )
        else:
            prompt, answers = _align(as_content(row["prompt"], "prompt"), answers)
    arguments = structured(row, "chat_template_kwargs", dict)
    if tools := structured(row, "tools", list):
        if isinstance(prompt, str) and shape != "text":
            raise UserError("has `tools`, which only a chat template can show. Give the row as a conversation.")
        arguments = arguments | {"tools": tools}
    return Example(shape, prompt, answers, scores, arguments)


def prompt_of(example: Example) -> Example:
    """What to generate from: a `text` whole, and `messages` without the assistant's closing turn."""
    if example.shape not in ("text", "messages"):
        return example
    (whole,) = example.answers
    answered = isinstance(whole, list) and whole and whole[-1]["role"] == "assistant"
    return replace(example, shape="prompt", prompt=whole[:-1] if answered else whole, answers=[], scores=[])


def last_turn_of(example: Example) -> Example:
    """A conversation as a prompt, with its last turn as the answer."""
    if example.shape != "messages":
        return example
    (whole,) = example.answers
    return replace(example, shape="prompt_completion", prompt=whole[:-1], answers=[whole[-1:]])


def text_of(content: Content) -> str:
    """What the assistant said, tool calls included."""
    if isinstance(content, str):
        return content
    return "".join(
        message["content"] + (json.dumps(message["tool_calls"]) if message.get("tool_calls") else "")
        for message in content
        if message["role"] == "assistant"
    )


def _shape_of(row: Row, shapes: Sequence[Shape]) -> Shape:
    fitting = [shape for shape in shapes if all(column in row for column in COLUMNS[shape])]
    if not fitting:
        wanted = "; or ".join(" + ".join(COLUMNS[shape]) for shape in shapes)
        raise UserError(
            f"has the columns {', '.join(map(str, row)) or '(none)'}, but needs {wanted}. "
            "Add what is missing, or map the names in the source: rename: {yours: ours}, or columns: {ours: yours}."
        )
    # A table that mixes shapes has nulls in the other shapes' columns. A null label is a fault, though.
    filled = (shape for shape in fitting if all(row[c] is not None or c == "label" for c in COLUMNS[shape]))
    return next(filled, fitting[0])


def as_content(value: Any, column: str) -> Content:
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", value):
        return _conversation(value, column)  # in a table's cell, where it must be JSON
    return _text_or_turns(value, column)


def _text_or_turns(value: Any, column: str) -> Content:
    if isinstance(value, dict):
        value = [value]
    return _conversation(value, column) if isinstance(value, list) else as_text(value, column)


def as_text(value: Any, column: str) -> str:
    if isinstance(value, bool | int | float):
        return "" if value != value else json.dumps(value)  # pandas gives NaN for a blank cell
    if value is not None and not isinstance(value, str):
        raise UserError(f"`{column}` should be text, not {value!r:.60}.")
    try:
        return (value or "").encode().decode()
    except UnicodeEncodeError:
        raise UserError(f"`{column}` holds half of a surrogate pair, as in a cut-off emoji. Remove it.") from None


def _conversation(value: Any, column: str) -> list[Message]:
    messages = []
    for message in structured({column: value}, column, list):
        if not isinstance(message, dict) or "role" not in message or not {"content", "tool_calls"} & set(message):
            raise UserError(f"a message in `{column}` needs `role` and `content`, but is {message!r:.80}.")
        if message["role"] not in ROLES:
            raise UserError(f"`{column}` has the unknown role {message['role']!r}. Use one of {', '.join(ROLES)}.")
        content = message.get("content")
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(as_text(part["text"], column) for part in content)
        messages.append(message | {"content": as_text(content, column)})
    return messages


def structured(row: Row, column: str, kind: type) -> Any:
    """A list or mapping, which tables hold as JSON text."""
    value = row.get(column) or kind()
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = row[column]
    if not isinstance(value, kind):
        raise UserError(f"`{column}` should be a JSON {'array' if kind is list else 'object'}, not {value!r:.60}.")
    return value


def _scores(row: Row, expected: int) -> list[float] | None:
    if row.get("scores") is None:
        return None
    scores = [number(score, "scores") for score in structured(row, "scores", list)]
    if len(scores) != expected:
        raise UserError(f"`scores` should be {expected} finite numbers, one a completion, not {row['scores']!r:.60}.")
    return scores


def _label(value: Any) -> float:
    label = thumb(value)
    if label is None:
        raise UserError(f"`label` should be true or false (or 1 or 0, up or down), not {value!r:.60}.")
    return label


def as_turns(content: Content, role: str) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _align(prompt: Content, answers: list[Content]) -> tuple[Content, list[Content]]:
    """Give an explicit prompt and its answers one form."""
    if all(isinstance(content, str) for content in (prompt, *answers)):
        return prompt, answers
    turns = [as_turns(answer, "assistant") for answer in answers]
    if any(answer and answer[0]["role"] in ("system", "developer", "user") for answer in turns):
        if isinstance(prompt, str):  # UltraFeedback: the answers are whole conversations, and `prompt` repeats a turn
            shared, rest = _split_shared([*turns])
            asked = any(message["role"] == "user" for answer in turns for message in answer)
            return shared if asked else [*as_turns(shared, "user"), *as_turns(prompt, "user")], rest
        return prompt, [answer[len(prompt) :] if answer[: len(prompt)] == prompt else answer for answer in turns]
    return as_turns(prompt, "user"), [*turns]


def _split_shared(answers: list[Content]) -> tuple[Content, list[Content]]:
    """Take the implicit prompt off the answers: their shared turns, or their shared whole words."""
    texts = [answer for answer in answers if isinstance(answer, str)]
    if len(texts) == len(answers):
        shared = commonprefix(texts)
        turn = shared.rfind(TURN_MARKER)
        size = turn + len(TURN_MARKER) if turn >= 0 else max(shared.rfind(" "), shared.rfind("\n"), 0)
        return shared[:size], [text[size:] for text in texts]
    turns = [as_turns(answer, "assistant") for answer in answers]
    whole = [answer for answer in turns if answer] or turns
    size = 0
    while all(size < len(answer) - 1 and answer[size] == whole[0][size] for answer in whole):
        size += 1
    return whole[0][:size], [answer[size:] for answer in turns]
