"""The settings in which the recipes of several runs differ, for reports and evaluations."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from alignkit.config.model import Model
from alignkit.config.options import Options
from alignkit.config.schema import Data
from alignkit.config.training import Train

#: A longer value, such as a chat template, is cut to this many characters.
MAX_CHARACTERS = 80
#: The sections whose defaults stand in for the keys that an earlier release did not store.
SECTIONS: dict[str, type[Options]] = {"model": Model, "data": Data, "train": Train}
#: The endings of options whose keys the user chooses. There, a key that only some runs have is a difference.
FREE_FORM = ("_kwargs", ".rename", ".columns", ".from_config")

#: For each dotted key, its value as text by the name of the run. A run that has no such option is left out.
Differences = dict[str, dict[str, str]]


def find_differences(recipes: Mapping[str, Mapping[str, Any]]) -> Differences:
    """Compare stored recipes, given by the names of their runs.

    An option that only some runs have, such as one method's, counts if those runs disagree about it.
    """
    completed = {name: _with_defaults(recipe) for name, recipe in recipes.items()}
    return dict(_compare("", completed))


def differences_of_files(texts: Mapping[str, str]) -> Differences:
    """Compare the texts of `recipe.yaml` files, given by the names of their runs. A damaged one is left out."""
    recipes = {}
    for name, text in texts.items():
        try:
            recipe = yaml.safe_load(text)
        except yaml.YAMLError:
            continue
        if isinstance(recipe, Mapping):
            recipes[name] = recipe
    return find_differences(recipes)


def as_rows(differences: Differences) -> list[list[str]]:
    """The cells of a table, with its header first. The runs or the settings go down the side, whichever are more."""
    names: dict[str, None] = {}
    for texts in differences.values():
        names |= dict.fromkeys(texts)
    rows = [["", *differences]]
    for name in names:
        rows.append([name, *(texts.get(name, "") for texts in differences.values())])
    if len(differences) > len(names):
        return [list(column) for column in zip(*rows, strict=True)]
    return rows


def as_text(value: Any) -> str:
    """A setting's value as it could be typed in a recipe."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _with_defaults(recipe: Mapping[str, Any]) -> dict[str, Any]:
    completed = {key: value for key, value in recipe.items() if key != "output_dir"}
    for section, options in SECTIONS.items():
        if not isinstance(recipe.get(section), Mapping):
            continue
        completed[section] = dict(recipe[section])
        for key, field in options.model_fields.items():
            if not field.is_required():
                completed[section].setdefault(key, field.get_default(call_default_factory=True))
    return completed


def _compare(key: str, values: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the differences under the dotted `key`, whose value in each run that has it is in `values`."""
    first: Any = next(iter(values.values()), None)
    if all(value == first for value in values.values()):
        return
    if all(_is_list_of_sections(value) and len(value) == len(first) for value in values.values()):
        for index in range(len(first)):
            item_key = key if len(first) == 1 else f"{key}.{index}"
            yield from _compare(item_key, {name: value[index] for name, value in values.items()})
        return

    sections = {name: value for name, value in values.items() if isinstance(value, Mapping)}
    if len(sections) < len(values):
        yield key, _shortened({name: _describe(value) for name, value in values.items()})
    options = dict.fromkeys(option for section in sections.values() for option in section)
    for option in options:
        option_values = {name: section[option] for name, section in sections.items() if option in section}
        if key.endswith(FREE_FORM):
            option_values = {name: section.get(option) for name, section in sections.items()}
        yield from _compare(f"{key}.{option}".lstrip("."), option_values)


def _is_list_of_sections(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def _describe(value: Any) -> str:
    """A value as text. A section, such as a data source or an adapter, is described by what it names."""
    if isinstance(value, Mapping):
        return as_text(value.get("path") or value.get("source") or value.get("name") or "set")
    if value and _is_list_of_sections(value):
        return ", ".join(map(_describe, value))
    return as_text(value)


def _shortened(texts: dict[str, str]) -> dict[str, str]:
    """Cut long texts down to the part in which they begin to differ."""
    if max(map(len, texts.values())) <= MAX_CHARACTERS:
        return texts
    long_texts = [text for text in texts.values() if len(text) > MAX_CHARACTERS]
    columns = enumerate(zip(*long_texts, strict=False))
    first_difference = next((index for index, column in columns if len(set(column)) > 1), min(map(len, long_texts)))

    shortened = {}
    for name, text in texts.items():
        start = max(min(first_difference - MAX_CHARACTERS // 4, len(text) - MAX_CHARACTERS), 0)
        end = start + MAX_CHARACTERS
        opening = "…" if start else ""
        closing = "…" if end < len(text) else ""
        shortened[name] = opening + text[start:end] + closing
    return shortened
