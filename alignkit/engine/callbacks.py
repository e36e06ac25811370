"""Functions that a Python program passes to `alignkit.train`, to watch the run's metrics and to stop it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from alignkit.core.errors import UserError
from alignkit.core.long_work import may_take_long

if TYPE_CHECKING:
    from alignkit.distributed.context import DistributedContext

#: Takes the number of the step that has just been trained, and its metrics. It stops the run by returning a reason,
#: or True.
Callback = Callable[[int, dict[str, float]], object]

_EXPECTED = "A callback is a function of (step, metrics), which returns a reason or True to stop the run."


def checked_callbacks(callbacks: Callback | Sequence[Callback] | None) -> list[Callback]:
    """The callbacks as a list. Anything that could not be called with a step and its metrics is refused."""
    listed = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    checked: list[Callback] = []
    for callback in listed:
        if callback is None:
            continue
        if hasattr(callback, "on_step_end"):
            raise UserError(
                f"callbacks: {_name_of(callback)} is a TrainerCallback of transformers, which is not supported. "
                f"{_EXPECTED} For early stopping, set train.early_stopping_patience."
            )
        if not callable(callback) or inspect.isclass(callback):
            raise UserError(f"callbacks: {_name_of(callback)} is no function. {_EXPECTED}")
        try:
            inspect.signature(callback).bind(1, {})
        except TypeError:
            raise UserError(f"callbacks: {_name_of(callback)} does not take two arguments. {_EXPECTED}") from None
        checked.append(callback)
    return checked


def call_callbacks(
    callbacks: Sequence[Callback], step: int, metrics: Mapping[str, float], ranks: "DistributedContext"
) -> str | None:
    """Call the callbacks on this rank. Returns the first reason to stop that any rank has been given."""
    own_reason = None
    for callback in callbacks:
        with may_take_long(f"the callback {_name_of(callback)}"):
            result = callback(step, dict(metrics))
        if own_reason is None and _asks_to_stop(result):
            own_reason = result if isinstance(result, str) else f"the callback {_name_of(callback)} stopped it"
    return next(filter(None, ranks.gather(own_reason)), None)


def _asks_to_stop(result: object) -> bool:
    """Text and True do, also NumPy's and torch's. Other results do not: `file.write` returns a number, for example."""
    is_boolean = isinstance(result, bool) or str(getattr(result, "dtype", "")).endswith("bool")
    return (isinstance(result, str) or is_boolean) and bool(result)


def _name_of(callback: object) -> str:
    return f"`{getattr(callback, '__name__', type(callback).__name__)}`"
