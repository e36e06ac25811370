"""Warn where YAML reads a recipe otherwise than its author may expect. The values stay as YAML reads them."""

import logging
import re
from collections.abc import Iterator
from itertools import islice

import yaml
from omegaconf import OmegaConf

from alignkit.config.model import Model
from alignkit.config.preparation import Card, Prepare
from alignkit.config.schema import Hub, Label, Recipe, Reward
from alignkit.config.source import Join, Source

logger = logging.getLogger(__name__)

MAX_WARNINGS = 20
OCTAL = re.compile(r"[-+]?0[0-7_]+")
BASE_60 = re.compile(r"[-+]?\d[\d_]*(:[0-5]?\d)+(\.[\d_]*)?")
#: Short text that YAML might read as a number.
NUMBER_LIKE = re.compile(r"[-+.]?\d[\w.:+-]{0,63}", re.ASCII)


def _text_option_names() -> set[str]:
    names = set()
    for section in (Recipe, Model, Source, Join, Hub, Reward, Label, Prepare, Card):
        for name, field in section.model_fields.items():
            annotation = str(field.annotation)
            if re.search(r"\bstr\b", annotation) and "Any" not in annotation:
                names.add(name)
    return names


#: Names of the options that take text. A number given to one becomes text again, but perhaps in another spelling.
TEXT_OPTIONS = _text_option_names()
#: What null does to the sections for which it is not the same as a section without options.
EMPTY_SECTIONS = {
    "lora": "all weights are trained. Write `{}` for an adapter with the default options",
    "from_config": "training starts from the pretrained weights. Write `{}` for random weights",
}


def warn_of_pitfalls(text: str, file: str | None = None, key: str = "") -> None:
    """Check valid YAML `text`, which is the content of `file` or the value of an override of `key`."""
    root = yaml.compose(text, yaml.SafeLoader)
    if root is None:
        if key:
            logger.warning("%s", _empty_value(key))
        return
    for node, problem in islice(_problems(root, key, set()), MAX_WARNINGS):
        if file is None:
            logger.warning("%s", problem)
        else:
            logger.warning("%s, line %d: %s", file, node.start_mark.line + 1, problem)


def _problems(node: yaml.Node, key: str, visited: set[int]) -> Iterator[tuple[yaml.Node, str]]:
    """Yield each unquoted scalar under `node` that YAML may misread, with the warning for it."""
    if id(node) in visited:  # an alias
        return
    visited.add(id(node))
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            if isinstance(name, yaml.ScalarNode):
                yield from _problems(name, key, visited)
                yield from _problems(value, f"{key}.{name.value}".lstrip("."), visited)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _problems(item, key, visited)
    elif isinstance(node, yaml.ScalarNode) and node.style is None:  # not in quotes
        problem = _misread_number(key, node.value) if node.value else _empty_value(key)
        if problem:
            yield node, problem


def _empty_value(key: str) -> str:
    problem = f"{_printable(key)} has no value, which YAML reads as null"
    effect = EMPTY_SECTIONS.get(key.rpartition(".")[2])
    if effect:
        return f"{problem}, so {effect}, or `null` if that is meant."
    return f"{problem}. That replaces its default or inherited value. Remove the key, or write `null` if that is meant."


def _misread_number(key: str, text: str) -> str | None:
    """Return a warning if YAML reads `text` as another number than it seems to be, or changes its spelling."""
    if not NUMBER_LIKE.fullmatch(text):
        return None
    takes_text = key.rpartition(".")[2] in TEXT_OPTIONS
    if not (takes_text or OCTAL.fullmatch(text) or BASE_60.fullmatch(text)):
        return None
    value = OmegaConf.from_dotlist([f"value={text}"])["value"]
    if not isinstance(value, int | float) or str(value) == text:
        return None

    problem = f"{_printable(key)}: YAML reads {text} as the number {value}"
    if takes_text:
        return f"{problem}. Put it in quotes to keep it as written."
    if BASE_60.fullmatch(text):
        return f"{problem}, in base 60. Write a plain number, or put text in quotes."
    if value != int(text.replace("_", "")):
        return f"{problem}, in base 8. Remove the leading zero, or put text in quotes."
    return None


def _printable(key: str) -> str:
    return key if key.isprintable() else repr(key)
