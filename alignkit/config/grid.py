"""A sweep's grid: every combination of the overrides whose value is a list, each with its recipe and its name."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path, PurePath
from typing import Any

from alignkit.config.fields import IN_MEMORY
from alignkit.config.locations import anchor_paths
from alignkit.config.recipes import Overrides, apply_overrides, parse_overrides
from alignkit.core.errors import UserError

MAX_RUNS = 256
#: The most characters of one value in a run's name, and of the whole name.
MAX_VALUE_CHARACTERS = 40
MAX_NAME_CHARACTERS = 120
#: Keys that say how a model is measured or where results go. All runs of a sweep share their values.
SHARED_KEYS = re.compile(r"(stages\.[^.]+\.)*(eval|data\.eval|hub|train\.report_to)(\..+)?")
#: Last parts of a key that say less than the part before them, as in `model.name`.
GENERIC_ENDINGS = ("name", "path", "source")


@dataclass(frozen=True)
class Point:
    """One combination of a grid's values."""

    #: The value of each swept key, as JSON holds it.
    settings: dict[str, Any]
    #: The recipe with these values and all other overrides applied.
    recipe: dict[str, Any]
    #: A name for its folder, such as `beta-0.05_r-8`. Another point may have the same.
    name: str

    def __str__(self) -> str:
        return " ".join(f"{key}={value!s:.80}" for key, value in self.settings.items())


class Grid:
    """The overrides of a sweep. A list always holds the values to try, and any other value applies to all runs."""

    def __init__(self, overrides: Overrides) -> None:
        #: The values of every key, in the order in which the keys were given. A plain override has one.
        self._choices: dict[str, list[Any]] = {}
        listed_keys = []
        for key, value in parse_overrides(overrides):
            is_list = isinstance(value, list | tuple)
            choices = list(value) if is_list else [value]
            self._check_key(key, choices)
            self._choices.pop(key, None)  # of two plain overrides, the later one counts
            self._choices[key] = choices
            if is_list and not SHARED_KEYS.fullmatch(key):
                listed_keys.append(key)

        size = math.prod(map(len, self._choices.values()))
        if size > MAX_RUNS:
            raise UserError(f"The grid has {size:,} runs, and a sweep may have {MAX_RUNS}. List fewer values.")
        if not listed_keys:
            raise UserError("There is nothing to sweep. List a key's values, in quotes: 'method.beta=[0.05,0.1]'.")
        #: The keys whose values differ between the runs.
        self.varied_keys = [key for key, choices in self._choices.items() if len(choices) > 1]
        #: The keys whose list holds no lists, so that it may have been meant as one value.
        self.flat_keys = [key for key in listed_keys if not any(isinstance(item, list) for item in self._choices[key])]
        self._shown_keys = self.varied_keys or listed_keys

    def points(self, recipe: Mapping[str, Any]) -> list[Point]:
        """Every combination, applied to a recipe that has been read. The last key's value changes fastest."""
        labels = _key_labels(self._shown_keys)
        points: list[Point] = []
        for combination in product(*self._choices.values()):
            overrides = dict(zip(self._choices, combination, strict=True))
            settings = {key: _as_json(overrides[key]) for key in self._shown_keys}
            name = "_".join(f"{labels[key]}-{self._value_label(key, value)}" for key, value in settings.items())
            point = Point(settings, _applied(recipe, overrides), _safe(name)[:MAX_NAME_CHARACTERS].rstrip("._-"))
            if same := next((other for other in points if other.recipe == point.recipe), None):
                raise UserError(
                    f"`{same}` and `{point}` give the same recipe. List each value once, and put a key such as "
                    "`method` before the keys inside it."
                )
            points.append(point)
        return points

    def with_whole_list(self, recipe: Mapping[str, Any], key: str) -> dict[str, Any]:
        """The first point's recipe, but with the list of `key` as one value, as `alignkit train` would read it."""
        overrides = {name: choices[0] for name, choices in self._choices.items()}
        return _applied(recipe, overrides | {key: self._choices[key]})

    def _check_key(self, key: str, choices: Sequence[Any]) -> None:
        if key == "output_dir":
            raise UserError("output_dir: a sweep chooses the folders of its runs. Name their parent with --out.")
        if not choices:
            raise UserError(f"{key}: the list has no values to try. For an empty list in every run, write [[]].")
        if key in self._choices and max(len(choices), len(self._choices[key])) > 1:
            raise UserError(f"{key} is given twice. Put all its values in one list.")
        if len(choices) > 1 and SHARED_KEYS.fullmatch(key):
            raise UserError(
                f"{key}: a list holds the values to try, and this key does not change what is trained. To give every "
                f"run the whole list, double its brackets: '{key}=[[A,B]]'."
            )

    def _value_label(self, key: str, value: Any) -> str:
        """A value in a run's name. A path or a Hub id is named by its last part, if that tells it from the others."""
        label = _label(value, shorten_paths=True)
        labels = [_label(_as_json(choice), shorten_paths=True) for choice in self._choices[key]]
        if labels.count(label) > 1:
            return _safe(_label(value, shorten_paths=False))[-MAX_VALUE_CHARACTERS:].lstrip("._-")
        return _safe(label)[:MAX_VALUE_CHARACTERS]


def list_advice(key: str) -> str:
    """How to write the values of an option that takes a list."""
    return (
        f"In a sweep, the outer list holds the values to try. Write '{key}=[[A,B]]' to give every run the list [A,B], "
        f"or '{key}=[[A],[B]]' to compare two lists."
    )


def _applied(recipe: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = anchor_paths(apply_overrides(recipe, overrides), Path())
    return values


def _as_json(value: Any) -> Any:
    """A value as JSON holds it. A function or a class stands there by its name."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, os.PathLike):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(value, "__name__", IN_MEMORY)


def _key_labels(keys: Sequence[str]) -> dict[str, str]:
    """Name each key by its last part, or by as many parts as tell it from the other keys."""
    parts_by_key = {}
    for key in keys:
        parts = key.split(".")
        if len(parts) > 1 and parts[-1] in GENERIC_ENDINGS:
            parts.pop()
        parts_by_key[key] = parts

    labels = {}
    for key, parts in parts_by_key.items():
        others = [other_parts for other_key, other_parts in parts_by_key.items() if other_key != key]
        size = 2 if parts[-1].isdigit() else 1
        while size < len(parts) and any(other[-size:] == parts[-size:] for other in others):
            size += 1
        labels[key] = ".".join(parts[-size:])
    return labels


def _label(value: Any, shorten_paths: bool) -> str:
    if isinstance(value, Mapping):
        entries = []
        for key, item in value.items():
            prefix = "" if key in GENERIC_ENDINGS else f"{key}-"
            entries.append(prefix + _label(item, shorten_paths))
        return "+".join(entries) or "default"
    if isinstance(value, list):
        return "+".join(_label(item, shorten_paths) for item in value) or "none"
    if isinstance(value, str):
        return PurePath(value).name if shorten_paths else value
    return "null" if value is None else str(value).lower()


def _safe(text: str) -> str:
    """Text that needs no quotes in a shell, and can be neither a path nor a hidden file."""
    return re.sub(r"[^\w.+-]+", "-", text, flags=re.ASCII).lstrip(".")
