"""Where rows come from, and how they are read."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    Field,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from alignkit.config.fields import IN_MEMORY, Location, OneOrMore, either
from alignkit.config.options import Options

DatasetFormat = Literal["ranking", "preference", "unpaired", "prompt_completion", "messages", "text", "prompt"]
Dialect = Literal[
    "transcript",
    "sharegpt",
    "alpaca",
    "openai",
    "oasst",
    "question",
    "scored",
    "rated",
    "votes",
    "thumbs",
    "label_studio",
    "argilla",
]

Format = Annotated[
    Literal[DatasetFormat, Dialect] | Annotated[str, Field(pattern=".:.")],
    either(f"file.py:function, or one of {', '.join(get_args(DatasetFormat) + get_args(Dialect))}"),
]


class Join(Options):
    path: Location
    """Another source."""
    key: str
    """The column that both have."""


class Source(Options):
    path: Any
    """A file, a glob, a folder with `train` and `test` files, or a Hub id. In Python, also a `Dataset` or rows."""
    name: str | None = None
    """The subset of a Hub data set, or the sheet of a workbook."""
    split: str | None = None
    """The split of a Hub data set or folder: by default `train` for training and `test` for evaluation."""
    revision: str | None = None
    """The Hub branch, tag or commit."""
    data_files: Annotated[list[str], OneOrMore] | None = None
    """Files to take from a Hub data set or folder."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Keep this share of the rows, evenly spaced."""
    max_rows: PositiveInt | None = None
    """Stop after this many rows, counted after `fraction`."""
    format: Format | None = None
    """Read the rows as this shape, where their columns fit several; or through your own `file.py:function`."""
    rename: dict[str, str] = Field(default_factory=dict)
    """The source's column names, mapped to alignkit's."""
    columns: dict[str, Annotated[str | list[str], either("a column or a list of columns")]] = Field(
        default_factory=dict
    )
    """New columns, each from a column, a JMESPath expression, or a list of them. A `prompt` list is joined."""
    where: str | None = None
    """Keep only the rows for which this JMESPath expression holds, such as `lang == 'en'`."""
    join: Join | None = None
    """`{path, key}`: add the columns of another source's row with the same value in the column `key`."""
    vote_values: dict[Literal["first", "second", "tie"], Annotated[list[str], OneOrMore]] = Field(default_factory=dict)
    """The values of a vote that mean `first`, `second` and `tie`, if they are not the usual words."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | Source) else {"path": value}

    @field_validator("path")
    @classmethod
    def _text_or_rows(cls, path: Any) -> Any:
        if isinstance(path, os.PathLike):
            return str(path)
        if path == IN_MEMORY:
            raise ValueError("these rows were passed in Python, and a recipe file cannot hold them. Name a file.")
        if not hasattr(path, "__len__") or isinstance(path, Mapping) or path == "":
            raise ValueError(f"should be a file, a folder, a Hub id or one Dataset, not {path!r:.80}.")
        return path

    @field_serializer("path")
    def _path_as_text(self, path: Any) -> str:
        return path if isinstance(path, str) else IN_MEMORY


Sources = Annotated[list[Source], OneOrMore, Field(min_length=1)]
