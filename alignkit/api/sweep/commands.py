"""The function `alignkit.sweep`. A mistake in the grid or in a common key is reported before torch loads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from alignkit.api.train.python_objects import is_object
from alignkit.config.grid import Grid, list_advice
from alignkit.config.pipelines import lookup, training_recipes
from alignkit.config.recipes import Overrides, PathLike, RecipeLike, blamed_on, read_recipe
from alignkit.config.schema import Recipe
from alignkit.core.connection import HUB
from alignkit.core.errors import UserError
from alignkit.core.user_code import no_silent_exit
from alignkit.methods import METHODS


@HUB.falling_back_to_cache()
@no_silent_exit()
def sweep(
    recipe: RecipeLike,
    overrides: Overrides,
    *,
    out: PathLike,
    metric: str | None = None,
    greater_is_better: bool | None = None,
    restart_processes: bool = False,
) -> dict[str, Any]:
    """Train a run for each combination of the overrides' lists, in subfolders of `out`. Calling it again resumes.

    Returns the content of `sweep.json`, whose `runs` are ranked by `metric`, with the folder of the `best` and the
    path of the `report`. A run that fails has an `error` there, and the others are still trained.

    In a launch of several processes, a failure may leave the others stuck in a collective operation. With
    `restart_processes`, each of them then starts the whole Python program again, which goes on with the next run.
    Without it, the error is raised, and the next call trains the remaining runs first.
    """
    grid = Grid(overrides)
    values = read_recipe(recipe)
    with blamed_on(recipe):
        points = grid.points(values)
        for point in points:
            try:
                _check_keys(point.recipe)
            except UserError as error:
                keys_of_lists = [key for key in grid.flat_keys if f"{key}: should be a valid list" in str(error)]
                lines = [f"with {point}: {error}", *map(list_advice, keys_of_lists)]
                raise UserError("\n".join(lines)) from None
    from alignkit.api.sweep.running import Sweep

    folder = Path(out).expanduser()
    return Sweep(folder, values, grid, points, metric, greater_is_better).run(restart_processes)


def _check_keys(values: Mapping[str, Any]) -> None:
    if "prepare" in values:
        raise UserError("this is a preparation of data, and a sweep needs a recipe that trains.")
    recipes = training_recipes(values)
    if not recipes:
        raise UserError("no stage of this pipeline trains, so a sweep would have nothing to rank.")
    for section, recipe in recipes.items():
        for key in ("method", "method.name", "model", "model.name", "model.tokenizer"):
            if is_object(lookup(recipe, key)):
                raise UserError(f"{key}: a sweep takes this by its name, such as a folder or file.py:Class.")
        METHODS.check(Recipe.parse(recipe, section).method.name)
