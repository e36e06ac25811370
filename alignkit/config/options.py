"""The base of every section of a recipe, and the wording of its errors."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from alignkit.core.errors import UserError, suggest


class Options(BaseModel):
    """A validated, immutable section of a recipe that refuses unknown keys.

    A field's docstring is its description in the recipe reference, `docs/options.md`.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    #: Keys that users know from other libraries, each with what to set here.
    _advice_by_foreign_key: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def parse(cls, values: Mapping[str, Any], section: str = "") -> Self:
        """Validate `values`, which stand under the key `section` of a recipe. Mistakes raise `UserError`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = [_describe(detail, section) for detail in error.errors()]
            raise UserError("\n".join(problems)) from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        for key, value in values.items():
            field = cls.model_fields.get(key)
            if field is None and cls.model_config["extra"] == "forbid":
                advice = suggest(str(key), cls.model_fields) if cls.model_fields else "This section takes no options."
                raise _key_error(key, f"unknown key. {cls._advice_by_foreign_key.get(key, advice)}")
            # YAML reads `yes` and `on` as true, which would pass for the number 1.
            if field and isinstance(value, bool) and "bool" not in str(field.annotation):
                advice = " If the word itself is meant, put it in quotes." if "str" in str(field.annotation) else ""
                raise _key_error(key, f"takes no true or false.{advice}")
        return values


def _key_error(key: object, problem: str) -> PydanticCustomError:
    """An error about one key of a section. Pydantic itself would name only the section."""
    return PydanticCustomError("key", "{problem}", {"key": key, "problem": problem})


def _describe(error: ErrorDetails, section: str) -> str:
    """Word one of pydantic's errors as `dotted.key: problem`."""
    path = [section, *map(str, error["loc"])]
    match error["type"]:
        case "key":
            path.append(str(error["ctx"]["key"]))
            problem = error["msg"]
        case "missing":
            problem = "is required. Add it."
        case "value_error":
            problem = str(error["ctx"]["error"])
        case "model_type":
            problem = f"should be a mapping of keys to values, not {error['input']!r:.80}."
        case _:
            problem = f"{error['msg'].removeprefix('Input ')}, not {error['input']!r:.80}."
    key = ".".join(filter(None, path))
    return f"{key}: {problem}" if key else problem
