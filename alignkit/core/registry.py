"""Names that a recipe may use, each tied to a class that is imported only when asked for."""

from collections.abc import Iterator
from inspect import isabstract, isclass
from pkgutil import resolve_name
from typing import Generic, TypeVar, cast

from alignkit.core import user_code
from alignkit.core.errors import UserError, suggest

T = TypeVar("T")


class Registry(Generic[T]):
    def __init__(self, kind: str, package: str, base: str, **entries: str) -> None:
        """`entries` map a name to `module:Class`, relative to `package`. All derive from `base`."""
        self._kind, self._package, self._base, self._entries = kind, package, base, entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __getitem__(self, name: str) -> T:
        """One of alignkit's own. This is all that a stored file may ask for."""
        if name not in self._entries:
            raise UserError(f"Unknown {self._kind} `{name}`. {suggest(name, self._entries)}")
        entry: T = resolve_name(f"{self._package}.{self._entries[name]}")
        return entry

    def resolve(self, name: str) -> T:
        """The same, or a user's class: for a name in a recipe or a command."""
        if not user_code.is_named(name):
            return self[name]
        own, base = user_code.load(name, f"{self._kind}.name"), resolve_name(self._base)
        if not (isclass(own) and issubclass(own, base)):
            raise UserError(f"{self._kind}.name: {name} must derive from a {self._kind} of alignkit.extend.")
        if isabstract(own):
            raise UserError(
                f"{self._kind}.name: {name} must define {', '.join(sorted(vars(own)['__abstractmethods__']))}."
            )
        return cast(T, own)

    def check(self, name: str) -> None:
        """Refuse a misspelt name, and import nothing."""
        if name not in self._entries and not user_code.is_named(name):
            self[name]
