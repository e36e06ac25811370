"""The commands that run a model without training it."""

import io
import sys
from typing import Annotated

import typer

from alignkit.cli.arguments import ModelName, Models, Out, Overrides, Overwrite, names_and_overrides
from alignkit.cli.output import consume

app = typer.Typer()


@app.command()
def chat(
    arguments: Models,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each reply as one line of JSON.")] = False,
) -> None:
    """Talk to a model, or to several in turn. Each line of piped input is a message. Set decoder.* as for generate."""
    from alignkit.api.chat.commands import chat_at_terminal

    if isinstance(sys.stdin, io.TextIOWrapper):
        # A file is UTF-8 whatever the locale. Bytes that are no text are kept, so that their message can be named.
        encoding = None if sys.stdin.isatty() else "utf-8"
        sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
    models, overrides = names_and_overrides(arguments)
    chat_at_terminal(models, overrides, system, as_json)


@app.command()
def generate(
    model: ModelName,
    prompts: Annotated[str | None, typer.Option(help="A file, glob or Hub id with a prompt in each row.")] = None,
    prompt: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="A prompt, which a chat model gets as the user's turn. It may be repeated."),
    ] = None,
    overrides: Overrides = None,
    out: Out = None,
    overwrite: Overwrite = False,
) -> None:
    """Generate a completion for each prompt. Choose the decoder with decoder.name=sample and its keys."""
    from alignkit.api.infer.commands import stream_generations

    rows = stream_generations(model, prompts, overrides or (), out, overwrite, prompt or None)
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
