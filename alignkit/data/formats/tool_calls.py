"""Read tool calls and tool definitions, in the spellings of OpenAI, Anthropic, transformers, LangChain and ShareGPT."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.conversation import Message, ToolCall
from alignkit.data.formats.columns import is_blank, normal
from alignkit.data.formats.values import is_filled
from alignkit.data.reading.cells import structured

#: The columns that may hold tool definitions. `functions` is OpenAI's earlier name.
TOOL_COLUMNS = ("tools", "functions")

_ARGUMENT_KEYS = ("arguments", "parameters", "params", "args", "kwargs", "input", "inputs", "tool_input")
_ID_KEYS = ("id", "call_id")
#: Keys of a call that are read into fields, or that say nothing: `index` numbers the calls of a streamed reply.
_KNOWN_KEYS = frozenset({"type", "function", "name", "index", *_ID_KEYS, *_ARGUMENT_KEYS})


def read_tool_calls(value: Any, key: str) -> list[ToolCall]:
    """The calls in `value`, which is one call or a list of them, perhaps as JSON text. `key` names it in errors.

    Arguments that are not a JSON object are kept as text. `refuse_malformed_arguments` checks for those.
    """
    if is_blank(value):
        return []
    if isinstance(value, str):
        container = list if value.lstrip().startswith("[") else dict
        value = structured({key: value}, key, container)
    calls = value if isinstance(value, list) else [value]
    return [_read_call(call, key) for call in calls]


def _read_call(call: Any, key: str) -> ToolCall:
    entries = _entries_of(call)
    names = _values_under(entries, ("name", "function"))
    if not names or not isinstance(names[0], str):
        raise UserError(f"a call in `{key}` needs a function's `name` and `arguments`, but is {call!r:.80}.")
    ids = _values_under(entries, _ID_KEYS)
    call_id = str(ids[0]) if ids else None
    extra = {name: value for name, value in entries if normal(name) not in _KNOWN_KEYS and is_filled(value)}

    has_argument_key = any(normal(name) in _ARGUMENT_KEYS for name, _ in entries)
    for name, value in extra.items():
        if isinstance(value, Mapping) and not has_argument_key:
            raise UserError(
                f"a call in `{key}` has no `arguments`, but has `{name:.40}`. If that holds them, name it "
                "`arguments`. If not, add `arguments: {}`."
            )
    return ToolCall(names[0], _arguments_in(entries, key), call_id, extra)


def _entries_of(call: Any) -> list[tuple[str, Any]]:
    """The keys and values of a call, after those of its `function`. Exports differ in which of the two has what."""
    if not isinstance(call, Mapping):
        return []
    inner: list[tuple[str, Any]] = []
    outer: list[tuple[str, Any]] = []
    for name, value in call.items():
        if normal(str(name)) == "function" and isinstance(value, Mapping):
            inner += [(str(inner_name), inner_value) for inner_name, inner_value in value.items()]
        else:
            outer.append((str(name), value))
    return inner + outer


def _values_under(entries: Sequence[tuple[str, Any]], keys: Sequence[str]) -> list[Any]:
    """The filled values under any spelling of `keys`, in the order of `keys`."""
    values = []
    for key in keys:
        values += [value for name, value in entries if normal(name) == key and is_filled(value)]
    return values


def _arguments_in(entries: Sequence[tuple[str, Any]], key: str) -> dict[str, Any] | str:
    decoded = map(_decode_arguments, _values_under(entries, _ARGUMENT_KEYS))
    candidates = [arguments for arguments in decoded if arguments]
    if not candidates:
        return {}
    if any(arguments != candidates[0] for arguments in candidates):
        raise UserError(f"a call in `{key}` has different arguments under two keys. Keep only `arguments`.")
    return candidates[0]


def _decode_arguments(arguments: Any) -> dict[str, Any] | str:
    """OpenAI writes the arguments as JSON text, and some exports encode that text once more."""
    try:
        if isinstance(arguments, str) and arguments.lstrip().startswith('"'):
            arguments = structured({"arguments": arguments}, "arguments", str)
        decoded: dict[str, Any] = structured({"arguments": arguments}, "arguments", dict)
    except UserError:
        if isinstance(arguments, str):
            return arguments
        return json.dumps(arguments, ensure_ascii=False, default=str)
    return decoded


def refuse_malformed_arguments(messages: Iterable[Message]) -> None:
    """Refuse a trained turn with a call whose arguments are not a JSON object."""
    for message in messages:
        if not message.is_trained:
            continue
        for call in message.tool_calls:
            if isinstance(call.arguments, str):
                structured({"arguments": call.arguments}, "arguments", dict)  # raises, and names the cause


def join_calls(calls: Sequence[ToolCall], further_calls: Sequence[ToolCall], column: str) -> list[ToolCall]:
    """The calls that one message gives in two places, each once.

    LangChain lists every call both in `tool_calls` and as a `tool_use` part.
    """
    joined = list(calls)
    unmatched = list(range(len(calls)))
    for call in further_calls:
        index = next((index for index in unmatched if _is_same_call(calls[index], call)), None)
        if index is None:
            joined.append(call)
            continue
        unmatched.remove(index)
        duplicate = calls[index]
        # One of the two may have no arguments, as in a reply that was streamed.
        arguments_differ = duplicate.arguments and call.arguments and duplicate.arguments != call.arguments
        if duplicate.name != call.name or arguments_differ:
            raise UserError(f"a message in `{column}` has two different calls with the id {call.id!r:.40}. Keep one.")
        joined[index] = ToolCall(
            duplicate.name,
            duplicate.arguments or call.arguments,
            duplicate.id or call.id,
            {**call.extra, **duplicate.extra},
        )
    return joined


def _is_same_call(first: ToolCall, second: ToolCall) -> bool:
    if first.id is not None and second.id is not None:
        return first.id == second.id
    return first.name == second.name and first.arguments == second.arguments


def with_replies_in_call_order(conversation: Sequence[Message]) -> list[Message]:
    """Sort the replies to parallel calls as the calls are sorted. Most chat templates pair them by position alone."""
    ordered = list(conversation)
    for index, message in enumerate(conversation):
        if len(message.tool_calls) < 2:
            continue
        start = end = index + 1
        while end < len(conversation) and conversation[end].role == "tool":
            end += 1
        replies = conversation[start:end]
        positions = [_position_of_call(reply, message.tool_calls) for reply in replies]
        # Replies that name no call take the positions that are left, in their own order.
        free_positions = (position for position in count() if position not in positions)
        sort_keys = [next(free_positions) if position is None else position for position in positions]
        order = sorted(range(len(replies)), key=sort_keys.__getitem__)
        ordered[start:end] = [replies[reply_index] for reply_index in order]
    return ordered


def _position_of_call(reply: Message, calls: Sequence[ToolCall]) -> int | None:
    """The index of the one call that the reply names by its id, or else by its function."""
    matches = [index for index, call in enumerate(calls) if call.id is not None and call.id == reply.tool_call_id]
    if not matches:
        matches = [index for index, call in enumerate(calls) if call.name == reply.tool_name]
    return matches[0] if len(matches) == 1 else None


def read_tools(row: Mapping[str, Any], column: str) -> list[Any]:
    """The row's tool definitions, each as `{"type": "function", "function": ...}`."""
    if is_blank(row.get(column)):
        return []
    return [_wrapped(tool) for tool in structured(row, column, list)]


def holds_tools(row: Mapping[str, Any], column: str) -> bool:
    """Whether the column is a list of tool definitions, and not source code or a list of names, say."""
    try:
        tools = read_tools(row, column)
    except UserError:
        return False
    return bool(tools) and all(map(_is_definition, tools))


def _is_definition(tool: Any) -> bool:
    if not isinstance(tool, Mapping) or not isinstance(tool.get("function"), Mapping):
        return False
    keys = set(tool["function"])
    return keys == {"name"} or bool(keys & {"description", "parameters"})


def _wrapped(tool: Any) -> Any:
    is_bare_function = isinstance(tool, Mapping) and "name" in tool and "function" not in tool
    if not is_bare_function:
        return tool
    function = {}
    for key, value in tool.items():
        if key == "input_schema":  # Anthropic's name
            function["parameters"] = value
        elif (key, value) != ("type", "function"):
            function[key] = value
    return {"type": "function", "function": function}
