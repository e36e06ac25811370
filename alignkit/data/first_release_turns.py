"""Find out whether release 0.1.0 read other turns from a row than this release does.

This is a part of `first_release`, and can be deleted with it.
"""

from collections.abc import Sequence
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.conversation import Message, as_turns
from alignkit.data.formats.column_use import ColumnUse
from alignkit.data.formats.columns import Row, normal
from alignkit.data.formats.messages import ROLES, read_content, read_messages
from alignkit.data.formats.parsing import Example, read_completions
from alignkit.data.formats.system_prompts import SYSTEM_COLUMNS, opens_with_system_prompt, read_system_prompt
from alignkit.data.formats.values import as_text
from alignkit.data.reading.cells import holds_conversation, structured

#: Formats in which release 0.1.0 made a conversation of any plain `prompt` beside a `system` column.
_FORMATS_THAT_ADDED_SYSTEM = {"scored", "rated", "votes", "thumbs", "label_studio", "argilla"}


def has_other_turns(row: Row, example: Example, column_use: ColumnUse, uses_completions: bool) -> bool:
    """Whether release 0.1.0 read other turns from `row`, which is `example` today.

    `column_use` is that of the row's source, and has seen the row.
    """
    columns = list(example.columns & {"prompt", "messages", "completion", "chosen", "rejected"})
    if "conversations" in column_use.converted:
        columns.append("conversations")
    if any(_column_has_other_turns(row.get(column), column) for column in columns):
        return True
    return _has_other_system_turn(row, example, column_use) or _has_other_prompt(row, example, uses_completions)


def _column_has_other_turns(value: Any, column: str) -> bool:
    """Release 0.1.0 kept the order of tools' replies, and only the `text` of a content part."""
    if isinstance(value, str):
        if not holds_conversation(value):
            return False
        if value.lstrip().startswith("{"):
            return column == "prompt"  # it took one written-out message for plain text
    elif not isinstance(value, list):
        return False
    stored = structured({column: value}, column, list)
    turns = read_messages(stored, column)
    try:
        return len(stored) != len(turns) or not all(map(_was_read_as, stored, turns))
    except UserError:
        return True


def _was_read_as(stored: Row, turn: Message) -> bool:
    speaker = normal(str(stored.get("role") or stored.get("from")))
    content = stored.get("content", stored.get("value"))
    if speaker == "function_call":
        is_list = str(content).lstrip().startswith("[")
        calls = structured({speaker: content}, speaker, list if is_list else dict)
        arguments = [call.get("arguments") or {} for call in (calls if is_list else [calls])]
        return arguments == [call.arguments for call in turn.tool_calls]
    if isinstance(content, list):
        content = "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return ROLES.get(speaker) == turn.role and as_text(content, "content") == turn.content


def _has_other_system_turn(row: Row, example: Example, column_use: ColumnUse) -> bool:
    """Release 0.1.0's converters knew only the column `system`, and always added it."""
    if column_use.first_prompt_made_turn:
        return True
    filled = {normal(str(name)) for name in column_use.filled}
    system_columns = filled.intersection(SYSTEM_COLUMNS, column_use.converted)
    if system_columns - {"system"}:
        return True
    if isinstance(example.prompt, str):
        return "system" in filled and bool(column_use.converted_formats & _FORMATS_THAT_ADDED_SYSTEM)
    system = read_system_prompt(row)
    if system is None or "conversations" not in column_use.converted:
        return False
    return opens_with_system_prompt(read_messages(row.get("conversations"), "conversations"), system.text)


def _has_other_prompt(row: Row, example: Example, uses_completions: bool) -> bool:
    """Release 0.1.0 took a conversation's prompt off a completion only if that started with the whole of it."""
    if "prompt" not in example.columns or not example.answers or not isinstance(example.prompt, list):
        return False
    prompt = read_content(row.get("prompt"), "prompt")
    if isinstance(prompt, str):
        return False
    if not uses_completions:
        return _texts(prompt) != _texts(example.prompt)
    for stored, completion in zip(read_completions(row, example.format), example.answers, strict=True):
        before = as_turns(stored, "assistant")
        if before[: len(prompt)] != prompt:
            before = prompt + before
        if _texts(before) != _texts(example.prompt + as_turns(completion, "assistant")):
            return True
    return False


def _texts(turns: Sequence[Message]) -> list[tuple[str, str]]:
    return [(turn.role, turn.text) for turn in turns]
