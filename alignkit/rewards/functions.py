"""A user's reward function, with TRL's signature."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from alignkit.core import user_code
from alignkit.core.errors import UserError
from alignkit.core.hashing import file_fingerprint, fingerprint
from alignkit.core.ranks import Ranks
from alignkit.rewards.scorer import RewardInput

#: What every call passes, beside the rows' columns.
_ALWAYS_PASSED = ("prompts", "completions", "completion_ids", "trainer_state")


class FunctionScorer:
    """It runs on the main rank alone: all ranks need the same rewards, and a function may not give them twice."""

    def __init__(self, source: str | Callable[..., Any], modules: dict[str, Any], key: str = "reward") -> None:
        """`modules` are those imported so far: a file with several functions is run once."""
        self._function = user_code.load(source, key, modules) if isinstance(source, str) else source
        self.name = source.rpartition(":")[2] if isinstance(source, str) else _name_of(source)
        # Only the name: a function that stopped a run must be open to mending before the run resumes.
        self.fingerprint = fingerprint(self.name)
        self.code = fingerprint(_code_of(modules[source.rpartition(":")[0]] if isinstance(source, str) else source))
        self.ranks = Ranks()
        # One event loop for all calls, as clients that keep connections need; in a thread, as notebooks need.
        self._thread, self._loop = ThreadPoolExecutor(1), asyncio.Runner()

    def __call__(self, samples: Sequence[RewardInput], step: int) -> list[float | None]:
        return self.ranks.on_main(lambda: self._checked(samples, step))

    @property
    def named_columns(self) -> list[inspect.Parameter]:
        """The function's parameters that stand for columns of the rows."""
        parameters = inspect.signature(self._function).parameters.values()
        named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        return [parameter for parameter in named if parameter.name not in _ALWAYS_PASSED]

    def require_columns(self, columns: Collection[str], where: str) -> None:
        """Refuse the rows called `where`, which have `columns`, if the function needs another one."""
        for parameter in self.named_columns:
            if parameter.default is not parameter.empty:
                continue
            if parameter.name in ("prompt", "completion"):
                raise UserError(
                    f"The reward function `{self.name}` has the parameter `{parameter.name}`, which is never passed. "
                    "It gets the lists `prompts` and `completions`, and the rows' other columns by their names."
                )
            if parameter.name not in columns:
                raise UserError(
                    f"{where} has no column `{parameter.name}`, which the reward function `{self.name}` needs. Its "
                    f"columns are {', '.join(sorted(columns))}. If `alignkit data prepare` wrote the rows, prepare "
                    f"them again with keep_columns={parameter.name}."
                )

    def _checked(self, samples: Sequence[RewardInput], step: int) -> list[float | None]:
        try:
            result = self._call(samples, step)
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise self._fault(
                f"raised {error!r} ({frame.filename}, line {frame.lineno}) on {self._culprit(samples, step)}"
            ) from error
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            got = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.40}"
            raise self._fault(f"returned {got} for {len(samples)} samples, the first of which is {samples[0]}")
        values = [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]
        for value, sample in zip(values, samples, strict=True):
            if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
                raise self._fault(f"returned {value!r:.40} for {sample}")
        return [None if value is None else float(value) for value in values]

    def _call(self, samples: Sequence[RewardInput], step: int) -> Any:
        columns = {column for sample in samples for column in sample.row} - {"prompt", "completion"}
        arguments: dict[str, Any] = {column: [sample.row.get(column) for sample in samples] for column in columns}
        arguments |= {
            "prompts": [sample.row["prompt"] for sample in samples],
            "completions": [sample.completion_for_function for sample in samples],
            "completion_ids": [list(sample.tokens) for sample in samples],
            "trainer_state": SimpleNamespace(global_step=step),
        }
        parameters = inspect.signature(self._function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        result = self._function(**deepcopy(arguments))
        return self._thread.submit(self._loop.run, result).result() if inspect.iscoroutine(result) else result

    def _culprit(self, samples: Sequence[RewardInput], step: int) -> str:
        """The first sample on which the function raises when given it alone."""
        for sample in samples:
            try:
                self._call([sample], step)
            except (Exception, SystemExit):
                return str(sample)
        return f"a batch that starts with {samples[0]}"

    def _fault(self, what: str) -> UserError:
        return UserError(
            f"The reward function `{self.name}` {what}. It must return one finite number, or None, for each "
            "completion. Mend it and run again: a run resumes from its last checkpoint."
        )


def names_function(source: Any) -> bool:
    """`file.py:function` or `package.module:function`, or a callable."""
    return callable(source) or (":" in source and not Path(source).exists()) or source.endswith(".py")


def _name_of(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def _code_of(thing: Any) -> str | None:
    if file := inspect.ismodule(thing) and thing.__file__:
        return file_fingerprint(Path(file))
    with suppress(OSError, TypeError):  # typed at a prompt, or built in
        return inspect.getsource(getattr(thing, "func", thing))
    return None
