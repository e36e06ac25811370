"""Lists and mappings that a table's cell holds as text: JSON, or the way that Python and numpy print them.

pandas writes a list into a CSV as Python prints it, `[{'role': 'user'}, {'role': 'assistant'}]`. After
`Dataset.to_pandas()` the list is a numpy array, which has no commas between its items, shows inner lists as
`array([...], dtype=object)`, and gives every message the keys of all others, with the value None.
"""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from alignkit.core.errors import UserError

MAX_NESTING = 64

#: Values of `role` or `from` that tell a message from other JSON with such a key.
_SPEAKERS = frozenset(
    {"system", "developer", "user", "assistant", "tool", "function", "model", "bot"}
    | {"human", "gpt", "function_call", "observation"}
)
_OPENS_A_MAPPING = re.compile(r"""\s*(?:array\()?\[?\s*\{\s*["']""")
_OPENS_A_LIST_OF_MESSAGES = re.compile(r"""\s*(?:array\()?\[\s*\{\s*["'](?:role|content)["']\s*:""")
_NAMES_A_SPEAKER = re.compile(rf"""["'](?:role|from)["']\s*:\s*["'](?:{"|".join(_SPEAKERS)})["']""", re.IGNORECASE)

_TOKEN = re.compile(
    r"""
      (?P<string>   '(?:[^'\\]++|\\.)*+' | "(?:[^"\\]++|\\.)*+" )
    | (?P<skipped>  [\s,]++ | dtype=(?:\w++|'[^']*+') | shape=\([\d, ]*+\) )
    | (?P<wrapper>  (?:array|np\.\w++)\( )
    | (?P<opening>  [\[{(] )
    | (?P<closing>  [\]})] )
    | (?P<colon>    : )
    | (?P<ellipsis> \.\.\. )
    | (?P<word>     [\w.+-]++ )
    | (?P<other>    . )
    """,
    re.VERBOSE | re.DOTALL,
)
_CONSTANTS = {"None": None, "True": True, "False": False, "np.True_": True, "np.False_": False}
_CLOSING = {"[": "]", "{": "}", "(": ")"}
_COLON = object()


class _Refused(ValueError):
    """The text is well formed, but cannot be used. The message goes on from the column's name."""


def structured(row: Mapping[str, Any], column: str, container: type) -> Any:
    """The column's value as a `container`, which is list or dict. A missing or empty cell gives an empty one."""
    value = row.get(column) or container()
    if isinstance(value, str):
        try:
            value = _parse(value)
        except _Refused as error:
            raise UserError(f"`{column}` {error}") from None
        except ValueError:
            pass  # it stays text, and is refused below
    if not isinstance(value, container):
        expected = "array" if container is list else "object"
        raise UserError(f"`{column}` should be a JSON {expected}, not {value!r:.60}.")
    return value


def holds_conversation(text: str) -> bool:
    """Whether the text is a written-out list of messages, or one message, rather than a completion that is JSON.

    A conversation that is cut off or too deep counts too, so that it is refused and not trained as text.
    """
    if not _OPENS_A_MAPPING.match(text):
        return False
    try:
        value = _parse(text)
    except _Refused:
        return bool(_OPENS_A_LIST_OF_MESSAGES.match(text) or _NAMES_A_SPEAKER.search(text))
    except ValueError:
        is_list = not text.lstrip().startswith("{")
        return is_list and bool(_OPENS_A_LIST_OF_MESSAGES.match(text) or _NAMES_A_SPEAKER.search(text))
    if isinstance(value, dict):
        return _has_known_speaker(value) and bool({"content", "value", "tool_calls"} & value.keys())
    mappings = [item for item in value if isinstance(item, dict)]
    return any(_has_known_speaker(item) or {"role", "content"} <= item.keys() for item in mappings)


def _has_known_speaker(mapping: Mapping[str, Any]) -> bool:
    speaker = mapping.get("role") or mapping.get("from")
    return isinstance(speaker, str) and speaker.strip().lower() in _SPEAKERS


def extent(value: Any) -> tuple[int, int]:
    """The characters in all texts of a value, and the levels that it nests, counted up to one past the limit."""
    characters = 0
    depth = 0
    containers = [value] if isinstance(value, dict | list) else []
    while containers and depth <= MAX_NESTING:
        depth += 1
        inner = []
        for container in containers:
            for item in container.values() if isinstance(container, dict) else container:
                if isinstance(item, str):
                    characters += len(item)
                elif isinstance(item, dict | list):
                    inner.append(item)
        containers = inner
    return characters, depth


def _too_deep() -> _Refused:
    return _Refused(f"may nest {MAX_NESTING} levels at most. Flatten it, or remove the row.")


def _parse(text: str) -> Any:
    """Read JSON, or else a printed Python value. Raises ValueError if the text is neither."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep() from None
    except ValueError:
        value = _parse_printed(text)
    _, depth = extent(value)
    if depth > MAX_NESTING:
        raise _too_deep()
    return value


def _parse_printed(text: str) -> Any:
    """Python's own parser cannot do this: it would join the items of numpy's `['a' 'b']` into one."""
    outermost: list[Any] = []
    # Each bracket that is still open, with the items that have been read inside it.
    stack: list[tuple[str, list[Any]]] = [("", outermost)]
    for token in _TOKEN.finditer(text):
        token_type = token.lastgroup
        opening, items = stack[-1]
        if token_type in ("opening", "wrapper"):
            if len(stack) > 2 * MAX_NESTING:  # `array([` takes two brackets for one level
                raise _too_deep()
            stack.append((token[0], []))
        elif token_type == "closing" and token[0] == _CLOSING.get(opening[-1:]):
            stack.pop()
            stack[-1][1].append(_container(opening, items))
        elif token_type == "string":
            items.append(_string(token[0]))
        elif token_type == "word":
            items.append(_number_or_constant(token[0]))
        elif token_type == "colon" and opening == "{":
            items.append(_COLON)
        elif token_type == "ellipsis":
            raise _Refused("has `...` in place of some items, as numpy prints a long list. Save the rows as JSONL.")
        elif token_type != "skipped":
            raise ValueError(f"unexpected {token[0]}")
    if len(stack) > 1 or len(outermost) != 1:
        raise ValueError("not one whole value")
    return outermost[0]


def _container(opening: str, items: list[Any]) -> Any:
    """The value of a pair of brackets. A tuple becomes a list, and a wrapper such as `array(` its content."""
    if opening in ("[", "("):
        return items
    if opening != "{":
        (content,) = items
        return content
    mapping = {}
    for key, colon, value in zip(items[0::3], items[1::3], items[2::3], strict=True):
        if not isinstance(key, str) or colon is not _COLON or value is _COLON:
            raise ValueError("not a mapping with text keys")
        is_filler = value is None and key != "content"  # a turn without content is an empty turn
        if not is_filler:
            mapping[key] = value
    return mapping


def _string(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):  # about an unknown escape, which stays as it is
            return str(ast.literal_eval(literal))
    except SyntaxError:
        raise ValueError("not a Python string") from None


def _number_or_constant(word: str) -> Any:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    try:
        return int(word)
    except ValueError:
        return float(word)
