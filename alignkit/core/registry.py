"""Names that a recipe may use, each tied to a class that is imported only when it is asked for."""

import logging
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from importlib.util import find_spec
from inspect import getdoc, isabstract, isclass, isfunction
from pkgutil import resolve_name
from types import CodeType
from typing import Generic, TypeVar, cast

from alignkit.core import user_code
from alignkit.core.errors import UserError, suggest

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Registry(Generic[T]):
    """A table of names, such as those of the methods. It is the only way in which the core reaches a research family.

    An entry is the object itself, or a `package.module:NAME` string that is imported on first use. An entry whose
    module has been removed is left out, so that alignkit works without any of its research families.
    """

    def __init__(self, kind: str, entries: Mapping[str, T | str], base_class: str | None = None) -> None:
        """`kind` is what messages call an entry. With a `base_class`, a recipe may also name a user's subclass."""
        self._kind = kind
        self._entries = entries
        self._base_class = base_class

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._entries if name in self)

    def __contains__(self, name: str) -> bool:
        if name not in self._entries:
            return False
        entry = self._entries[name]
        return not isinstance(entry, str) or _is_installed(entry.partition(":")[0])

    def __getitem__(self, name: str) -> T:
        """Return one of alignkit's own entries. It never runs a user's code, so a stored file may choose `name`."""
        self._require_known(name)
        entry = self._entries[name]
        if isinstance(entry, str):
            return cast(T, resolve_name(entry))
        return entry

    def resolve(self, name: str) -> T:
        """Return one of alignkit's own entries, or the user's class if `name` has the form `file.py:Class`."""
        if self._base_class is None or not user_code.is_user_code(name):
            return self[name]
        key = f"{self._kind}.name"
        users_class = user_code.load(name, key)
        if not isclass(users_class) or not issubclass(users_class, resolve_name(self._base_class)):
            raise UserError(f"{key}: {name} must derive from a {self._kind} of alignkit.extend.")
        if isabstract(users_class):
            missing = sorted(vars(users_class)["__abstractmethods__"])
            raise UserError(f"{key}: {name} must define {', '.join(missing)}.")
        _warn_of_misspelt_hooks(users_class, key)
        return cast(T, users_class)

    def name_of(self, entry: T) -> str:
        """The name under which one of alignkit's own entries is registered."""
        return next(name for name in self if self[name] is entry)

    def name_passed_class(self, passed: type) -> str:
        """The name for a class that was passed in Python: its registered one if it is alignkit's own."""
        location = f"{passed.__module__}:{passed.__qualname__}"
        for name, entry in self._entries.items():
            if entry is passed or entry == location:
                return name
        return user_code.name_passed_class(passed)

    def check(self, name: str) -> None:
        """Refuse a misspelt name, without importing the entry."""
        if not user_code.is_user_code(name):
            self._require_known(name)

    def _require_known(self, name: str) -> None:
        if name not in self._entries:
            raise UserError(f"Unknown {self._kind} `{name}`. {suggest(name, list(self))}")
        if name not in self:
            raise UserError(f"The {self._kind} `{name}` has been removed from this installation. Reinstall alignkit.")


def describe_entry(entry: object) -> str:
    """The first paragraph of an entry's docstring, on one line. Lists, cards and new recipes show it."""
    first_paragraph = (getdoc(entry) or "").partition("\n\n")[0]
    return " ".join(first_paragraph.split())


def _warn_of_misspelt_hooks(users_class: type, key: str) -> None:
    """Warn of a function in a user's class that nothing calls, and whose name is close to one it could override."""
    functions = {name: value for name, value in vars(users_class).items() if isfunction(value)}
    inherited = {name for base in users_class.__bases__ for name in dir(base)}
    hooks = sorted(name for name in inherited if not name.startswith(("_", "model_")) and name not in functions)
    used_names = {name for function in functions.values() for name in _names_used(function.__code__)}
    for name in functions:
        if name in inherited or name in used_names or name.startswith("_"):
            continue
        if similar := get_close_matches(name, hooks, n=1):
            logger.warning("%s: nothing calls %s.%s. Did you mean `%s`?", key, users_class.__name__, name, similar[0])


def _names_used(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a nested function
            yield from _names_used(constant)


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its package is missing too
        return False
