"""The commands that take a recipe."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import alignkit
from alignkit.cli.arguments import Overrides, RecipeName
from alignkit.cli.console import all_ranks_together, is_main_process
from alignkit.cli.output import print_json, print_text

app = typer.Typer()

Extend = Annotated[
    bool,
    typer.Option(
        "--extend",
        help="Continue a finished run for more steps or epochs, with its optimizer state and its reference model.",
    ),
]


@app.command()
def train(
    recipe: RecipeName,
    overrides: Overrides = None,
    deepspeed: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A DeepSpeed config, for a launch with torchrun.")
    ] = None,
    extend: Extend = False,
) -> None:
    """Train a model from a recipe, or resume its run, and print the run's summary."""
    options: dict[str, Any] = {"extend": True} if extend else {}
    if deepspeed:
        os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_CONFIG_FILE=str(deepspeed))
    with redirect_stdout(sys.stderr), all_ranks_together():  # DeepSpeed logs to stdout
        summary = alignkit.train(recipe, overrides or (), **options)
    if is_main_process():
        print_json(summary)


@app.command()
def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    backend: Annotated[
        str | None, typer.Option(help="The distributed strategy: single, ddp, zero1, zero2 or zero3.")
    ] = None,
    num_processes: Annotated[
        int, typer.Option("--num-processes", "--num_processes", help="The number of processes, over all nodes.")
    ] = 1,
    gpu_memory: Annotated[
        float | None, typer.Option(help="The memory of one GPU in GiB; by default, that of this machine's device.")
    ] = None,
    extend: Extend = False,
) -> None:
    """Check a recipe without loading weights: show the data, a memory estimate and all that would fail."""
    options: dict[str, Any] = {"extend": True} if extend else {}
    text = alignkit.check(
        recipe, overrides or (), backend=backend, num_processes=num_processes, gpu_memory=gpu_memory, **options
    )
    print_text(text)


@app.command()
def prefetch(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Download a recipe's models and datasets and tokenise them, so that the run needs no network."""
    print_json(alignkit.prefetch(recipe, overrides or ()))
