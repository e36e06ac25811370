"""Whether the folders that a finished run exported, such as `adapter` or `model`, are still intact.

Users edit a card, a config or a chat template on purpose, so those need only be there and be readable. Weights must
have the checksum that was recorded when they were written.
"""

import json
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from alignkit.core.errors import UserError
from alignkit.core.files import read_versioned, write_json
from alignkit.core.hashing import file_fingerprint
from alignkit.models.run_records import SUMMARY

EXPORTS_RECORD = "exports.json"
FORMAT_VERSION = 1


def record_exports(run: Path, folders: Iterable[Path]) -> None:
    """Record the files of folders that have just been exported, with a checksum for each file of weights."""
    exports = _read_record(run)
    for folder in folders:
        files: dict[str, str | None] = {}
        for path in sorted(folder.iterdir()):
            if path.suffix == ".safetensors":
                files[path.name] = file_fingerprint(path)
            elif path.name != "README.md":
                files[path.name] = None
        exports[folder.name] = files
    write_json(run / EXPORTS_RECORD, {"format_version": FORMAT_VERSION, "exports": exports})


def find_damage(folder: Path) -> str | None:
    """Say what is wrong with an exported folder, or return None if it is intact."""
    if not folder.is_dir():
        return f"{folder} is missing"
    checksums = _read_record(folder.parent).get(folder.name)
    if checksums is None:  # the first release kept no record
        checksums = dict.fromkeys(["tokenizer_config.json", "tokenizer.json", *_model_files(folder)])
    for name, checksum in checksums.items():
        path = folder / name
        damage = _find_unreadable([path])
        if damage:
            return damage
        if checksum is not None and file_fingerprint(path) != checksum:
            return f"{path} is damaged"
    return None


def require_intact(folder: Path) -> None:
    """Refuse a finished run's export if any of its files is missing or damaged. It reads all the weights."""
    if is_export(folder):
        _refuse(folder, find_damage(folder))


def require_loadable(folder: Path) -> None:
    """Refuse a finished run's export if its config or its weights cannot be opened. It reads only headers."""
    if not is_export(folder):
        return
    if not folder.is_dir():
        _refuse(folder, f"{folder} is missing")
    _refuse(folder, _find_unreadable(folder / name for name in _model_files(folder)))


def is_export(folder: Path) -> bool:
    """Whether a finished run wrote a folder of this name, which may be gone."""
    run = folder.parent
    if not _is_finished(run):
        return False
    if folder.name in ("adapter", "model"):
        policy_folder = "adapter" if _trained_lora(run) else "model"
        return folder.name == policy_folder
    return folder.name in further_exports(run)


def further_exports(run: Path) -> dict[str, dict[str, Any]]:
    """The models that a finished run exported beside its policy: each folder's name, with its part of the summary."""
    if not _is_finished(run):
        return {}
    summary = read_versioned(run / SUMMARY, FORMAT_VERSION)
    return {name: entry for name, entry in summary.items() if isinstance(entry, dict) and "card_fingerprint" in entry}


def _is_finished(run: Path) -> bool:
    return (run / SUMMARY).is_file() and (run / "run.json").is_file()


def _refuse(folder: Path, damage: str | None) -> None:
    if damage is not None:
        command = shlex.join(["alignkit", "train", str(folder.parent)])
        raise UserError(f"{damage}. Export it again from the run's last checkpoint with: {command}")


def _trained_lora(run: Path) -> bool:
    recipe = read_versioned(run / "run.json", FORMAT_VERSION, recipe=dict)["recipe"]
    return bool(recipe["model"]["lora"])


def _model_files(folder: Path) -> list[str]:
    """The config and the weights, by the names that PEFT or transformers gives them."""
    weights = sorted(path.name for path in folder.glob("*.safetensors"))
    if folder.name == "adapter" or any(folder.glob("adapter_*")):
        return ["adapter_config.json", "adapter_model.safetensors", *weights]
    if any(folder.glob("model-*.safetensors")):
        return ["config.json", "model.safetensors.index.json", *weights]
    return ["config.json", "model.safetensors", *weights]


def _find_unreadable(paths: Iterable[Path]) -> str | None:
    for path in paths:
        if not path.exists():
            return f"{path} is missing"
        try:
            if path.suffix == ".json":
                json.loads(path.read_text(encoding="utf-8"))
            elif path.suffix == ".safetensors":
                with safe_open(path, "np"):
                    pass
        except (ValueError, SafetensorError):
            return f"{path} is damaged"
    return None


def _read_record(run: Path) -> dict[str, dict[str, str | None]]:
    path = run / EXPORTS_RECORD
    if not path.is_file():
        return {}
    exports: dict[str, dict[str, str | None]] = read_versioned(path, FORMAT_VERSION, exports=dict)["exports"]
    return exports
