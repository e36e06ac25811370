"""Annotated types that several options share."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from alignkit.core import user_code


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, os.PathLike) else value


#: A number in [0, 1].
Share = Annotated[float, Field(ge=0, le=1)]
#: A number in [0, 1), such as a decay rate.
Decay = Annotated[float, Field(ge=0, lt=1)]
#: A local path or a Hub id.
Location = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
#: Stands in a saved recipe for something that was passed as a Python object.
IN_MEMORY = user_code.IN_MEMORY


def as_list(value: Any) -> Any:
    """Wrap a single value in a list. A list or tuple is returned as it is."""
    return value if isinstance(value, list | tuple) else [value]


def either(description: str) -> WrapValidator:
    """Return a validator for a union type that reports one error, instead of one for each member of the union."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(f"should be {description}, not {value!r}.") from None

    return WrapValidator(validate)


#: Lets a recipe give a single value where a list is expected.
OneOrMore = BeforeValidator(as_list)
TokenBudget = Annotated[PositiveInt | Literal["auto"], either("a positive whole number or `auto`")]
