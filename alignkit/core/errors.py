"""The one error that users are meant to see, and helpers that word it."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class UserError(Exception):
    """A fault that the user can cure. The message names the file, the row or key, and the cure."""


class DifferentRun(UserError):
    """The output folder holds the work of other settings or inputs."""


class DamagedFile(UserError):
    """One of alignkit's own files cannot be read."""


def explain(error: UserError | OSError) -> str:
    return f"{error} Check the path, its permissions and the free space." if isinstance(error, OSError) else str(error)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them when none is near."""
    names = sorted(choices)
    nearest = get_close_matches(word, names, n=1)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose full text is often a page long."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require(module: str, extra: str, purpose: str) -> None:
    """Refuse with the install command when an optional dependency is missing."""
    if find_spec(module) is None:
        raise UserError(f"{purpose} needs {module}. Run: pip install 'alignkit[{extra}]'")
