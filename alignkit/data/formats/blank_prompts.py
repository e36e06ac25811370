"""Leave out rows whose prompt is missing, in a source whose other rows have one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from alignkit.core.errors import UserError
from alignkit.data.conversation import user_turns
from alignkit.data.formats.parsing import parse_row
from alignkit.data.formats.threads import Converted
from alignkit.data.formats.values import is_filled


def without_blank_prompts(items: Iterable[Converted], look_ahead: int) -> Iterator[Converted]:
    """The rows, with the reason `empty_prompt` on those that lack a prompt, if one of the first rows has one.

    If none of the first `look_ahead` rows has a prompt, the source is taken to have none, as pairs of whole texts do.
    """
    remaining = iter(items)
    first_items: list[Converted] = []
    has_prompts = False
    for item in remaining:
        first_items.append(item)
        has_prompts = item.reason is None and _has_prompt_column(item)
        if has_prompts or len(first_items) >= look_ahead:
            break
    for item in chain(first_items, remaining):
        if has_prompts and item.reason is None and _lacks_prompt(item):
            yield replace(item, reason="empty_prompt")
        else:
            yield item


def _has_prompt_column(item: Converted) -> bool:
    return is_filled(item.row.get("prompt"))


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
    user_texts = user_turns(example.prompt)
    for completion in example.answers:
        if isinstance(completion, list):
            user_texts += user_turns(completion)
    return not any(text.strip() for text in user_texts)
