"""Find the checkpoint that a model's name stands for, as an ordinary export.

A checkpoint's folder stands for itself, and the folder of an unfinished run for its newest whole checkpoint. Such a
name changes its meaning while the run goes on, and loses it when the checkpoint is pruned. `UsedCheckpoints` fixes the
meaning: for one command in memory, and for a training run by a copy in that run's folder.
"""

import logging
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from alignkit.core.errors import DamagedFile, UserError
from alignkit.core.files import read_versioned, remove, staged, write_json
from alignkit.models.exports import find_damage
from alignkit.models.run_records import PIPELINE_FORMAT, PIPELINE_RECORD, RUN_RECORD, SUMMARY

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
#: The subfolder of a run with its copies of other runs' checkpoints, and the file there that lists their names.
COPIES = "used_checkpoints"
NAMES = "names.json"
#: The file that describes one such copy.
COPY_RECORD = "checkpoint.json"
#: The function that exports a checkpoint. It needs the engine and the methods, which lie above this package.
EXPORT_FUNCTION = "alignkit.hub.checkpoint_export:export_checkpoint"

_active: ContextVar["UsedCheckpoints | None"] = ContextVar("used_checkpoints", default=None)


class DamagedCheckpoint(DamagedFile):
    """A checkpoint's weights or its state are missing, or are not as they were written."""


@dataclass(frozen=True)
class CheckpointModel:
    """A checkpoint that has been exported as a model."""

    #: The checkpoint's folder and its run's. Either may have been removed since.
    folder: Path
    run: Path
    #: The exported `adapter` or `model`, in the cache or among a run's copies.
    export: Path
    #: Identifies the checkpoint's weights and all else that decides the export.
    fingerprint: str
    #: The content of the run's `run.json`.
    record: dict[str, Any]
    #: The entries of a run's summary that a card and a merge need, as they were at the checkpoint's step.
    summary: dict[str, Any]

    @property
    def step(self) -> int:
        """The number of steps that had been trained."""
        return int(self.summary["steps"])

    def export_in(self, run: Path) -> Path:
        """Where a run that uses this model keeps its copy of the export."""
        return run.resolve() / COPIES / f"step-{self.step:08d}-{self.fingerprint[:8]}" / self.export.name


class UsedCheckpoints:
    """The checkpoints that names have stood for. While it is `active`, a name keeps its first meaning."""

    def __init__(self, run: Path | None = None) -> None:
        """`run` is the folder of the training run that uses them. Once it has a checkpoint, its own copies serve."""
        self._run = run
        self._outer = _active.get()
        self.by_name: dict[str, CheckpointModel] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """A block in which `locate` finds checkpoints through this object."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def find(self, name: str, trust_remote_code: bool) -> CheckpointModel | None:
        """The checkpoint that `name` stands for, or None if it names another sort of model."""
        if name in self.by_name:
            return self.by_name[name]
        copy = copy_of(name, self._run) if self._run else None
        if copy:
            model: CheckpointModel | None = _read_copy(copy)
        elif self._outer:
            model = self._outer.find(name, trust_remote_code)
        else:
            model = _find(name, trust_remote_code)
        if model is None:
            return None
        if copy:
            logger.info("%s: keeping to its checkpoint after step %d, as when the run began.", name, model.step)
        self.by_name[name] = model
        return model

    def copy_into_run(self) -> None:
        """Copy the exports into the run's folder, which must be locked. Copies that no checkpoint needs are removed."""
        assert self._run is not None
        copies = self._run / COPIES
        names = _read_names(self._run)
        if not names:
            remove(copies)
        for name, model in self.by_name.items():
            copy = model.export_in(self._run).parent
            if not copy.exists():
                _write_copy(model, copy)
            path = os.path.abspath(name)  # noqa: PTH100 (a link such as `latest` may come to point elsewhere)
            names[path] = {"from_run": os.path.relpath(path, self._run), "copy": copy.name}
        if names:
            write_json(copies / NAMES, {"format_version": FORMAT_VERSION, "names": names})


def find_checkpoint(name: str, trust_remote_code: bool) -> CheckpointModel | None:
    """The checkpoint that a model's name stands for, exported. None if it names another sort of model."""
    used = _active.get() or UsedCheckpoints()
    return used.find(name, trust_remote_code)


def copy_of(name: str, run: Path) -> Path | None:
    """The folder of the run's copy of the checkpoint that `name` stood for when the run began, if there is one."""
    path = os.path.abspath(name)  # noqa: PTH100
    # A recipe's relative path stays as typed once its folder is gone, so only its ending can be compared.
    is_gone = not Path(name).is_absolute() and not Path(name).exists()
    ending = "".join(f"{os.sep}{part}" for part in Path(name).parts if part != "..")
    for recorded_path, entry in _read_names(run).items():
        moved_with_run = os.path.abspath(run / entry["from_run"])  # noqa: PTH100
        if path in (recorded_path, moved_with_run) or (is_gone and recorded_path.endswith(ending)):
            return run.resolve() / COPIES / str(entry["copy"])
    return None


def _find(name: str, trust_remote_code: bool) -> CheckpointModel | None:
    path = Path(name).resolve()
    if not name or (path / "config.json").is_file() or (path / "adapter_config.json").is_file():
        return None
    if (path / COPY_RECORD).is_file() and path.parent.name == COPIES:
        return _read_copy(path)

    is_in_checkpoints = path.parent.name == "checkpoints" and _is_run(path.parent.parent)
    if not _is_run(path) and (is_in_checkpoints or any(path.glob("policy.weights*.safetensors"))):
        return _named_checkpoint(path, trust_remote_code)

    run = _run_named_for_its_newest(path)
    if run is None:
        return None
    model = _newest_checkpoint(run, trust_remote_code)
    if model is not None:
        logger.info("%s: using its newest checkpoint, after step %d (%s).", name, model.step, model.folder)
    return model


def _run_named_for_its_newest(path: Path) -> Path | None:
    """The run whose newest checkpoint `path` stands for: as an unfinished run or pipeline, or as its `checkpoints`."""
    if path.name == "checkpoints" and _is_run(path.parent):
        return path.parent
    if (path / PIPELINE_RECORD).is_file():
        last_stage = read_versioned(path / PIPELINE_RECORD, PIPELINE_FORMAT, output=str | None)["output"]
        return _run_named_for_its_newest(path / last_stage) if last_stage else None
    if _is_run(path) and not (path / SUMMARY).is_file():
        return path
    return None


def _named_checkpoint(folder: Path, trust_remote_code: bool) -> CheckpointModel:
    run = next((parent for parent in folder.parents[:2] if _is_run(parent)), None)
    if run is None:
        raise UserError(
            f"{folder} is a checkpoint outside its run's folder, which holds its tokenizer and its settings. Move it "
            "into that folder, and name it there."
        )
    if folder.is_dir():
        try:
            return _export(run, folder, trust_remote_code)
        except DamagedCheckpoint as error:
            if folder.is_dir():
                raise DamagedCheckpoint(f"{error} Restore it from a copy, or name another checkpoint.") from None
    saved = ", ".join(path.name for path in _saved_checkpoints(run)) or "none"
    raise UserError(
        f"{folder}: no such checkpoint. The run has: {saved}. Older ones are removed as train.save_total_limit says."
    )


def _newest_checkpoint(run: Path, trust_remote_code: bool) -> CheckpointModel | None:
    """The newest checkpoint whose weights are whole, or None if the run has no checkpoint. The run is not changed."""
    damage: dict[Path, str] = {}
    # The folder is listed again after each failure, since a running run may have replaced the checkpoint.
    while untried := [folder for folder in _saved_checkpoints(run) if folder not in damage]:
        folder = untried[-1]
        try:
            model = _export(run, folder, trust_remote_code)
        except DamagedCheckpoint as error:
            if os.path.lexists(folder):
                damage[folder] = str(error)
            continue
        for message in damage.values():
            logger.warning("%s An earlier checkpoint is used.", message)
        return model
    if damage:
        raise DamagedCheckpoint(f"{run} has no whole checkpoint. {' '.join(damage.values())} Restore one from a copy.")
    return None


def _export(run: Path, folder: Path, trust_remote_code: bool) -> CheckpointModel:
    model: CheckpointModel = resolve_name(EXPORT_FUNCTION)(run, folder, trust_remote_code)
    return model


def _is_run(folder: Path) -> bool:
    return (folder / RUN_RECORD).is_file()


def _saved_checkpoints(run: Path) -> list[Path]:
    return sorted(path for path in run.glob("checkpoints/*") if re.fullmatch(r"step-\d{8}", path.name))


def _read_names(run: Path) -> dict[str, dict[str, str]]:
    """The names that a run has copies for. A run with nothing to resume has none, since it starts afresh."""
    path = run / COPIES / NAMES
    has_progress = bool(_saved_checkpoints(run)) or (run / SUMMARY).is_file()
    if not path.is_file() or not has_progress:
        return {}
    names: dict[str, dict[str, str]] = read_versioned(path, FORMAT_VERSION, names=dict)["names"]
    return names


def _write_copy(model: CheckpointModel, copy: Path) -> None:
    description = {
        "format_version": FORMAT_VERSION,
        # Relative paths stay right when both runs are moved together.
        "folder": os.path.relpath(model.folder, copy),
        "run": os.path.relpath(model.run, copy),
        "export": model.export.name,
        "fingerprint": model.fingerprint,
        "record": model.record,
        "summary": model.summary,
    }
    with staged(copy) as scratch:
        shutil.copytree(model.export.parent, scratch, ignore=shutil.ignore_patterns(".*"))
        write_json(scratch / COPY_RECORD, description)


def _read_copy(copy: Path) -> CheckpointModel:
    if not (copy / COPY_RECORD).is_file():
        raise _damaged_copy(f"{copy / COPY_RECORD} is missing", copy)
    saved = read_versioned(
        copy / COPY_RECORD, FORMAT_VERSION, folder=str, run=str, export=str, fingerprint=str, record=dict, summary=dict
    )
    export = copy / saved["export"]
    if damage := find_damage(export):
        raise _damaged_copy(damage, copy)
    return CheckpointModel(
        folder=(copy / saved["folder"]).resolve(),
        run=(copy / saved["run"]).resolve(),
        export=export,
        fingerprint=saved["fingerprint"],
        record=saved["record"],
        summary=saved["summary"],
    )


def _damaged_copy(damage: str, copy: Path) -> DamagedFile:
    return DamagedFile(
        f"{damage}. It belongs to a run's copy of a checkpoint that the run used. Restore it. If that checkpoint "
        f"still exists, you can instead delete {shlex.quote(str(copy.parent))} and name the checkpoint's own folder."
    )
