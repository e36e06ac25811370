"""Write `options.md` from the schema: python docs/write_options.py"""

import json
from collections.abc import Iterable
from inspect import getdoc
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic_core import to_jsonable_python

from alignkit.api.infer.commands import Generation, Scoring
from alignkit.config import schema
from alignkit.config.comparison import BaseJudge, Comparison, Contender
from alignkit.config.options import Options
from alignkit.config.preparation import Audit, Card, Prepare, ReadingOptions
from alignkit.config.source import Source
from alignkit.decoding import DECODERS
from alignkit.methods import METHODS
from alignkit.research.retrieval.options import Indexing

PAGE = Path(__file__).with_name("options.md")
SECTIONS = {
    "`model`": schema.Model,
    "`model.lora`": schema.Lora,
    "`data`": schema.Data,
    "A source": Source,
    "`train`": schema.Train,
    "A `reward` source": schema.Reward,
    "`eval`": schema.Eval,
    "`hub`": schema.Hub,
}


def choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) in (Union, UnionType, Annotated, list):
        return [choice for argument in get_args(annotation) for choice in choices(argument)]
    return []


def table(options: type[Options], leave_out: Iterable[str] = ()) -> list[str]:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in options.model_fields.items():
        if name in leave_out or not field.description:
            continue
        value = None if field.is_required() else field.get_default(call_default_factory=True)
        default = "required" if field.is_required() else f"`{json.dumps(to_jsonable_python(value))}`".replace('"', "")
        values = ", ".join(f"`{choice}`" for choice in choices(field.annotation))
        meaning = " ".join(field.description.split()) + (f" One of {values}." if "," in values else "")
        lines.append(f"| `{name}` | {'see below' if isinstance(value, Options) else default} | {meaning} |")
    return [*lines, ""]


def page() -> str:
    lines = [
        "# Recipe reference",
        "",
        "Every key, with its default. `python docs/write_options.py` writes this page.",
        "",
    ]
    for title, options in SECTIONS.items():
        lines += [f"## {title}", "", *table(options)]
    lines += [
        "## `method`",
        "",
        "The default `train.learning_rate`:",
        "",
        "| Method | LoRA | All weights |",
        "|---|---|---|",
    ]
    lines += ["| `{}` | {:g} | {:g} |".format(name, *METHODS[name].learning_rates) for name in METHODS]
    for title, registry in (("", METHODS), ("## `decoder`\n", DECODERS)):
        lines.append(title)
        for name in registry:
            lines += [f"### `{name}`", "", getdoc(registry[name]) or "", "", *table(registry[name])]
    lines += [
        "## `score` and `generate`",
        "",
        "Their overrides take `model.*`, `data.*` for the source, and these:",
        "",
    ]
    label = [
        "## `data label`",
        "",
        "Its overrides, or a stage's `label`, take `decoder.*` and these:",
        "",
        *table(schema.Label),
    ]
    comparison = [
        "## `alignkit eval`",
        "",
        "Its overrides take the keys of a recipe's [`eval`](#eval), `data.*` for the source, and these:",
        "",
        *table(Comparison, schema.Eval.model_fields),
        "A system under `models`:",
        "",
        *table(Contender),
        "Under `base_judge`:",
        "",
        *table(BaseJudge),
    ]
    preparation = [
        "## `data prepare` and `data audit`",
        "",
        "Both take the keys of [a source](#a-source), for all sources at once, and these:",
        "",
        *table(ReadingOptions),
        "`data prepare` also takes:",
        "",
        *table(Prepare, ReadingOptions.model_fields),
        "Under `card`:",
        "",
        *table(Card),
        "`data audit` also takes:",
        "",
        *table(Audit, ReadingOptions.model_fields),
    ]
    indexing = ["## `alignkit index`", "", *table(Indexing)]
    inference = [*table(Generation)[:-1], *table(Scoring, Generation.model_fields)[2:]]
    return "\n".join([*lines, *inference, *comparison, *indexing, *preparation, *label])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
