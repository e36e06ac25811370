"""Make a run longer, as `alignkit train --extend` does. The run's record lists each time that this was done."""

import logging
from collections.abc import Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any, TypedDict

from alignkit.api.publish.publishing import PUSHES
from alignkit.core.errors import UserError
from alignkit.core.files import EARLIER_FOLDER
from alignkit.evaluation.report import REPORT
from alignkit.evaluation.results import GENERATIONS, VERDICT_SAMPLES

logger = logging.getLogger(__name__)

#: The keys that decide how long a run is, and that `--extend` may change.
LENGTH_KEYS = ("train.max_steps", "train.num_train_epochs", "train.early_stopping_patience")
#: The files of a finished run that describe its export, and that an extension outdates. The summary marks the run as
#: finished, and so goes last.
OUTDATED_FILES = (REPORT, GENERATIONS, VERDICT_SAMPLES, PUSHES, "summary.json")


class Extension(TypedDict):
    """One change of a run's length."""

    #: The number of steps that had been trained.
    step: int
    #: The step whose model the run had exported, if it had finished. Its checkpoint is never pruned.
    exported_step: int | None
    #: The old and the new value of each key that changed.
    changes: dict[str, list[Any]]
    date: str


def exported_step(summary: Mapping[str, Any]) -> int:
    """The step whose model a finished run has exported: the last one, unless it has loaded its best."""
    return int(summary.get("exported_step", summary["steps"]))


def require_longer(extension: Extension, total_steps: int, max_steps: int | None) -> None:
    """Refuse a new length that leaves a finished run no step to train. An unfinished run may end where it stands."""
    has_finished = extension["exported_step"] is not None
    least_steps = extension["step"] + 1 if has_finished else extension["step"]
    if total_steps >= least_steps:
        return
    advice = "Give the new total, not the number to add."
    if max_steps and "train.max_steps" not in extension["changes"]:
        advice = "train.max_steps overrides the epochs, so raise it, or set it to null."
    raise UserError(
        f"--extend: the run has trained {extension['step']} steps, and the recipe now asks for {total_steps}. {advice}"
    )


def reopen(run: Path, summary: Mapping[str, Any], exports: Sequence[Path]) -> None:
    """Turn a finished run into an unfinished one. Its exports, and the files that describe them, are set aside."""
    earlier = run / EARLIER_FOLDER / f"step-{summary['steps']:08d}"
    earlier.mkdir(parents=True, exist_ok=True)
    for path in (*exports, *(run / name for name in OUTDATED_FILES)):
        if path.exists():
            # The same step may have been set aside before, if a kill came in the middle of this.
            names = chain([path.name], (f"{path.name}-{number}" for number in count(2)))
            path.rename(next(earlier / name for name in names if not (earlier / name).exists()))
    logger.info("Extending the run. What it had exported after step %d is now in %s.", summary["steps"], earlier)
