"""The commands that run a model without training it."""

from typing import Annotated

import typer

from alignkit.cli.arguments import ModelName, Out, Overrides, Overwrite
from alignkit.cli.output import consume

app = typer.Typer()


@app.command()
def generate(
    model: ModelName,
    prompts: Annotated[str, typer.Option(help="A file, glob or Hub id with a prompt in each row.")],
    overrides: Overrides = None,
    out: Out = None,
    overwrite: Overwrite = False,
) -> None:
    """Generate a completion for each prompt. Choose the decoder with decoder.name=sample and its keys."""
    from alignkit.api.infer.commands import stream_generations

    rows = stream_generations(model, prompts, overrides or (), out, overwrite)
    consume(rows, to_stdout=out is None)


@app.command()
def score(
    model: ModelName,
    data: Annotated[str, typer.Option(help="A file, glob or Hub id with completions in each row.")],
    overrides: Overrides = None,
    out: Out = None,
    overwrite: Overwrite = False,
) -> None:
    """Score each completion of each row: its log-probability, or a reward model's output."""
    from alignkit.api.infer.commands import stream_scores

    rows = stream_scores(model, data, overrides or (), out, overwrite)
    consume(rows, to_stdout=out is None)
