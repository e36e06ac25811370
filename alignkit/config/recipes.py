"""Read a recipe: a file, a shipped name, a run folder or a mapping, with `extends` and overrides applied."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from alignkit.config.locations import anchor_paths, child_key
from alignkit.config.yaml_pitfalls import warn_of_pitfalls
from alignkit.core.errors import UserError, first_line, suggest

PathLike = str | os.PathLike[str]
RecipeLike = PathLike | Mapping[str, Any]
#: `key=value` strings as on the command line, or a mapping of dotted keys to values.
Overrides = Sequence[str] | Mapping[str, Any]

MAX_BYTES = 1 << 20
MAX_NESTING = 64
#: Keys that take a bare value as short for a mapping, and the key that the value stands for.
SHORTHANDS = {
    **dict.fromkeys(["method", "decoder", "eval.decoder", "label.decoder"], "name"),
    **dict.fromkeys(["data.train", "data.eval", "label.prompts"], "path"),
    **dict.fromkeys(["reward", "judge", "label.judge", "label.reward", "eval.reward", "eval.judge"], "source"),
}

# A wheel carries the recipes inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


def shipped_recipes() -> dict[str, Path]:
    paths = sorted(path for path in SHIPPED.rglob("*.yaml") if path.parent.name != "accelerate")
    return {path.relative_to(SHIPPED).with_suffix("").as_posix(): path for path in paths}


def read_recipe(recipe: RecipeLike, overrides: Overrides = ()) -> dict[str, Any]:
    """The recipe's keys and values, not yet validated."""
    if isinstance(recipe, Mapping):
        values, name = _inherit(recipe, Path(), ()), None
    else:
        path = _locate(str(recipe), Path())
        values, name = _read(path, ()), path.stem
        if path.parent == Path(recipe):  # a run folder continues where it lies now
            values["output_dir"] = str(recipe)
    values = apply_overrides(values, overrides)
    method = values.get("method")
    name = name or (method.get("name") if isinstance(method, Mapping) else method)
    return {"output_dir": f"runs/{str(name).rpartition(':')[2]}"} | anchor_paths(values, Path())


@contextmanager
def blamed_on(recipe: RecipeLike) -> Iterator[None]:
    """Name the recipe in errors about its keys."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{'recipe' if isinstance(recipe, Mapping) else recipe}: {error}") from None


def apply_overrides(values: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, str):
        overrides = [overrides]
    settings = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    result = dict(values)
    for key, value in settings:
        for part in reversed(key.split(".")):
            value = {part: value}
        result = merge(result, value, adjusting=True)
    return result


def merge(base: Any, change: Any, key: str = "", adjusting: bool = False) -> Any:
    """Mappings merge key by key, a number among the keys picks a list's item, and all else is replaced.

    Another source or reward starts afresh, unless an override is `adjusting` the one that is there.
    """
    if not isinstance(change, Mapping):
        return change
    if isinstance(base, list) and change and all(str(index).isdigit() for index in change):
        if max(map(int, change)) >= len(base):
            raise UserError(f"{key} has {len(base)} items, numbered from 0. Choose one of them.")
        changes = {int(index): value for index, value in change.items()}
        return [merge(item, changes[i], key, adjusting) if i in changes else item for i, item in enumerate(base)]
    if key in SHORTHANDS:
        if isinstance(base, list) and len(base) == 1:
            base = base[0]
        if isinstance(base, list) and SHORTHANDS[key] not in change:
            raise UserError(f"{key} is a list. Say which item is meant, as in {key}.0.{next(iter(change), '')}.")
        if base is not None and not isinstance(base, Mapping | list):
            base = {SHORTHANDS[key]: base}
    merged = dict(base) if isinstance(base, Mapping) else {}
    identity = SHORTHANDS.get(key, "name")
    if identity in merged and identity in change and change[identity] != merged[identity]:
        if key == "model":
            merged = {name: value for name, value in merged.items() if name not in ("revision", "from_config")}
        elif key in SHORTHANDS and (identity == "name" or not adjusting):
            merged = {}  # another method's options mean something else
    for name, value in change.items():
        merged[name] = merge(merged.get(name), value, child_key(key, name), adjusting)
    return merged


def _locate(name: str, folder: Path) -> Path:
    path = folder / Path(name).expanduser()
    for candidate in (path, path / "recipe.yaml", SHIPPED / f"{name}.yaml"):
        if candidate.is_file():
            return candidate
    raise UserError(f"{name}: no such recipe file, and no shipped recipe. {suggest(name, shipped_recipes())}")


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise UserError(f"{path}: `extends` leads back to this file. Remove the cycle.")
    text = _read_text(path)
    values = _parse_yaml(text, str(path))
    warn_of_pitfalls(text, file=str(path))
    return _inherit(anchor_paths(values, path.parent), path.parent, (*children, path.resolve()))


def read_yaml(path: Path) -> dict[str, Any]:
    """The keys and values of a YAML file that need not be a recipe."""
    return _parse_yaml(_read_text(path), str(path))


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"{path}: no such file. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path}: a recipe may have 1 MB at most. Is this the right file?")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None


def _inherit(
    values: Mapping[str, Any], folder: Path, children: tuple[Path, ...], is_stage: bool = False
) -> dict[str, Any]:
    own = dict(values)
    parent = own.pop("extends", None)
    if isinstance(stages := own.get("stages"), Mapping):
        own["stages"] = {
            name: _inherit(s, folder, children, is_stage=True) if isinstance(s, Mapping) else s
            for name, s in stages.items()
        }
    inherited = {} if parent is None else _read(_locate(str(parent), folder), children)
    merged: dict[str, Any] = merge({k: v for k, v in inherited.items() if not (is_stage and k == "output_dir")}, own)
    return merged


def _parse_yaml(text: str, where: str) -> dict[str, Any]:
    """OmegaConf's loader reads `2e-5` as a number and refuses repeated keys. `${...}` stays text."""
    try:
        _require_modest(text, where)
        values = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)), resolve=False)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: {error.problem}. Mend the YAML there.") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError, RecursionError, ValueError) as error:
        raise UserError(f"{where}: this is no recipe ({first_line(error)}).") from None
    if not isinstance(values, dict):
        raise UserError(f"{where}: a recipe is a mapping with the keys `method`, `model` and `data`.")
    return {str(key): value for key, value in values.items()}


def _require_modest(text: str, where: str) -> None:
    """Measure it from the parser's events, before any alias is expanded."""
    size, anchors, opened = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchors[anchor] = size - start
        elif isinstance(event, yaml.ScalarEvent):
            size += anchors.setdefault(event.anchor, len(event.value) + 1) if event.anchor else len(event.value) + 1
        elif isinstance(event, yaml.AliasEvent):
            size += anchors.get(event.anchor, 0)
        if len(opened) > MAX_NESTING:
            raise UserError(f"{where}: a recipe may nest {MAX_NESTING} levels at most.")
        if size > MAX_BYTES:
            raise UserError(f"{where}: a recipe may have 1 MB at most, with its aliases expanded.")


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key or key.startswith("-"):
        raise UserError(f"`{text}` is no override. Write key=value, as in train.learning_rate=1e-5.")
    try:
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={value}"]), resolve=False)
        warn_of_pitfalls(value, key=key)
    except (yaml.YAMLError, OmegaConfBaseException, ValueError):
        raise UserError(f"{key}: the value {value!r} is not valid YAML. Put it in quotes.") from None
    return key, parsed["value"]
