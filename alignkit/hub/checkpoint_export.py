"""Export a checkpoint into the cache, where it loads like any model. The run may be training meanwhile."""

import fcntl
import json
import logging
import os
import weakref
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import BadZipFile, ZipFile
from zlib import error as ZlibError

from safetensors import SafetensorError

from alignkit.core.errors import DamagedFile, UserError
from alignkit.core.files import cache_folder, exclusive, read_versioned, remove, staged, write_json
from alignkit.core.hashing import fingerprint
from alignkit.engine.checkpoints import STATE, read_state
from alignkit.engine.run import POLICY
from alignkit.engine.tensor_files import Joined
from alignkit.hub.export_template import TEMPLATE, fill_template
from alignkit.hub.rebuilt_template import rebuild_template
from alignkit.models.checkpoint_models import CheckpointModel, DamagedCheckpoint
from alignkit.models.exports import find_damage, record_exports
from alignkit.models.run_records import run_record

logger = logging.getLogger(__name__)

#: Part of a cached export's name: raise it whenever the same checkpoint would give other files.
FORMAT_VERSION = 1
#: The file beside a cached export that holds its template's summary.
DESCRIPTION = "description.json"
#: Before an export is added to the cache, those that no process is using are cut down to this size.
UNUSED_BYTES = 20 * 10**9


def export_checkpoint(run: Path, folder: Path, trust_remote_code: bool) -> CheckpointModel:
    """Export the policy of the checkpoint `folder`, unless the cache has it. Processes that ask at once take turns."""
    step, weights = _open_checkpoint(folder)
    record = run_record(run)
    template = _open_template(run)
    if template:
        decided_by: object = [(member.filename, member.CRC) for member in template.infolist()]
    else:
        decided_by = [record, str(run)]  # a rebuilt template names the base model where it is now
    key = fingerprint(FORMAT_VERSION, weights.checksums, decided_by)
    entry = cache_folder("checkpoints") / key
    export = entry / ("adapter" if record["recipe"]["model"]["lora"] else "model")

    use_lock = _mark_as_used(entry)
    try:
        with exclusive(entry, wait=True):
            if not _is_intact(export):
                remove(entry)
                _remove_unused(entry.parent)
                logger.info("Exporting %s to %s", folder, export)
                _write_entry(export, template or _rebuilt(run, weights, trust_remote_code), weights, trust_remote_code)
        summary = read_versioned(entry / DESCRIPTION, FORMAT_VERSION, summary=dict)["summary"]
    except BaseException as error:
        os.close(use_lock)
        if isinstance(error, UserError):
            raise UserError(f"{folder}: {error}") from None
        raise

    summary |= {"steps": step, "eval": _evaluation_after(run, step), "is_checkpoint": True}
    model = CheckpointModel(folder, run, export, key, record, summary)
    weakref.finalize(model, os.close, use_lock)
    return model


def _open_checkpoint(folder: Path) -> tuple[int, Joined]:
    """A checkpoint's step and its policy's weights, verified. Open files stay readable if the run prunes them."""
    try:
        state = read_state(folder)
        step = state["progress"]["step"]
        shards = state["shards"][POLICY]
    except (DamagedFile, FileNotFoundError, NotADirectoryError, KeyError, ValueError):
        raise DamagedCheckpoint(f"{folder / STATE} is missing or damaged.") from None

    suffixes = [f".{rank:05d}" for rank in range(shards)] if shards > 1 else [""]
    paths = [folder / f"{POLICY}.weights{suffix}.safetensors" for suffix in suffixes]
    try:
        weights = Joined(paths)
    except (SafetensorError, FileNotFoundError, RuntimeError):  # torch raises the last for a file that has just gone
        raise DamagedCheckpoint(f"{folder}: a file of its weights is missing or damaged.") from None
    if damaged := weights.find_damaged():
        raise DamagedCheckpoint(f"{damaged} is damaged.")
    return step, weights


def _open_template(run: Path) -> ZipFile | None:
    """The run's export template, or None if it has no whole one."""
    path = run / TEMPLATE
    if not path.is_file():
        return None
    with suppress(BadZipFile, ZlibError, EOFError, ValueError, NotImplementedError):
        archive = ZipFile(BytesIO(path.read_bytes()))
        if archive.testzip() is None:
            return archive
    logger.warning("%s is damaged, so the run's recipe is followed instead.", path)
    return None


def _rebuilt(run: Path, weights: Joined, trust_remote_code: bool) -> ZipFile:
    with TemporaryDirectory() as scratch:
        path = Path(scratch) / TEMPLATE
        rebuild_template(path, run, weights, trust_remote_code)
        return ZipFile(BytesIO(path.read_bytes()))


def _write_entry(export: Path, template: ZipFile, weights: Joined, trust_remote_code: bool) -> None:
    try:
        with staged(export.parent) as scratch:
            summary = fill_template(template, weights, scratch / export.name, trust_remote_code)
            write_json(scratch / DESCRIPTION, {"format_version": FORMAT_VERSION, "summary": summary})
            record_exports(scratch, [scratch / export.name])
    except OSError as error:
        raise UserError(
            f"its export could not be written ({error}). Free some space, or set ALIGNKIT_CACHE to another folder."
        ) from None


def _is_intact(export: Path) -> bool:
    try:
        read_versioned(export.parent / DESCRIPTION, FORMAT_VERSION, summary=dict)
        return find_damage(export) is None
    except (DamagedFile, FileNotFoundError):
        return False


def _evaluation_after(run: Path, step: int) -> dict[str, float]:
    """The held-out metrics that the run logged after `step`, if it was evaluated then."""
    path = run / "metrics.jsonl"
    lines = path.read_bytes().splitlines() if path.is_file() else []
    for line in lines:
        with suppress(ValueError, KeyError, TypeError):  # a running run may be writing its last line
            metrics: dict[str, Any] = json.loads(line)
            if metrics["step"] == step:
                evaluated = [name for name in metrics if name.startswith("eval_")]
                return {name.removeprefix("eval_"): metrics[name] for name in evaluated}
    return {}


def _mark_as_used(entry: Path) -> int:
    """Take a shared lock on a cache entry, and return its descriptor. The lock file's time is that of the last use."""
    path = entry.with_suffix(".used")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    with suppress(OSError):  # on a file system without `flock`, nothing is removed either
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(path)
    return descriptor


def _remove_unused(cache: Path) -> None:
    """Remove the entries that no process is using, except the most recently used that fit into `UNUSED_BYTES`."""
    total_bytes = 0
    for path in sorted(cache.glob("*.used"), key=lambda path: path.stat().st_mtime_ns, reverse=True):
        entry = path.with_suffix("")
        with suppress(OSError), path.open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove(entry.with_name(f".{entry.name}.partial"))  # left by a process that was killed
            total_bytes += sum(file.stat().st_size for file in entry.rglob("*"))
            if total_bytes > UNUSED_BYTES:
                remove(entry)
