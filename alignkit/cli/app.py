"""The `alignkit` command. Heavy imports are inside the commands, so that `--help` prints at once."""

import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import alignkit
from alignkit.cli.console import all_ranks_together, is_main_process, reporting
from alignkit.core.escaping import visible, visible_json


class _Commands(TyperGroup):
    """Shows control characters in Typer's usage errors as text: they quote arguments, such as file names."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:  # the class of usage errors is click's or Typer's, depending on the version
            if hasattr(error, "format_message") and hasattr(error, "message"):
                error.message = visible(error.message)
            raise


app = typer.Typer(
    cls=_Commands,
    help="Alignment fine-tuning from one recipe file.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
data = typer.Typer(help="Make and inspect training data.", no_args_is_help=True)
app.add_typer(data, name="data")

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, a shipped recipe, or a run folder.")]
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id, or a model, adapter or run folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, as key=value.")]
Models = Annotated[list[str], typer.Argument(metavar="MODEL... [KEY=VALUE]...", help="The models, then overrides.")]
Sources = Annotated[
    list[str], typer.Argument(metavar="SOURCE... [KEY=VALUE]...", help="Files, Hub ids or a YAML file, then overrides.")
]
Out = Annotated[Path | None, typer.Option(help="The JSON Lines file to write; by default, stdout.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace --out if it exists.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run code from the base model's repository.")]


@app.command()
def init(
    name: Annotated[str, typer.Argument(metavar="METHOD", help="A method; or `recipes`, to copy all shipped files.")],
    out: Annotated[Path | None, typer.Option(help="The file to write, by default stdout; or the folder.")] = None,
) -> None:
    """Write a short, commented recipe to start from."""
    from alignkit.api.recipes import starting

    text = starting.init(name, out=out)
    _print(f"{out}\n" if out else text, end="")


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A config of TRL, LLaMA-Factory or axolotl.")],
    out: Annotated[Path | None, typer.Option(help="The recipe to write; by default, stdout.")] = None,
    method: Annotated[str | None, typer.Option(help="The method, which a config of TRL does not name.")] = None,
    num_processes: Annotated[
        int, typer.Option("--num-processes", "--num_processes", help="The number of devices that the config ran on.")
    ] = 1,
) -> None:
    """Turn another toolkit's config into a recipe with the same effective batch size, and list what is left out."""
    from alignkit.api.recipes.importing import import_recipe

    text = import_recipe(file, out=out, method=method, num_processes=num_processes)
    _print(f"{out}\n" if out else text, end="")


@app.command()
def schema() -> None:
    """Print a JSON Schema of recipes, for editors."""
    from alignkit.api.recipes import starting

    _print_json(starting.schema())


@app.command()
def train(
    recipe: RecipeName,
    overrides: Overrides = None,
    deepspeed: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A DeepSpeed config, for a launch with torchrun.")
    ] = None,
) -> None:
    """Train a model from a recipe, or resume its run, and print the run's summary."""
    if deepspeed:
        os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_CONFIG_FILE=str(deepspeed))
    with redirect_stdout(sys.stderr), all_ranks_together():  # DeepSpeed logs to stdout
        summary = alignkit.train(recipe, overrides or ())
    if is_main_process():
        _print_json(summary)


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
) -> None:
    """Check a recipe without loading weights: show the data, a memory estimate and all that would fail."""
    text = alignkit.check(recipe, overrides or (), backend=backend, num_processes=num_processes, gpu_memory=gpu_memory)
    _print(text)


@app.command()
def prefetch(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Download a recipe's models and datasets and tokenise them, so that the run needs no network."""
    _print_json(alignkit.prefetch(recipe, overrides or ()))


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
    _consume(rows, to_stdout=out is None)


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
    _consume(rows, to_stdout=out is None)


@app.command("eval")
def evaluate(
    arguments: Models,
    data: Annotated[str, typer.Option(help="A file, glob or Hub id with prompts, texts or pairs.")],
    out: Annotated[Path, typer.Option(help="The folder for the metrics, the report and the generations.")],
) -> None:
    """Evaluate models, or files of completions, against the first. Set metrics=[...], decoder.*, reward= and judge=."""
    models, overrides = _names_and_overrides(arguments)
    result = alignkit.eval(models, data, overrides, out=out)
    from alignkit.evaluation.tables import as_markdown

    _print(as_markdown(result))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders of runs, pipelines or evaluations.")],
    out: Annotated[Path | None, typer.Option(help="The page to write; by default, report.html.")] = None,
) -> None:
    """Write an offline HTML page with curves, metrics and completions, and print its path. Several runs overlay."""
    _print(alignkit.report(runs, out=out))


@app.command()
def index(
    out: Annotated[Path, typer.Option(help="The index's folder. One that exists is brought up to date.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="CORPUS... [KEY=VALUE]...", help="Files or folders, then overrides.")
    ] = None,
) -> None:
    """Build a retrieval index from text, Markdown or JSON Lines. Set encoder=, unit=token, remove= and more."""
    corpora, overrides = _names_and_overrides(arguments or [])
    _print_json(alignkit.index(corpora, overrides, out=out))


@app.command()
def merge(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run or adapter folder, or an adapter's Hub id.")],
    out: Annotated[Path, typer.Option(help="The new folder for the model.")],
    dtype: Annotated[str | None, typer.Option(help="float32 or bfloat16; by default, that of the training.")] = None,
    trust_remote_code: Trust = False,
) -> None:
    """Write a plain transformers model with the adapter merged in, and print how far its logits drift."""
    _print_json(alignkit.merge(run, out=out, dtype=dtype, trust_remote_code=trust_remote_code))


@app.command()
def push(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A finished run or pipeline, or prepared data.")],
    repo_id: Annotated[str, typer.Argument(metavar="REPO_ID", help="The repository, as owner/name.")],
    public: Annotated[
        bool, typer.Option("--public", help="Make a new repository public, or push to a public one.")
    ] = False,
    merged: Annotated[bool, typer.Option("--merged", help="Push a plain model with the adapter merged in.")] = False,
    base_model: Annotated[
        str | None, typer.Option(help="The base model's Hub id, if the run trained on a local copy.")
    ] = None,
    license: Annotated[
        str | None, typer.Option(help="The licence, such as apache-2.0; by default, the base model's.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be uploaded, and send nothing.")] = False,
    trust_remote_code: Trust = False,
) -> None:
    """Upload the adapter, tokenizer, recipe and card, or prepared data, to the Hugging Face Hub in one commit."""
    result = alignkit.push(
        run,
        repo_id,
        private=not public,
        merged=merged,
        base_model=base_model,
        license=license,
        dry_run=dry_run,
        trust_remote_code=trust_remote_code,
    )
    _print_json(result)


@data.command()
def prepare(
    arguments: Sources,
    out: Annotated[Path, typer.Option(help="The new folder for the rows, the manifest and the card.")],
) -> None:
    """Convert, clean and split a dataset. Set output=, pairs=all, test_fraction=, format=, columns= and more."""
    sources, overrides = _names_and_overrides(arguments)
    _print_json(alignkit.prepare(sources, overrides, out=out))


@data.command()
def audit(
    arguments: Sources,
    model: Annotated[
        str | None, typer.Option(help="Count this model's tokens, and what max_length=N would truncate.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A folder for audit.json and a report.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 if there is a finding.")] = False,
) -> None:
    """Audit a dataset: show counts, lengths, biases, duplicates, cycles, leaks and control tokens, with examples."""
    from alignkit.evaluation.audit_tables import audit_tables, finding_lines
    from alignkit.evaluation.tables import markdown

    sources, overrides = _names_and_overrides(arguments)
    result = alignkit.audit(sources, overrides, model=model, out=out)
    if as_json:
        _print(json.dumps(result, indent=2))
    else:
        _print(markdown(audit_tables(result), finding_lines(result)))
    if strict and result["findings"]:
        raise typer.Exit(1)


@data.command()
def label(
    arguments: Models,
    prompts: Annotated[str, typer.Option(help="A file, glob or Hub id with a prompt in each row.")],
    out: Annotated[Path, typer.Option(help="The folder for the votes. A recipe can name it as a source.")],
    judge: Annotated[str | None, typer.Option(help="A reward model or file.py:function. Without it, you vote.")] = None,
) -> None:
    """Generate completions, and have a person or a judge compare them in pairs. Run it again to continue."""
    models, overrides = _names_and_overrides(arguments)
    _print_json(alignkit.label(models, prompts, overrides, out=out, judge=judge))


@app.command("list")
def list_(
    kind: Annotated[str, typer.Argument(metavar="KIND", help="methods, decoders, metrics or recipes.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the methods, decoders, metrics or shipped recipes."""
    from alignkit.api.recipes.catalog import list_names

    entries = list_names(kind)
    if as_json:
        _print(json.dumps(entries, indent=2))
        return
    width = max(len(entry["name"]) for entry in entries)
    for entry in entries:
        _print(f"{entry['name']:<{width}}  {entry['description']}")


def _names_and_overrides(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Separate names of models or files from `key=value` overrides. A path that exists is a name, even with `=`."""
    names = []
    overrides = []
    for argument in arguments:
        if "=" in argument and not os.path.exists(argument):  # noqa: PTH110
            overrides.append(argument)
        else:
            names.append(argument)
    return names, overrides


def _print(text: object, end: str = "\n") -> None:
    """Print a command's result, which may quote users' rows and file names."""
    print(visible(str(text)), end=end)


def _print_json(result: dict[str, Any]) -> None:
    """Print a command's result as JSON."""
    print(json.dumps(result, indent=2))


def _consume(rows: Iterator[dict[str, Any]], to_stdout: bool) -> None:
    """Run a stream of rows to its end. With --out, the stream writes the file itself."""
    from alignkit.core.files import json_line

    for row in rows:
        if to_stdout:
            sys.stdout.write(visible_json(json_line(row)))


def main() -> None:
    """Run the `alignkit` command, with logs and error messages on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # results quote users' text, which the locale may not cover
    with reporting():
        app(prog_name="alignkit")
