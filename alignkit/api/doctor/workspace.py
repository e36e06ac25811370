"""The folders in which the checks work."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Workspace:
    """What a check is given. Its files outlive a worker process, and are removed when all checks have ended."""

    #: A temporary folder of this rank alone.
    scratch: Path
    #: The user's folder, which all ranks should share.
    folder: Path
    #: The number of processes in the launch. Checks that run alone need it to do the same work as the launch.
    world_size: int = 1

    @property
    def shared(self) -> Path:
        """The temporary subfolder of `folder`. Its name is the main rank's, once `shared-folder` has been checked."""
        name: str = self.noted("shared_name")
        return self.folder / name

    def note(self, key: str, value: Any) -> None:
        """Keep a JSON value for a later check, or for the process that started the worker."""
        (self.scratch / f"{key}.json").write_text(json.dumps(value))

    def noted(self, key: str) -> Any:
        """The value that `note` has kept under `key`, or None."""
        path = self.scratch / f"{key}.json"
        return json.loads(path.read_text()) if path.exists() else None
