"""`alignkit init` and `alignkit schema`: what a user starts a recipe from."""

import json
import shutil
from pathlib import Path
from typing import Any

from pydantic.json_schema import models_json_schema

from alignkit.config.options import Options
from alignkit.config.preparation import Prepare
from alignkit.config.recipes import SHIPPED, PathLike
from alignkit.config.schema import Label, Recipe
from alignkit.core.errors import UserError
from alignkit.core.files import atomic, write_text
from alignkit.core.registry import describe_entry
from alignkit.decoding import DECODERS
from alignkit.methods import METHODS

#: The method's options that a new recipe shows.
SHOWN = 4


def init(name: str, *, out: PathLike | None = None) -> str:
    """A short, commented recipe for the method `name`, which is also written to `out`.

    The name `recipes` copies the shipped recipes, launch configs and demo data into the folder `out` instead.
    """
    if name != "recipes":
        return written(_recipe_for(name), out)
    folder = _free(out or "recipes")
    with atomic(folder) as scratch:
        shutil.copytree(SHIPPED, scratch, copy_function=shutil.copyfile)
    return f"{folder}\n"


def written(text: str, out: PathLike | None) -> str:
    if out is not None:
        write_text(_free(out), text)
    return text


def schema() -> dict[str, Any]:
    """A JSON Schema of recipes, from which editors complete and check their keys."""
    parts: dict[str, dict[str, Any]] = {
        "ComponentConfig": {n: METHODS[n] for n in METHODS},
        "MethodDecoder": {n: DECODERS[n] for n in DECODERS},
    }
    models: list[type[Options]] = [Recipe, Label, Prepare, *(kind for own in parts.values() for kind in own.values())]
    references, whole = models_json_schema([(model, "validation") for model in models])
    known = _loosened(whole["$defs"])

    def defined(model: type[Options]) -> Any:
        return known[references[model, "validation"]["$ref"].rpartition("/")[2]]

    for title, kinds in parts.items():
        name = {"anyOf": [{"enum": list(kinds)}, {"type": "string", "pattern": ".:."}]}
        cases = []
        for own, kind in kinds.items():
            defined(kind)["properties"]["name"] = {"description": describe_entry(kind)}
            named = {"properties": {"name": {"const": own}}, "required": ["name"]}
            cases.append({"if": named, "then": references[kind, "validation"]})
        known[title] = {"anyOf": [name, {"type": "object", "properties": {"name": name}, "allOf": cases}]}
    for section in ("Eval", "Label"):
        known[section]["properties"]["decoder"] = {"$ref": "#/$defs/MethodDecoder"}
    known["Label"]["properties"]["models"]["type"] = ["string", "array", "object"]
    known["Prepare"]["properties"] = known["Source"]["properties"] | known["Prepare"]["properties"]
    for title in ("Source", "Reward"):
        known[title] = {"anyOf": [{"type": "string"}, known[title]]}
    known["Recipe"]["properties"] |= {
        "extends": {"type": "string", "description": "Another recipe, whose keys this one changes."},
        "stages": {"type": "object", "additionalProperties": {"$ref": "#/$defs/Recipe"}},
        "label": {"$ref": "#/$defs/Label"},
        "prepare": {"$ref": "#/$defs/Prepare"},
        "repeat": {"type": "integer"},
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "$ref": "#/$defs/Recipe", "$defs": known}


def _loosened(node: Any) -> Any:
    """Any key may come from `extends` or an override, and one value may stand for a list."""
    if isinstance(node, list):
        return list(map(_loosened, node))
    if not isinstance(node, dict):
        return node
    own = {key: _loosened(value) for key, value in node.items() if key != "required"}
    if own.get("type") == "string" and "enum" not in own:  # a number is read as its text
        return own | {"type": ["string", "number"]}
    if own.get("type") == "array" and "items" in own:
        return {"anyOf": [own["items"], own], **{key: own[key] for key in ("description", "default") if key in own}}
    return own


def _recipe_for(name: str) -> str:
    kind = METHODS[name]
    method, lines = kind(), [f"# {describe_entry(kind)}", "method:", f"  name: {name}"]
    # A subclass's own options come last, and say most about it.
    for key in [key for key in kind.model_fields if key in kind.__annotations__ or key in kind.example_options][:SHOWN]:
        meaning = " ".join((kind.model_fields[key].description or "").split())
        value = kind.example_options.get(key) or json.dumps(method.model_dump(mode="json")[key])
        lines += [f"  # {meaning}", f"  {key}: {value}"]
    model = kind.trained_kind.example_model
    lines += ["model:", f"  name: {model}  # a Hub id, or a model, adapter or run folder"]
    lines += ["  lora: {r: 16, lora_alpha: 32}  # null trains all weights", "data:"]
    lines += [f"  train: train.jsonl  # rows of the shape {' or '.join(method.rows.shapes)}", "  # eval: test.jsonl"]
    lines.append(f"  {kind.trained_kind.example_max_length}")
    if kind.online:
        lines.append("reward: rewards.py:reward  # a function as in TRL, or a reward model")
    if method.generates:
        lines += ["decoder:", "  max_new_tokens: 64"]
    lines += ["train:", f"  learning_rate: {kind.learning_rates[0]:g}  # {kind.learning_rates[1]:g} for all weights"]
    lines += ["  global_batch_size: 16  # rows a round, over all processes", "  num_train_epochs: 1"]
    return "\n".join([*lines, f"output_dir: runs/{name}", ""])


def _free(out: PathLike) -> Path:
    if (path := Path(out).expanduser()).exists():
        raise UserError(f"{out} exists. Choose another name.")
    return path
