"""The arguments that several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, a shipped recipe, or a run folder.")]
ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A Hub id, or a model, adapter, run or checkpoint folder.")
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, as key=value.")]
Models = Annotated[list[str], typer.Argument(metavar="MODEL... [KEY=VALUE]...", help="The models, then overrides.")]
Sources = Annotated[
    list[str], typer.Argument(metavar="SOURCE... [KEY=VALUE]...", help="Files, Hub ids or a YAML file, then overrides.")
]
Out = Annotated[Path | None, typer.Option(help="The JSON Lines file to write; by default, stdout.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace --out if it exists.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run code from the base model's repository.")]


def names_and_overrides(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Separate names of models or files from `key=value` overrides. A path that exists is a name, even with `=`."""
    names = []
    overrides = []
    for argument in arguments:
        if "=" in argument and not os.path.exists(argument):  # noqa: PTH110
            overrides.append(argument)
        else:
            names.append(argument)
    return names, overrides
