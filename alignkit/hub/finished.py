"""A finished run, as `merge` and `push` read it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignkit.core.errors import UserError
from alignkit.core.files import read_versioned
from alignkit.evaluation.results import SUMMARY_KEYS
from alignkit.hub.card import Base
from alignkit.models.exports import require_intact
from alignkit.models.locate import DISCRIMINATOR, RUN_FORMAT, ModelSource, locate


@dataclass(frozen=True)
class FinishedRun:
    files: ModelSource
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
        if Path(str(files)).name == DISCRIMINATOR and DISCRIMINATOR in record:
            return cls(files, as_discriminator(files.recipe), record | record[DISCRIMINATOR])
        return cls(files, files.recipe, record)

    @property
    def output(self) -> Path:
        """Its `adapter` or `model` folder."""
        return Path(str(self.files))

    @property
    def base(self) -> Base | None:
        return Base.of(self.summary["base_model"], self.summary["model_revision"])


def as_discriminator(recipe: dict[str, Any]) -> dict[str, Any]:
    """A GAN's recipe, as its discriminator's card should read it."""
    return recipe | {"method": {"name": DISCRIMINATOR}}


def open_run(name: str, trust_remote_code: bool) -> FinishedRun:
    require_intact(Path(name))
    run = FinishedRun.of(locate(name, trust_remote_code=trust_remote_code)) if Path(name).is_dir() else None
    if run is None:
        raise UserError(f"{name} is no folder of a finished run or pipeline, or of prepared data. Name one.")
    return run
