"""Turn the model, the tokenizer and the method that a caller passes in Python into the names that a recipe takes.

Everything after this module sees an ordinary recipe. A recipe without such objects is read without importing torch.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError

from alignkit.config.locations import anchor_paths
from alignkit.config.model import Model
from alignkit.config.recipes import Overrides, RecipeLike, apply_overrides, blamed_on, read_recipe
from alignkit.config.schema import ComponentConfig, Recipe
from alignkit.core.errors import UserError, first_line
from alignkit.core.user_code import passing_classes
from alignkit.methods import METHODS

#: The keys of a recipe's `model` that may hold an object.
OBJECT_KEYS = ("name", "tokenizer")


@contextmanager
def reading_with_objects(
    recipe: RecipeLike,
    overrides: Overrides,
    *,
    model: Any = None,
    tokenizer: Any = None,
    method: Any = None,
    trains: bool,
) -> Iterator[dict[str, Any]]:
    """Read a recipe like `read_recipe`, with names in the place of objects. The names hold inside the block.

    `model`, `tokenizer` and `method` replace the recipe's own. Unless the caller `trains`, `output_dir` is only read.
    """
    with passing_classes(), ExitStack() as stack:
        with blamed_on(recipe):
            named_recipe = _with_named_methods(recipe)
            named_overrides = _with_named_methods(overrides)
            named_method = None if method is None else _named_method(method)
        if named_method is not None:  # it comes first, so that overrides can set its options
            named_recipe = read_recipe(named_recipe, {"method": named_method})
        values = read_recipe(named_recipe, named_overrides)

        keywords = {"model.name": model, "model.tokenizer": tokenizer}
        values = apply_overrides(
            values, {key: _anchored(value) for key, value in keywords.items() if value is not None}
        )
        sections = [section for section in _model_sections(values) if _object_keys(section)]
        if sections:
            with blamed_on(recipe):
                _check_other_keys(values)
            from alignkit.api.train.python_storage import storing

            stack.enter_context(storing(sections, values["output_dir"], trains))
        yield values


def _with_named_methods(value: Any, key: str = "") -> Any:
    """Copy a recipe or a mapping of overrides, with a name for each method that is a class or an instance.

    A model that stands for a whole `model` section moves to its `name`, so that the section's other keys stay.
    """
    if not isinstance(value, Mapping):
        if is_object(value) and _is_section(key, "method"):
            return _named_method(value)
        if is_object(value) and _is_section(key, "model"):
            return {"name": value}
        return value
    if _is_section(key, "method") and is_object(value.get("name")):
        return _named_method(value["name"]) | {option: item for option, item in value.items() if option != "name"}

    copy = {}
    for child, item in value.items():
        if str(child).endswith("method.name") and is_object(item):  # an instance sets options beside the name
            copy[child.removesuffix(".name")] = _named_method(item)
        else:
            copy[child] = _with_named_methods(item, f"{key}.{child}".lstrip("."))
    return copy


def _is_section(key: str, section: str) -> bool:
    """Whether the dotted `key` is that of the named section, in a recipe or in a stage of a pipeline."""
    return re.fullmatch(rf"(stages\.[^.]+\.)*{section}", key) is not None


def _named_method(method: Any) -> dict[str, Any]:
    """The recipe's `method` section for a method's name, class or instance."""
    if isinstance(method, str):
        return {"name": method}
    if isinstance(method, Mapping):
        return dict(_with_named_methods(method, "method"))
    from alignkit.engine.method import Method

    if isinstance(method, type) and issubclass(method, Method):
        return {"name": METHODS.name_passed_class(method)}
    if not isinstance(method, Method):
        raise UserError(
            "method: should be a name, or a subclass of alignkit.extend.Method or an instance of one, "
            f"not {method!r:.80}."
        )
    class_name = type(method).__name__
    try:
        options = method.model_dump(mode="json")
    except PydanticSerializationError as error:
        raise UserError(
            f"method: the options of {class_name} are saved in the run's recipe, so they must be plain values such as "
            f"numbers and text ({first_line(error)}). Let the class refer to the object itself."
        ) from None
    recreated = type(method).parse(options, "method")
    if repr(recreated.__pydantic_private__) != repr(method.__pydantic_private__):
        raise UserError(
            f"method: a run creates {class_name} anew from its options, and would lose the private attributes that "
            "were set on this instance. Make them options."
        )
    return {"name": METHODS.name_passed_class(type(method)), **options}


def is_object(value: Any) -> bool:
    """Whether `value` is more than a recipe file could hold. The schema words the errors for everything else."""
    return not isinstance(value, str | os.PathLike | Mapping | list | int | float | ComponentConfig | Model | None)


def _anchored(value: Any) -> Any:
    """Make the path of a folder absolute, as `read_recipe` does. Anything else is returned as it is."""
    if isinstance(value, str | os.PathLike):
        return anchor_paths(value, Path(), "model.name")
    return value


def _object_keys(section: Mapping[str, Any]) -> list[str]:
    return [key for key in OBJECT_KEYS if is_object(section.get(key))]


def _model_sections(values: Any) -> Iterator[dict[str, Any]]:
    """The `model` sections of a recipe and of its stages."""
    if not isinstance(values, Mapping):
        return
    if isinstance(values.get("model"), dict):
        yield values["model"]
    if isinstance(values.get("stages"), Mapping):
        for stage in values["stages"].values():
            yield from _model_sections(stage)


def _check_other_keys(values: Mapping[str, Any]) -> None:
    """Report a mistake in the recipe before a model is compared or saved, which may take minutes."""
    if "stages" in values:
        return
    placeholders = {f"model.{key}": "-" for key in _object_keys(values["model"])}
    METHODS.check(Recipe.parse(apply_overrides(values, placeholders)).method.name)
