"""Make a run longer, as `alignkit train --extend` does. The run's record lists each time that this was done."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from alignkit.api.publish.publishing import PUSHES
from alignkit.core.errors import UserError
from alignkit.core.files import remove
from alignkit.core.hashing import file_fingerprint
from alignkit.evaluation.report import REPORT
from alignkit.evaluation.results import GENERATIONS, VERDICT_SAMPLES

logger = logging.getLogger(__name__)

#: The keys that decide how long a run is, and that `--extend` may change.
LENGTH_KEYS = ("train.max_steps", "train.num_train_epochs")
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
    """Refuse a new length that leaves no step to train."""
    if total_steps > extension["step"]:
        return
    advice = "Give the new total, not the number to add."
    if max_steps and "train.max_steps" not in extension["changes"]:
        advice = "train.max_steps overrides the epochs, so raise it, or set it to null."
    raise UserError(
        f"--extend: the run has trained {extension['step']} steps, and the recipe now asks for {total_steps}. {advice}"
    )


def reopen(run: Path, summary: Mapping[str, Any], export: Path) -> None:
    """Turn a finished run into an unfinished one. What described its end is kept under `earlier/`."""
    earlier = run / "earlier" / f"step-{summary['steps']:08d}"
    earlier.mkdir(parents=True, exist_ok=True)
    card = export / "README.md"
    if card.is_file() and file_fingerprint(card) != summary["card_fingerprint"]:
        (earlier / card.name).write_bytes(card.read_bytes())
        logger.warning("The new export gets a new model card. The one that you edited is kept in %s.", earlier)
    for name in OUTDATED_FILES:
        if (run / name).exists():
            remove(earlier / name)
            (run / name).rename(earlier / name)
