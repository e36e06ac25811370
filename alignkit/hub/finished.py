"""A finished run, as `merge` and `push` read it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignkit.core.errors import UserError
from alignkit.core.files import read_versioned
from alignkit.evaluation.results import SUMMARY_KEYS
from alignkit.hub.card import Base
from alignkit.models.exports import further_exports, require_intact
from alignkit.models.locate import RUN_FORMAT, ModelSource, locate


@dataclass(frozen=True)
class FinishedRun:
    source: ModelSource
    recipe: dict[str, Any]
    summary: dict[str, Any]

    @classmethod
    def of(cls, files: ModelSource) -> "FinishedRun | None":
        """None for a model that lies in no run's folder."""
        summary = Path(str(files)).parent / "summary.json"
        if files.recipe is None or not summary.is_file():
            return None
        require_intact(Path(str(files)))
        record = read_versioned(summary, RUN_FORMAT, **SUMMARY_KEYS)
        name = Path(str(files)).name
        if own_entries := further_exports(summary.parent).get(name):
            return cls(files, recipe_of_further_model(files.recipe, name), record | own_entries)
        return cls(files, files.recipe, record)

    @property
    def output(self) -> Path:
        """Its `adapter` or `model` folder."""
        return Path(str(self.source))

    @property
    def base(self) -> Base | None:
        return Base.of(self.summary["base_model"], self.summary["model_revision"])


def recipe_of_further_model(recipe: dict[str, Any], name: str) -> dict[str, Any]:
    """A run's recipe as the card of its further model `name` reads it: with the method of that name."""
    return recipe | {"method": {"name": name}}


def open_run(name: str, trust_remote_code: bool) -> FinishedRun:
    require_intact(Path(name))
    run = FinishedRun.of(locate(name, trust_remote_code=trust_remote_code)) if Path(name).is_dir() else None
    if run is None:
        raise UserError(f"{name} is no folder of a finished run or pipeline, or of prepared data. Name one.")
    return run
