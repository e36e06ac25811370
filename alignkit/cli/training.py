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

DeepSpeedConfig = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="A DeepSpeed config, for a launch with torchrun.")
]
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
    deepspeed: DeepSpeedConfig = None,
    extend: Extend = False,
) -> None:
    """Train a model from a recipe, or resume its run, and print the run's summary."""
    options: dict[str, Any] = {"extend": True} if extend else {}
    use_deepspeed(deepspeed)
    with redirect_stdout(sys.stderr), all_ranks_together():  # DeepSpeed logs to stdout
        summary = alignkit.train(recipe, overrides or (), **options)
    if is_main_process():
        print_json(summary)
        if sys.stdout.isatty() and "stages" not in summary:  # the summary has pushed the verdict off the screen
            from alignkit.api.train.outcome import log_outcome

            log_outcome(summary, Path(summary["output_dir"]))


@app.command()
def sweep(
    recipe: RecipeName,
    overrides: Annotated[
        list[str],
        typer.Argument(
            metavar="KEY=[VALUE,...]... [KEY=VALUE]...",
            help="Lists of values to try, in quotes, and overrides for all runs.",
        ),
    ],
    out: Annotated[Path, typer.Option(help="The folder for the runs, their ranking and the report.")],
    metric: Annotated[
        str | None, typer.Option(help="The metric to rank by; by default, one that is comparable across the grid.")
    ] = None,
    greater_is_better: Annotated[
        bool | None,
        typer.Option(
            "--greater-is-better/--lower-is-better", help="The metric's direction; by default, its usual one."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    deepspeed: DeepSpeedConfig = None,
) -> None:
    """Train a run for each combination of values, and rank them. It resumes, and exits with 1 if a run failed."""
    use_deepspeed(deepspeed)
    with redirect_stdout(sys.stderr), all_ranks_together():
        result = alignkit.sweep(
            recipe, overrides, out=out, metric=metric, greater_is_better=greater_is_better, restart_processes=True
        )
    if not is_main_process():
        return  # with another exit code, the launcher would end the main process before it has printed
    from alignkit.evaluation.ranking import ranking_as_markdown

    if as_json:
        print_json(result)
    else:
        print_text(f"{ranking_as_markdown(result)}\nReport: {result['report']}")
    if any(run["state"] == "failed" for run in result["runs"]):
        raise typer.Exit(1)


@app.command()
def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    backend: Annotated[
        str | None, typer.Option(help="The distributed strategy: single, ddp, fsdp, zero1, zero2 or zero3.")
    ] = None,
    num_processes: Annotated[
        int, typer.Option("--num-processes", "--num_processes", help="The number of processes, over all nodes.")
    ] = 1,
    gpu_memory: Annotated[
        float | None, typer.Option(help="The memory of one GPU in GiB; by default, that of this machine's device.")
    ] = None,
    num_machines: Annotated[
        int | None,
        typer.Option("--num-machines", "--num_machines", help="The number of nodes; by default, one for 8 processes."),
    ] = None,
    host_memory: Annotated[
        float | None, typer.Option(help="The host memory of one node in GiB, for a warning if the run may not fit.")
    ] = None,
    extend: Extend = False,
) -> None:
    """Check a recipe without loading weights: show the data, a memory estimate and all that would fail."""
    options: dict[str, Any] = {"extend": True} if extend else {}
    if num_machines is not None:
        options["num_machines"] = num_machines
    if host_memory is not None:
        options["host_memory"] = host_memory
    text = alignkit.check(
        recipe, overrides or (), backend=backend, num_processes=num_processes, gpu_memory=gpu_memory, **options
    )
    print_text(text)


@app.command()
def prefetch(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Download a recipe's models and datasets and tokenise them, so that the run needs no network."""
    print_json(alignkit.prefetch(recipe, overrides or ()))


def use_deepspeed(config: Path | None) -> None:
    """Have Accelerate start DeepSpeed with this config, if one is given."""
    if config:
        os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_CONFIG_FILE=str(config))
