"""Where a model came from: what its training started from, and which rewards it was trained against."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from alignkit.config.schema import Reward
from alignkit.core.errors import UserError
from alignkit.models.exports import further_exports
from alignkit.models.locate import ModelSource, locate
from alignkit.rewards.functions import names_function


def starting_model(files: ModelSource) -> dict[str, Any] | None:
    """Its `name` and `revision`, as far as they are known."""
    if recipe := files.recipe:
        if recipe["model"].get("from_config") is not None:
            return None
        name = Path(recipe["model"]["name"])
        # The stages of a pipeline move together.
        is_stage = name.is_absolute() and name.parent == Path(recipe["output_dir"]).absolute().parent
        moved = Path(str(files)).parents[1] / name.name
        return {
            "name": str(moved) if is_stage and moved.exists() else recipe["model"]["name"],
            "revision": recipe["model"]["revision"],
        }
    return {"name": files.base, "revision": files.revision} if files.adapter else None


def training_rewards(files: ModelSource) -> list[Any]:
    """The sources of its own run, and of the runs that it continues, as far as they can still be found."""
    sources, seen = [], set()
    with suppress(UserError):
        while (recipe := files.recipe) and str(files) not in seen:
            seen.add(str(files))
            sources += [reward["source"] for reward in recipe.get("reward") or ()]
            run = Path(str(files)).parent
            for name in further_exports(run):  # a model that was trained against it, and where that one started
                opponents = [run / name, recipe["method"].get(name)]
                sources += [str(opponent) for opponent in opponents if opponent and Path(opponent).exists()]
            start = starting_model(files)
            if start and Path(start["name"]).is_dir():
                files = locate(start["name"], trust_remote_code=files.trust_remote_code)
    return sources


def shared_sources(sources: Iterable[Reward], others: Iterable[Any]) -> list[str]:
    """Those of `sources` that are among `others`, under whatever name."""
    known = set(map(_identity, others))
    return [str(getattr(r.source, "__name__", r.source)) for r in sources if _identity(r.source) in known]


def _identity(source: Any) -> Any:
    if callable(source):
        return source
    if names_function(source):
        place, _, name = source.rpartition(":")
        return str(Path(place).resolve()), name
    with suppress(UserError):  # the reward of an earlier run may be gone
        return locate(source).fingerprint
    return source
