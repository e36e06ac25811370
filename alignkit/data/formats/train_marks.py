"""The keys, such as `weight: 0`, with which other toolkits say whether a turn is trained."""

from collections.abc import Iterable, Mapping
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.formats.columns import is_blank

#: torchtune's key, which is true for a turn that is not trained.
_MASK_KEY = "masked"
#: OpenAI's key, Axolotl's two, LLaMA-Factory's, ms-swift's and torchtune's.
MARK_KEYS = ("weight", "train", "training", "loss_weight", "loss", _MASK_KEY)
#: Axolotl's keys that train some characters of a turn and not others.
_DETAIL_KEYS = ("train_detail", "training_detail")
_TRUTH_VALUES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


def read_train_mark(fields: Mapping[str, Any], column: str) -> bool | None:
    """Whether a message or content part of `column` is marked to be trained, or None if it has no mark."""
    for key in _DETAIL_KEYS:
        if fields.get(key):
            raise UserError(
                f"a message in `{column}` has `{key}`, but a turn is trained whole or not at all. Remove the key, "
                "or end the prompt with the part that is context and give the rest as `completion`."
            )
    marks = set()
    for key in MARK_KEYS:
        value = fields.get(key)
        if is_blank(value):
            continue
        is_true = _TRUTH_VALUES.get(str(value).strip().lower())
        if is_true is None:
            raise UserError(f"a message in `{column}` has `{key}` {value!r:.40}. It should be 0 or 1.")
        marks.add(not is_true if key == _MASK_KEY else is_true)
    if len(marks) > 1:
        raise UserError(f"a message in `{column}` is marked both to be trained and not to be. Keep one mark.")
    return marks.pop() if marks else None


def mark_of_turn(marks_of_parts: Iterable[bool | None], column: str) -> bool | None:
    """The mark of a turn that has several parts. A mark on one part holds for the whole turn."""
    marks = {mark for mark in marks_of_parts if mark is not None}
    if len(marks) > 1:
        raise UserError(f"a message in `{column}` trains some of its parts and not others. Mark the turn as a whole.")
    return marks.pop() if marks else None
