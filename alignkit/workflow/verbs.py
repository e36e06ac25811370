"""The verbs on recipes and folders. A fault in a recipe's common keys is reported before torch is imported."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from alignkit.config.comparison import Comparison, by_short_names
from alignkit.config.hardware import Hardware
from alignkit.config.indexing import Indexing
from alignkit.config.pipelines import unfold
from alignkit.config.preparation import Prepare
from alignkit.config.recipes import Overrides, PathLike, RecipeLike, apply_overrides, blamed_on, read_recipe
from alignkit.config.schema import Hub, Label, Recipe
from alignkit.core.connection import HUB
from alignkit.core.errors import UserError
from alignkit.core.files import atomic
from alignkit.core.user_code import no_silent_exit
from alignkit.methods import METHODS

if TYPE_CHECKING:
    from alignkit.workflow.checking import CheckReport
    from alignkit.workflow.job import Job
    from alignkit.workflow.pipeline import Pipeline, PipelineReport


@HUB.falling_back_to_cache()
@no_silent_exit()
def train(recipe: RecipeLike, overrides: Overrides = ()) -> dict[str, Any]:
    """Train, or resume, and return the run's summary with its `output_dir`. A finished run is left as it is.

    `recipe` is a YAML file, a shipped recipe's name, a run folder, or a mapping in which a `datasets.Dataset` may
    stand for any source and a callable for any reward. `overrides` are `key=value` strings, or a mapping of dotted
    keys to values. A pipeline's summary holds those of its `stages`.
    """
    values = read_recipe(recipe, overrides)
    if "stages" in values:
        return _pipeline(recipe, values).run()
    job = _job(recipe, values)
    from alignkit.workflow.training import run_job

    return run_job(job)


@HUB.falling_back_to_cache()
def check(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    backend: str | None = None,
    num_processes: int = 1,
    gpu_memory: float | None = None,
) -> "CheckReport | PipelineReport":
    """Find what would fail, without loading weights. Printing the result shows what would be trained.

    Memory is estimated for `num_processes` under `backend`, on GPUs of `gpu_memory` GiB or else this machine's device.
    """
    hardware = Hardware.parse({"backend": backend, "num_processes": num_processes, "gpu_memory": gpu_memory})
    return _check(recipe, overrides, hardware, lambda work: None)


def prefetch(recipe: RecipeLike, overrides: Overrides = ()) -> dict[str, Any]:
    """Check the recipe, download its models and data, and tokenise. It can then train without a network."""
    from alignkit.workflow.prefetching import Prefetcher

    _check(recipe, overrides, Hardware(), prefetcher := Prefetcher())
    return vars(prefetcher)


@HUB.falling_back_to_cache()
def merge(run: PathLike, *, out: PathLike, dtype: str | None = None, trust_remote_code: bool = False) -> dict[str, Any]:
    """Write a run's or an adapter's model as a plain transformers folder, and return the drift of its logits."""
    folder = Path(out).expanduser()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{out} exists. Choose another folder.")
    from alignkit.hub.merge import merge_into
    from alignkit.models.locate import locate

    files = locate(os.path.expanduser(run), trust_remote_code=trust_remote_code)  # noqa: PTH111 (it may be a Hub id)
    with atomic(folder.resolve()) as scratch:
        return {"output_dir": str(folder), **merge_into(scratch, files, dtype)}


@HUB.falling_back_to_cache()
def push(
    run: PathLike,
    repo_id: str,
    *,
    private: bool = True,
    merged: bool = False,
    base_model: str | None = None,
    license: str | None = None,
    dry_run: bool = False,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Upload a finished run's adapter, tokenizer, recipe and card, or a prepared folder, in one commit.

    The options are a recipe's `hub`.
    """
    options = {"private": private, "merged": merged, "base_model": base_model, "license": license}
    hub = Hub.parse({"repo_id": repo_id, **options})
    from alignkit.curation.preparation import MANIFEST
    from alignkit.hub.finished import open_run
    from alignkit.workflow import publishing

    if ((folder := Path(run).expanduser()) / MANIFEST).is_file():
        return publishing.push_data(folder, hub, dry_run)
    return publishing.push(open_run(str(folder), trust_remote_code), hub, dry_run)


@HUB.falling_back_to_cache()
@no_silent_exit()
def label(
    models: PathLike | Sequence[PathLike] | Mapping[str, PathLike],
    prompts: Any,
    overrides: Overrides = (),
    *,
    out: PathLike,
    judge: Any = None,
) -> dict[str, Any]:
    """Sample answers from `models`, have them compared two at a time, and return the tally with Elo ratings.

    `judge` is a reward as in a recipe; without one, a person votes at the terminal. The votes go to the folder `out`,
    which a recipe can name as a source. Calling it again continues.
    """
    source = prompts if isinstance(prompts, Mapping) else {"path": prompts}
    options = Label.parse(apply_overrides({"models": models, "prompts": source, "judge": judge}, overrides))
    from alignkit.workflow.labelling import Labelling

    return Labelling(options, Path(out).expanduser()).run()


@HUB.falling_back_to_cache()
@no_silent_exit()
def evaluate(
    models: PathLike | Sequence[PathLike] | Mapping[str, Any], data: Any, overrides: Overrides = (), *, out: PathLike
) -> dict[str, Any]:
    """Compare models, or files of ready generations, on the rows of `data`. The first is the baseline.

    `overrides` choose the `metrics`, the `decoder`, a `reward` and a `judge`. The folder `out` gets the result as
    `eval.json`, a report, and the generations, which a later call finds again.
    """
    source = data if isinstance(data, Mapping) else {"path": data}
    options = Comparison.parse(apply_overrides({"models": by_short_names(models), "data": source}, overrides))
    from alignkit.workflow.comparing import compare

    return compare(options, Path(out).expanduser())


@HUB.falling_back_to_cache()
def index(corpus: Any, overrides: Overrides = (), *, out: PathLike) -> dict[str, Any]:
    """Build or update the index in `out`, and return its counts. Only text that it does not have yet is embedded.

    `corpus` is a file, glob or folder, or a list of them; or a `datasets.Dataset` or list of rows with a `text`. The
    index follows what has changed in them, and what is deleted from a folder. It keeps all other files' passages.
    """
    options = Indexing.parse(apply_overrides({}, overrides))
    listed = [corpus] if isinstance(corpus, str | os.PathLike) else corpus
    are_paths = all(isinstance(item, str | os.PathLike) for item in listed)
    names, rows = (list(map(str, listed)), None) if are_paths else ([], listed)
    from alignkit.workflow.indexing import update_index

    return update_index(names, rows, options, Path(out).expanduser())


def report(runs: PathLike | Sequence[PathLike], *, out: PathLike | None = None) -> Path:
    """Write one offline page for runs, pipelines or evaluations, with their curves overlaid. Returns its path.

    By default that is `report.html`: in the folder if there is one, and else in the working folder.
    """
    from alignkit.evaluation.report import REPORT, write_report

    folders = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    path = Path(out).expanduser() if out else folders[0] / REPORT if len(folders) == 1 else Path(REPORT)
    write_report(folders, path)
    return path


@no_silent_exit()
def _check(
    recipe: RecipeLike, overrides: Overrides, hardware: Hardware, visit: Callable[[Any], None]
) -> "CheckReport | PipelineReport":
    values = read_recipe(recipe, overrides)
    if "stages" in values:
        return _pipeline(recipe, values).check(hardware, visit)
    job = _job(recipe, values)
    from alignkit.workflow.checking import check_job
    from alignkit.workflow.run_folder import RunFolder

    folder = RunFolder(job)
    if folder.inspect() is None:
        folder.require_same_tokens(None)
    report = check_job(job, hardware)
    visit(job)
    return report


def _job(recipe: RecipeLike, values: Mapping[str, Any]) -> "Job":
    with blamed_on(recipe):
        if "prepare" in values:
            raise UserError("this is a preparation of data. Run it with `alignkit data prepare`.")
        parsed = Recipe.parse(values)
        METHODS.check(parsed.method.name)
        from alignkit.workflow.job import Job

        return Job(parsed)


def _pipeline(recipe: RecipeLike, values: Mapping[str, Any]) -> "Pipeline":
    with blamed_on(recipe):
        for stage in unfold(values):
            if stage.kind == "prepare":
                Prepare.parse(stage.values, f"stages.{stage.name}.prepare")
            elif stage.kind == "label":
                Label.parse(stage.values, f"stages.{stage.name}.label")
            else:
                METHODS.check(Recipe.parse(stage.values | {"output_dir": "-"}, f"stages.{stage.name}").method.name)
    from alignkit.workflow.pipeline import Pipeline

    return Pipeline(values)
