"""Import what a recipe or a command names as `file.py:name` or `package.module:name`. Nothing else runs users' code."""

import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from alignkit.core.errors import UserError, suggest
from alignkit.core.hashing import file_fingerprint, fingerprint

#: Files that have been run, by their place and content.
_MODULES: dict[str, dict[str, Any]] = {}


def is_named(name: object) -> bool:
    return isinstance(name, str) and (":" in name or name.endswith(".py"))


@contextmanager
def no_silent_exit() -> Iterator[None]:
    """Turn `SystemExit` and `StopIteration` into errors, in a block or a function that may run a user's code.

    Otherwise the first would end the command with the user's exit code, and the second would end the nearest loop
    over an iterator, both as if the work were done.
    """
    try:
        yield
    except (SystemExit, StopIteration) as error:
        raise _ended_early(error) from error
    except RuntimeError as error:
        if isinstance(error.__cause__, StopIteration):  # Python wraps one that leaves a generator
            raise _ended_early(error.__cause__) from error
        raise


def _ended_early(error: BaseException) -> UserError:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return UserError(
        f"`{frame.name}` raised {error!r} ({frame.filename}, line {frame.lineno}), so the work is not done. "
        "Fix it and run again: a run resumes from its last checkpoint."
    )


def load(source: str, key: str, modules: dict[str, Any] | None = None) -> Any:
    """A function or class. A file is run once for each of `modules`, or else once for each of its versions."""
    place, _, name = source.rpartition(":")
    if not place:
        raise UserError(f"{key}: {source} names no function or class. Write {source}:NAME.")
    if place.endswith(".py") and not Path(place).is_file():
        raise UserError(f"{key}: {place}: no such file. Check the path.")
    if modules is None:
        modules = _MODULES.setdefault(fingerprint(Path(place).resolve(), version_of(source)), {})
    try:
        if place not in modules:
            modules[place] = _run_file(Path(place)) if place.endswith(".py") else pkgutil.resolve_name(place)
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: importing {place} raised {error!r}. Mend it.") from error
    if not callable(found := getattr(modules[place], name, None)):
        defined = [own for own, value in vars(modules[place]).items() if callable(value) and not own.startswith("_")]
        raise UserError(f"{key}: {place} has no function or class `{name}`. {suggest(name, defined)}")
    return found


def version_of(source: str) -> str | None:
    """Stands for a named file's text."""
    path = Path(source.rpartition(":")[0])
    return file_fingerprint(path) if path.suffix == ".py" and path.is_file() else None


def _run_file(path: Path) -> Any:
    spec = spec_from_file_location(f"alignkit_user_{fingerprint(path)}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import its neighbours
    spec.loader.exec_module(module)
    return module
