"""Read tool calls and tool definitions, in the spellings of OpenAI, Anthropic, transformers and ShareGPT."""

from collections.abc import Mapping
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.conversation import ToolCall
from alignkit.data.formats.columns import is_blank
from alignkit.data.reading.cells import structured

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
#: Keys of a call that are read into fields, or that say nothing: `index` numbers the calls of a streamed reply.
_CALL_KEYS = frozenset({"id", "call_id", "type", "function", "name", "index", *_ARGUMENT_KEYS})


def read_tool_calls(value: Any, key: str) -> list[ToolCall]:
    """The calls in `value`, which is one call or a list of them, perhaps as JSON text. `key` names it in errors."""
    if is_blank(value):
        return []
    if isinstance(value, str):
        kind = list if value.lstrip().startswith("[") else dict
        value = structured({key: value}, key, kind)
    calls = value if isinstance(value, list) else [value]
    return [_read_call(call, key) for call in calls]


def _read_call(call: Any, key: str) -> ToolCall:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UserError(f"a call in `{key}` needs a function's `name` and `arguments`, but is {call!r:.80}.")
    arguments = next((function[name] for name in _ARGUMENT_KEYS if name in function), None)
    call_id = call.get("id") or call.get("call_id")
    extra = {name: value for name, value in {**function, **call}.items() if name not in _CALL_KEYS}
    return ToolCall(function["name"], _read_arguments(arguments), None if call_id is None else str(call_id), extra)


def _read_arguments(arguments: Any) -> dict[str, Any]:
    """OpenAI writes the arguments as JSON text, and some exports encode that text once more."""
    if is_blank(arguments):
        return {}
    if isinstance(arguments, str) and arguments.lstrip().startswith('"'):
        arguments = structured({"arguments": arguments}, "arguments", str)
    decoded: dict[str, Any] = structured({"arguments": arguments}, "arguments", dict)
    return decoded


def read_tools(row: Mapping[str, Any], column: str) -> list[Any]:
    """The row's tool definitions, each as `{"type": "function", "function": ...}`."""
    if is_blank(row.get(column)):
        return []
    return [_wrapped(tool) for tool in structured(row, column, list)]


def _wrapped(tool: Any) -> Any:
    is_bare_function = isinstance(tool, Mapping) and "name" in tool and "function" not in tool
    if not is_bare_function:
        return tool
    function = {}
    for key, value in tool.items():
        if key == "input_schema":
            function["parameters"] = value
        elif (key, value) != ("type", "function"):
            function[key] = value
    return {"type": "function", "function": function}
