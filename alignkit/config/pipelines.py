"""Unfold a recipe with `stages` into a flat list of stages, and resolve the `stage:NAME` references between them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from alignkit.config.options import Options
from alignkit.config.recipes import apply_overrides, merge
from alignkit.core.errors import UserError, suggest

PREFIX = "stage:"
#: The keys of a `label` stage, and the top-level keys that it inherits them from.
LABEL_INHERITS = {
    **{f"model.{key}": f"model.{key}" for key in ("dtype", "quantization", "trust_remote_code")},
    "decoder": "decoder",
    "seed": "train.seed",
    "micro_batch_tokens": "train.micro_batch_tokens",
    "chat_template_kwargs": "data.chat_template_kwargs",
}


class Repeat(Options):
    """A block of stages that runs `repeat` times."""

    repeat: PositiveInt
    stages: dict[str, Any]


@dataclass(frozen=True)
class Stage:
    """One stage of a pipeline: a training run, a labelling or a data preparation."""

    #: The name of the stage and of its folder. In a repeated block, it ends in the iteration, as in `dpo-2`.
    name: str
    #: A recipe with the inherited keys merged in, or the options of another kind. References name one stage each.
    values: dict[str, Any]
    kind: Literal["train", "label", "prepare"]
    #: The keys that come only from the pipeline's top level.
    inherited: frozenset[str] = frozenset()

    def with_outputs(self, outputs: Mapping[str, str]) -> dict[str, Any]:
        """Return the stage's values, with each `stage:NAME` replaced by that stage's folder in `outputs`."""

        def folder(reference: str) -> list[str]:
            name, slash, subfolder = reference.partition("/")
            return [f"{outputs[name]}{slash}{subfolder}"]

        values: dict[str, Any] = _replace(self.values, folder)
        return values


def unfold(pipeline: Mapping[str, Any]) -> list[Stage]:
    """Return a pipeline's stages in the order in which they run, with repeated blocks written out."""
    shared = {key: value for key, value in pipeline.items() if key not in ("stages", "output_dir")}
    stages: list[Stage] = []
    history: dict[str, list[str]] = {}  # for each name in the recipe, the stages so far that go by it

    def add(name: str, values: Any, flat_name: str, iteration: int) -> None:
        is_taken = any(stage.name == flat_name for stage in stages)
        if is_taken or not re.fullmatch(r"\w[\w-]*", name):
            raise UserError(f"stages.{name}: a stage needs a name of its own, of letters, digits, _ and -.")
        if not isinstance(values, Mapping) or "output_dir" in values or "stages" in values:
            raise UserError(
                f"stages.{name}: a stage is a recipe without `output_dir` and `stages`, or a `label` or `prepare`."
            )
        stages.append(_create_stage(flat_name, values, shared, iteration, history))
        history.setdefault(name, []).append(flat_name)

    for name, values in _stages_by_name(pipeline["stages"], "stages").items():
        if isinstance(values, Mapping) and "repeat" in values:
            block = Repeat.parse(values, f"stages.{name}")
            inner_stages = _stages_by_name(block.stages, f"stages.{name}.stages")
            for iteration in range(block.repeat):
                for inner_name, inner_values in inner_stages.items():
                    add(inner_name, inner_values, flat_name=f"{inner_name}-{iteration + 1}", iteration=iteration)
        else:
            add(name, values, flat_name=name, iteration=0)

    # This raises if a top-level key refers to a stage that does not exist.
    _replace(shared, partial(_resolve, "the top level", history))
    return stages


def training_recipes(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the recipe of each stage that trains, by its key `stages.NAME`. A plain recipe stands under no key."""
    if "stages" not in values:
        return {"": dict(values)}
    recipes = {}
    for stage in unfold(values):
        if stage.kind == "train":
            folder = Path(str(values["output_dir"])) / stage.name
            recipes[f"stages.{stage.name}"] = stage.values | {"output_dir": folder}
    return recipes


def _stages_by_name(stages: Any, key: str) -> dict[str, Any]:
    if not isinstance(stages, Mapping) or not stages:
        raise UserError(f"{key}: should be a mapping of names to recipes, in the order in which they run.")
    return {str(name): values for name, values in stages.items()}


def _create_stage(
    name: str,
    stage_values: Mapping[str, Any],
    shared: Mapping[str, Any],
    iteration: int,
    history: Mapping[str, list[str]],
) -> Stage:
    """Merge a stage's keys with the pipeline's top-level keys, `shared`, and resolve its references."""
    resolve = partial(_resolve, f"stages.{name}", history)
    try:
        _replace(shared.get("reward"), resolve)
    except UserError:  # a top-level reward is for the stages after the one that trains it
        shared = {key: value for key, value in shared.items() if key != "reward"}

    kind = _stage_kind(stage_values)
    if kind != "train" and (len(stage_values) > 1 or not isinstance(stage_values[kind], Mapping)):
        raise UserError(f"stages.{name}: such a stage has the key `{kind}` alone, with its options inside.")
    if kind == "prepare":  # its seed is the same in every iteration, or rows would move between train and test
        return Stage(name, _replace(stage_values["prepare"], resolve), kind)

    if kind == "label":
        values = merge(_inherited_by_label(shared), stage_values["label"])
        _advance_seed(values, iteration)
    else:
        values = merge(shared, stage_values)
        train_section = values.get("train") or {}
        if isinstance(train_section, Mapping):
            values["train"] = dict(train_section)  # a copy, because other stages share it
            _advance_seed(values["train"], iteration)
    inherited_keys = frozenset(shared) - frozenset(stage_values)
    return Stage(name, _replace(values, resolve), kind, inherited_keys)


def _stage_kind(stage_values: Mapping[str, Any]) -> Literal["train", "label", "prepare"]:
    if "label" in stage_values:
        return "label"
    if "prepare" in stage_values:
        return "prepare"
    return "train"


def _inherited_by_label(shared: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a `label` stage takes from the pipeline's top-level keys."""
    inherited = {}
    for label_key, recipe_key in LABEL_INHERITS.items():
        value = lookup(shared, recipe_key)
        if value is not None:
            inherited[label_key] = value
    return apply_overrides({}, inherited)


def _advance_seed(section: dict[str, Any], iteration: int) -> None:
    """Add the iteration to the section's seed. Otherwise every iteration would draw the same samples."""
    seed = section.get("seed", 0)
    if iteration > 0 and isinstance(seed, int):
        section["seed"] = seed + iteration


def lookup(values: Any, path: str) -> Any:
    """Return the value under a dotted key, or None."""
    for key in path.split("."):
        values = values.get(key) if isinstance(values, Mapping) else None
    return values


def _resolve(where: str, history: Mapping[str, list[str]], reference: str) -> list[str]:
    """Expand the text after `stage:` into references that name exactly one stage each.

    `NAME` is the newest stage of that name, `NAME*` all of them, and `NAME-2` that of the second iteration.
    `NAME/adapter` is a folder inside that stage's folder. `where` names the referring key in errors.
    """
    known: dict[str, list[str]] = {}
    for flat_names in history.values():
        for flat_name in flat_names:
            known[flat_name] = [flat_name]
    known.update(history)

    pattern, slash, subfolder = reference.partition("/")
    name = pattern.removesuffix("*")
    if name not in known:
        advice = suggest(name, known) if known else "It is the first."
        raise UserError(f"{where}: no stage `{name}` runs before it. {advice}")
    matches = known[name] if pattern.endswith("*") else known[name][-1:]
    return [f"{PREFIX}{flat_name}{slash}{subfolder}" for flat_name in matches]


def _replace(value: Any, resolve: Callable[[str], list[str]]) -> Any:
    """Replace every `stage:` reference inside `value` by what `resolve` returns for it.

    A reference to several stages becomes a list, or several items of the list that it stands in. A source or reward
    whose `path` or `source` is such a reference is repeated for each stage.
    """
    if isinstance(value, str) and value.startswith(PREFIX):
        resolved = resolve(value.removeprefix(PREFIX))
        return resolved[0] if len(resolved) == 1 else resolved
    if isinstance(value, Mapping):
        replaced = {key: _replace(item, resolve) for key, item in value.items()}
        for key in ("path", "source"):
            if isinstance(value.get(key), str) and isinstance(replaced[key], list):
                return [replaced | {key: location} for location in replaced[key]]
        return replaced
    if isinstance(value, list):
        items = []
        for item in value:
            replacement = _replace(item, resolve)
            if isinstance(replacement, list) and not isinstance(item, list):
                items.extend(replacement)
            else:
                items.append(replacement)
        return items
    return value
