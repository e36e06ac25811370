"""The options of `alignkit data prepare` and `alignkit data audit`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from alignkit.config.fields import OneOrMore, Share
from alignkit.config.options import Options
from alignkit.config.schema import Model
from alignkit.config.source import Source, Sources

Output = Literal["pairs", "rankings", "unpaired", "sft", "prompts"]
Language = Annotated[str, Field(pattern=r"^([a-z]{2,3}|code|multilingual)$")]


class ReadingOptions(Options):
    sources: Sources
    """What to read. A source's keys, such as `format` or `columns`, may stand beside this one, for all sources."""
    test_sources: Sources | None = None
    """Rows that are held out already; by default, those whose file or split is named test, validation, dev or eval.
    Training rows that share a prompt with them are dropped."""
    exclude: Sources | None = None
    """Evaluation sets. A row is dropped if a user's turn equals one of their prompts, or contains one of 8 words."""
    near_duplicates: Annotated[float, Field(ge=0.5, le=1)] | None = 0.8
    """Rows that ask the same are near duplicates if their answers share this much of their word triples. `null` keeps
    them."""

    @model_validator(mode="wrap")
    @classmethod
    def _share_source_keys(cls, values: Any, handler: Any) -> Any:
        if not isinstance(values, Mapping):
            return handler(values)
        common = {key: value for key, value in values.items() if key in Source.model_fields and key != "path"}
        own = {key: value for key, value in values.items() if key not in common}
        for key in filter(own.get, ("sources", "test_sources")):
            listed = own[key] if isinstance(own[key], list | tuple) else [own[key]]
            own[key] = [common | (dict(one) if isinstance(one, Mapping) else {"path": one}) for one in listed]
        return handler(own)


class Card(Options):
    title: str | None = None
    """The data set's name."""
    description: str | None = None
    """What it is for."""
    license: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.+_-]*$")] | None = None
    """The Hub's name for its licence, such as `cc-by-4.0`."""
    language: Annotated[list[Language], OneOrMore] | None = None
    """ISO 639 codes. Put `no` in quotes."""
    labelled_by: str | None = None
    """Who or what judged the answers."""
    known_biases: str | None = None
    """What is known beside the measured length bias."""


class Prepare(ReadingOptions):
    output: Output | None = None
    """The rows to write; by default pairs, unpaired labels, SFT rows or prompts, whichever the rows give."""
    pairs: Literal["best_worst", "all"] = "best_worst"
    """Of more than two answers: the best against the worst, or every two with unequal scores."""
    min_margin: NonNegativeFloat = 0.0
    """The least difference in score that makes a pair. For votes, the difference in their shares; for a ready pair,
    its `margin`, or `score_chosen` less `score_rejected`."""
    chat: bool = False
    """Turn plain prompts and answers into conversations. That happens anyway if only some rows are plain."""
    keep_columns: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """Further columns to carry over, such as a reward function's reference answer."""
    mask: Annotated[list[Literal["emails", "keys"]], OneOrMore] = Field(default_factory=list)
    """Replace e-mail addresses by `[EMAIL]`, and access keys of well-known forms by `[KEY]`."""
    test_fraction: Share | None = None
    """The share of prompts that is held out: by default 0.1, or none if there are `test_sources`."""
    seed: int = 0
    """With a prompt's text, decides its side."""
    card: Card = Card()
    """Facts for the data card. What is not given is marked unknown."""


class Audit(ReadingOptions):
    model: Model | None = None
    """Whose tokenizer and template count the tokens. Without one, lengths are in words."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The limit whose cuts are counted; by default 1024, or the model's context if that is less."""

    @model_validator(mode="after")
    def _tokens_need_a_model(self) -> Self:
        if self.max_length and not self.model:
            raise ValueError("`max_length` counts a model's tokens. Name it with --model.")
        return self
