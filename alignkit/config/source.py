"""The options of a data source: where its rows come from, and how they are read."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, PositiveInt, field_serializer, field_validator, model_validator

from alignkit.config.fields import IN_MEMORY, Location, OneOrMore, either
from alignkit.config.options import Options

#: TRL's dataset formats, and rankings. Methods read only these.
DatasetFormat = Literal["ranking", "preference", "unpaired", "prompt_completion", "messages", "text", "prompt"]
#: Other toolkits' formats, which are converted into a `DatasetFormat`.
ConvertedFormat = Literal[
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
    Literal[DatasetFormat, ConvertedFormat] | Annotated[str, Field(pattern=".:.")],
    either(f"file.py:function, or one of {', '.join(get_args(DatasetFormat) + get_args(ConvertedFormat))}"),
]


class Join(Options):
    """A second source, whose columns are added to the rows of the first."""

    path: Location
    """The file, folder or Hub id of the second source."""
    key: str
    """The column that both sources have, and by which their rows are matched."""


class Source(Options):
    """A dataset, with the options that select its rows and map its columns. A path alone is a source too."""

    path: Any
    """A file, a glob, a folder with `train` and `test` files, or a Hub id. In Python, also a `Dataset` or rows."""
    name: str | None = None
    """The subset of a Hub dataset, or the sheet of a workbook."""
    split: str | None = None
    """The split of a Hub dataset or folder: by default `train` for training and `test` for evaluation."""
    revision: str | None = None
    """The branch, tag or commit of a Hub dataset."""
    data_files: Annotated[list[str], OneOrMore] | None = None
    """The files or globs to take from a Hub dataset or folder."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Keep this fraction of the rows, evenly spaced."""
    max_rows: PositiveInt | None = None
    """Stop after this many rows, counted after `fraction`."""
    format: Format | None = None
    """The dataset format, for rows whose columns fit several; or a `file.py:function` that converts each row."""
    rename: dict[str, str | None] = Field(default_factory=dict)
    """Rename columns, as in `{question: prompt}`. A column that is renamed to null is left out, with no warning."""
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

    def column_expressions(self) -> list[str]:
        """Every column name and JMESPath expression that `columns` reads."""
        expressions = []
        for value in self.columns.values():
            if isinstance(value, str):
                expressions.append(value)
            else:
                expressions.extend(value)
        return expressions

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
