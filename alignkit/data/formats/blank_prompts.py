"""Leave out rows whose prompt is missing, in a source whose other rows have one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from alignkit.core.errors import UserError
from alignkit.data.conversation import user_turns
from alignkit.data.formats.columns import is_blank
from alignkit.data.formats.parsing import parse_row
from alignkit.data.formats.threads import Converted

#: If none of this many first rows has a prompt, the source is taken to have none, as pairs of whole texts do.
_ROWS_LOOKED_AT = 1000


def without_blank_prompts(items: Iterable[Converted]) -> Iterator[Converted]:
    remaining = iter(items)
    first_items: list[Converted] = []
    has_prompts = False
    for item in remaining:
        first_items.append(item)
        has_prompts = item.reason is None and _has_prompt_column(item)
        if has_prompts or len(first_items) >= _ROWS_LOOKED_AT:
            break
    for item in chain(first_items, remaining):
        if has_prompts and item.reason is None and _lacks_prompt(item):
            yield replace(item, reason="empty_prompt")
        else:
            yield item


def _has_prompt_column(item: Converted) -> bool:
    prompt = item.row.get("prompt")
    return bool(prompt) if isinstance(prompt, list) else not is_blank(prompt)


def _lacks_prompt(item: Converted) -> bool:
    """Whether the row has completions, and no prompt either in its column or at their shared start."""
    if _has_prompt_column(item):
        return False
    try:
        example = parse_row(item.row, ["preference", "ranking", "prompt_completion", "messages", "text"])
    except UserError:
        return False  # whoever reads the row reports that
    if example.format in ("messages", "text"):
        return False
    conversations = [answer for answer in example.answers if isinstance(answer, list)]
    asked = [text for content in (example.prompt, *conversations) for text in user_turns(content)]
    return not any(map(str.strip, asked))
