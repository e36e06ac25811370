"""Unfold a recipe with `stages` into a flat list of steps, and resolve the `stage:NAME` references between them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from pydantic import PositiveInt

from alignkit.config.options import Options
from alignkit.config.recipes import apply_overrides, merge
from alignkit.core.errors import UserError, suggest

PREFIX = "stage:"
#: A labelling's keys, and the top-level keys that it inherits them from.
LABEL_INHERITS = {
    **{f"model.{key}": f"model.{key}" for key in ("dtype", "quantization", "trust_remote_code")},
    "decoder": "decoder",
    "seed": "train.seed",
    "micro_batch_tokens": "train.micro_batch_tokens",
    "chat_template_kwargs": "data.chat_template_kwargs",
}


class Repeat(Options):
    repeat: PositiveInt
    stages: dict[str, Any]


@dataclass(frozen=True)
class Stage:
    #: Also its folder's name. In a repeated block, NAME-ROUND.
    name: str
    #: A recipe with the inherited keys merged in, or the options of another kind. References name one stage each.
    values: dict[str, Any]
    kind: Literal["train", "label", "prepare"]
    #: Keys that it has only by inheritance.
    inherited: frozenset[str] = frozenset()

    def with_outputs(self, outputs: Mapping[str, str]) -> dict[str, Any]:
        """The values, with each reference replaced by that stage's folder."""

        def folder(reference: str) -> list[str]:
            name, slash, inner = reference.partition("/")
            return [f"{outputs[name]}{slash}{inner}"]

        values: dict[str, Any] = _replace(self.values, folder)
        return values


def unfold(pipeline: Mapping[str, Any]) -> list[Stage]:
    shared = {key: value for key, value in pipeline.items() if key not in ("stages", "output_dir")}
    stages: list[Stage] = []
    history: dict[str, list[str]] = {}  # a name, and the stages so far that go by it

    def add(name: str, values: Any, flat_name: str, round_: int) -> None:
        if not re.fullmatch(r"\w[\w-]*", name) or flat_name in (stage.name for stage in stages):
            raise UserError(f"stages.{name}: a stage needs a name of its own, of letters, digits, _ and -.")
        if not isinstance(values, Mapping) or "output_dir" in values or "stages" in values:
            raise UserError(
                f"stages.{name}: a stage is a recipe without `output_dir` and `stages`, or a `label` or `prepare`."
            )
        stages.append(_stage(flat_name, values, shared, round_, history))
        history.setdefault(name, []).append(flat_name)

    for name, values in _named(pipeline["stages"], "stages").items():
        if isinstance(values, Mapping) and "repeat" in values:
            block = Repeat.parse(values, f"stages.{name}")
            for round_ in range(block.repeat):
                for inner, inner_values in _named(block.stages, f"stages.{name}.stages").items():
                    add(inner, inner_values, f"{inner}-{round_ + 1}", round_)
        else:
            add(name, values, name, 0)
    _replace(shared, partial(_resolve, "the top level", history))
    return stages


def _named(stages: Any, key: str) -> dict[str, Any]:
    if not isinstance(stages, Mapping) or not stages:
        raise UserError(f"{key}: should be a mapping of names to recipes, in the order in which they run.")
    return {str(name): values for name, values in stages.items()}


def _stage(
    name: str, own: Mapping[str, Any], shared: Mapping[str, Any], round_: int, history: Mapping[str, list[str]]
) -> Stage:
    resolve = partial(_resolve, f"stages.{name}", history)
    try:
        _replace(shared.get("reward"), resolve)
    except UserError:  # a top-level reward is for the stages after the one that trains it
        shared = {key: value for key, value in shared.items() if key != "reward"}
    kind: Any = next((key for key in ("label", "prepare") if key in own), "train")
    if kind != "train" and (len(own) > 1 or not isinstance(own[kind], Mapping)):
        raise UserError(f"stages.{name}: such a stage has the key `{kind}` alone, with its options inside.")
    if kind == "prepare":  # its seed stays from round to round, or rows would change sides
        return Stage(name, _replace(own[kind], resolve), kind)
    if kind == "label":
        found = {key: value for key, path in LABEL_INHERITS.items() if (value := _lookup(shared, path)) is not None}
        values = seeded = merge(apply_overrides({}, found), own["label"])
    else:
        values = merge(shared, own)
        seeded = values["train"] = (
            dict(values.get("train") or {}) if isinstance(values.get("train") or {}, Mapping) else values["train"]
        )
    if round_ and isinstance(seeded, dict) and isinstance(seeded.get("seed", 0), int):
        seeded["seed"] = seeded.get("seed", 0) + round_  # or every round would draw the same samples
    return Stage(name, _replace(values, resolve), kind, frozenset(shared) - frozenset(own))


def _lookup(values: Any, path: str) -> Any:
    for key in path.split("."):
        values = values.get(key) if isinstance(values, Mapping) else None
    return values


def _resolve(where: str, history: Mapping[str, list[str]], reference: str) -> list[str]:
    """`NAME` is the newest stage of that name, `NAME*` all of them, and `NAME-2` one round's.

    `NAME/discriminator` is a folder in that stage's.
    """
    reference, slash, inner = reference.partition("/")
    known = {flat: [flat] for names in history.values() for flat in names} | dict(history)
    if (wanted := reference.removesuffix("*")) not in known:
        advice = suggest(wanted, known) if known else "It is the first."
        raise UserError(f"{where}: no stage `{wanted}` runs before it. {advice}")
    stages = known[wanted] if reference.endswith("*") else known[wanted][-1:]
    return [f"{PREFIX}{flat}{slash}{inner}" for flat in stages]


def _replace(value: Any, resolve: Callable[[str], list[str]]) -> Any:
    """A reference to several stages becomes a list, or several items of the list that it stands in."""
    if isinstance(value, str) and value.startswith(PREFIX):
        resolved = resolve(value.removeprefix(PREFIX))
        return resolved[0] if len(resolved) == 1 else resolved
    if isinstance(value, Mapping):
        replaced = {key: _replace(item, resolve) for key, item in value.items()}
        for key in ("path", "source"):
            if isinstance(value.get(key), str) and isinstance(replaced[key], list):
                return [replaced | {key: one} for one in replaced[key]]
        return replaced
    if isinstance(value, list):
        pairs = ((item, _replace(item, resolve)) for item in value)
        return [
            x for old, new in pairs for x in (new if isinstance(new, list) and not isinstance(old, list) else [new])
        ]
    return value
