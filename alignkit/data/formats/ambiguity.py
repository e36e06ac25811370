"""Refuse rows that can be read in two ways: columns that differ only in spelling, and scores on two scales."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.formats.columns import KNOWN_STEMS, SUFFIX, Row, is_percentage, normal, number
from alignkit.data.reading.cells import structured

#: Found in the name of every column that a dataset format may read.
_MAY_BE_READ = re.compile("|".join([*KNOWN_STEMS, "system", "context", "history"]))
#: Columns whose values are compared with each other within a row. The group is what they have in common.
_COMPARED_SCORE = re.compile(rf"(?:chosen_|rejected_)?(score|rating)(?:s|_chosen|_rejected|{SUFFIX})?")


class ScoreScale:
    """Checks that scores which are compared with each other do not mix `90%` with `80`.

    A percentage is read as a share, so it would lose to any number above 1. Shares such as `0.8` may stand beside it.
    """

    def __init__(self) -> None:
        self._percentage: Any = None
        self._above_one: Any = None

    def add(self, value: Any, column: str, origin: str) -> None:
        """Take note of one more score, and raise a UserError if it does not go with the earlier ones."""
        try:
            score = number(value, column)
        except UserError:
            return  # whoever needs the score reports that
        if is_percentage(value):
            self._percentage = value
        elif abs(score) > 1:
            self._above_one = value
        if self._percentage is not None and self._above_one is not None:
            raise UserError(
                f"{origin}: `{column}` mixes percentages, such as {self._percentage!s:.20}, with plain numbers, such "
                f"as {self._above_one!s:.20}. Write all of the scores with a percent sign, or none."
            )


def require_unambiguous(row: Row, origin: str, mapped: Collection[str] = ()) -> None:
    """Refuse a row with both `Prompt` and `prompt`, or whose scores mix percentages with plain numbers.

    `mapped` holds the normal spellings of the columns that the source maps, of which the user has said which is meant.
    """
    names = tuple(row)
    for first, second in _alike_columns(names):
        if normal(first) not in mapped and row[first] != row[second]:
            raise UserError(
                f"{origin}: `{first}` and `{second}` count as one column name, but hold different values. Rename the "
                f"one that is not meant, in the file or in the source: rename: {{{first}: unused}}."
            )
    for columns in _compared_scores(names):
        if any("%" in str(row[column]) for column in columns):
            _require_one_scale(row, columns, origin)


def _require_one_scale(row: Row, columns: Iterable[str], origin: str) -> None:
    scale = ScoreScale()
    for column in columns:
        scores = [row[column]]
        with suppress(UserError):  # the cell holds one score
            scores = structured(row, column, list)
        for score in scores:
            scale.add(score, column, origin)


@lru_cache(maxsize=256)
def _alike_columns(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """The pairs of columns that have one normal spelling, and that a dataset format may read."""
    first_by_spelling: dict[str, str] = {}
    pairs = []
    for name in names:
        spelling = normal(name)
        first = first_by_spelling.setdefault(spelling, name)
        if first != name and _MAY_BE_READ.search(spelling):
            pairs.append((first, name))
    return pairs


@lru_cache(maxsize=256)
def _compared_scores(names: tuple[str, ...]) -> list[list[str]]:
    """The groups of columns whose scores are compared within a row, such as `score_a` and `score_b`."""
    groups = defaultdict(list)
    for name in names:
        if match := _COMPARED_SCORE.fullmatch(normal(name)):
            groups[match[1]].append(name)
    return list(groups.values())
