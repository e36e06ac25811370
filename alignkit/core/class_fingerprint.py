"""A fingerprint of what a class does. It needs no source file, which a class from a notebook's cell does not have."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from inspect import isclass, isfunction, unwrap
from types import CodeType, FunctionType

from alignkit.core.hashing import fingerprint

_PLAIN_TYPES = (bool, int, float, complex, str, bytes, type(None), type(Ellipsis))


def class_fingerprint(users_class: type) -> str:
    """Hash the bytecode of a class and its bases, with the constants and the same module's functions that it uses.

    Comments and line numbers do not count. Neither do mutable values, such as a list that the class appends to.
    """
    return fingerprint(_describe(users_class, seen=set()))


def _describe(value: object, seen: set[int]) -> object:
    """Describe a value in JSON's types. `seen` holds the ids of the classes and functions described so far."""
    if isinstance(value, _PLAIN_TYPES):
        return repr(value)
    if isinstance(value, tuple):
        return [_describe(item, seen) for item in value]
    if isinstance(value, frozenset):  # its order differs between processes
        return sorted(str(_describe(item, seen)) for item in value)
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _describe(value.co_consts, seen)]
    if isinstance(value, property):
        return _describe(value.fget, seen)
    if callable(value) or isinstance(value, classmethod):
        value = unwrap(value)  # type: ignore[arg-type]  # as from `staticmethod` or `torch.no_grad()`
    if not (isclass(value) or isfunction(value)) or id(value) in seen:
        return None
    seen.add(id(value))
    if str(value.__module__).startswith("alignkit."):
        return value.__qualname__
    if isfunction(value):
        defaults = (value.__defaults__, tuple((value.__kwdefaults__ or {}).items()))
        return _describe((value.__code__, defaults, tuple(_values_used(value))), seen)
    # Pydantic and `abc` keep their own records under names that begin with an underscore.
    members = [(name, member) for name, member in vars(value).items() if not name.startswith("_") or isfunction(member)]
    return _describe((value.__bases__, tuple(members)), seen)


def _values_used(function: FunctionType) -> Iterator[object]:
    """The values that a function reads from its module and its closure, without other modules' functions."""
    values = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            values.append(cell.cell_contents)
    for value in values:
        is_foreign = callable(value) and getattr(value, "__module__", None) != function.__module__
        yield None if is_foreign else value


def _global_names(code: CodeType) -> Iterator[str]:
    """The global names that the code reads. An attribute's name is none, though a variable may have the same."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a nested function
            yield from _global_names(constant)
