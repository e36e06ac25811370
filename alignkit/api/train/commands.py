"""The functions `alignkit.train`, `check` and `prefetch`. A mistake in a recipe is reported before torch loads."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from alignkit.config.hardware import Hardware
from alignkit.config.pipelines import unfold
from alignkit.config.preparation import Prepare
from alignkit.config.recipes import Overrides, RecipeLike, blamed_on, read_recipe
from alignkit.config.schema import Label, Recipe
from alignkit.core.connection import HUB
from alignkit.core.errors import UserError
from alignkit.core.user_code import no_silent_exit
from alignkit.methods import METHODS

if TYPE_CHECKING:
    from alignkit.api.train.checking import CheckReport
    from alignkit.api.train.pipeline import Pipeline, PipelineReport
    from alignkit.api.train.resolved_recipe import ResolvedRecipe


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
    resolved = _resolve(recipe, values)
    from alignkit.api.train.training import run_training

    return run_training(resolved)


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
    from alignkit.api.train.prefetching import Prefetcher

    prefetcher = Prefetcher()
    _check(recipe, overrides, Hardware(), prefetcher)
    return vars(prefetcher)


@no_silent_exit()
def _check(
    recipe: RecipeLike, overrides: Overrides, hardware: Hardware, visit: Callable[[Any], None]
) -> "CheckReport | PipelineReport":
    """Check a recipe or a pipeline. `visit` is given each run and labelling stage that has yet to be done."""
    values = read_recipe(recipe, overrides)
    if "stages" in values:
        return _pipeline(recipe, values).check(hardware, visit)
    resolved = _resolve(recipe, values)
    from alignkit.api.train.checking import check_training
    from alignkit.api.train.run_folder import RunFolder

    folder = RunFolder(resolved)
    if folder.inspect() is None:
        folder.require_same_tokens(None)
    report = check_training(resolved, hardware)
    visit(resolved)
    return report


def _resolve(recipe: RecipeLike, values: Mapping[str, Any]) -> "ResolvedRecipe":
    with blamed_on(recipe):
        if "prepare" in values:
            raise UserError("this is a preparation of data. Run it with `alignkit data prepare`.")
        parsed = Recipe.parse(values)
        METHODS.check(parsed.method.name)
        from alignkit.api.train.resolved_recipe import ResolvedRecipe

        return ResolvedRecipe(parsed)


def _pipeline(recipe: RecipeLike, values: Mapping[str, Any]) -> "Pipeline":
    """Check the keys of every stage, and only then import the code that runs them."""
    with blamed_on(recipe):
        for stage in unfold(values):
            if stage.kind == "prepare":
                Prepare.parse(stage.values, f"stages.{stage.name}.prepare")
            elif stage.kind == "label":
                Label.parse(stage.values, f"stages.{stage.name}.label")
            else:
                METHODS.check(Recipe.parse(stage.values | {"output_dir": "-"}, f"stages.{stage.name}").method.name)
    from alignkit.api.train.pipeline import Pipeline

    return Pipeline(values)
