"""The options of `alignkit data prepare` and `alignkit data audit`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from alignkit.config.fields import OneOrMore, Share
from alignkit.config.model import Model
from alignkit.config.options import Options
from alignkit.config.source import Source, Sources

Output = Literal["pairs", "rankings", "unpaired", "sft", "prompts"]
Language = Annotated[str, Field(pattern=r"^([a-z]{2,3}|code|multilingual)$")]


class ReadingOptions(Options):
    """The options that `data prepare` and `data audit` share: what is read, and which rows count as overlapping."""

    sources: Sources
    """The files, folders or Hub datasets to read. A source's keys, such as `format` or `columns`, may stand beside
    this option, and then hold for all sources."""
    test_sources: Sources | None = None
    """The sources that are held out already. By default, these are the files and splits named test, validation, dev
    or eval. Training rows that share a prompt with them are dropped as leaks."""
    exclude: Sources | None = None
    """Evaluation sets to decontaminate against. A row is dropped if a user turn equals one of their prompts, or
    contains one of 8 words or more."""
    near_duplicates: Annotated[float, Field(ge=0.5, le=1)] | None = 0.8
    """The threshold of deduplication: rows with the same question are near duplicates if their completions share this
    much of their word triples. `null` keeps near duplicates."""

    @model_validator(mode="wrap")
    @classmethod
    def _share_source_keys(cls, values: Any, handler: Any) -> Any:
        """Move keys such as `format` from the top level into every source."""
        if not isinstance(values, Mapping):
            return handler(values)
        shared = {key: value for key, value in values.items() if key in Source.model_fields and key != "path"}
        options = {key: value for key, value in values.items() if key not in shared}
        for key in ("sources", "test_sources"):
            if options.get(key):
                options[key] = _with_shared_keys(options[key], shared)
        return handler(options)


def _with_shared_keys(sources: Any, shared: dict[str, Any]) -> list[dict[str, Any]]:
    """Each of one or more sources as a mapping, with the `shared` keys that it does not set itself."""
    if not isinstance(sources, list | tuple):
        sources = [sources]
    merged = []
    for source in sources:
        keys = dict(source) if isinstance(source, Mapping) else {"path": source}
        merged.append(shared | keys)
    return merged


class Card(Options):
    """Facts for a prepared folder's data card."""

    title: str | None = None
    """The dataset's name."""
    description: str | None = None
    """What the dataset is for."""
    license: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.+_-]*$")] | None = None
    """The Hub's name for the dataset's licence, such as `cc-by-4.0`."""
    language: Annotated[list[Language], OneOrMore] | None = None
    """The dataset's languages, as ISO 639 codes. Put `no` in quotes, or YAML reads it as false."""
    labelled_by: str | None = None
    """Who or what judged the completions."""
    known_biases: str | None = None
    """The biases that are known beside the measured length bias."""


class Prepare(ReadingOptions):
    """The options of `alignkit data prepare`."""

    output: Output | None = None
    """The rows to write. By default these are preference pairs, unpaired labels, SFT rows or prompts, whichever the
    sources give. `sft` takes the best of a prompt's scored completions."""
    pairs: Literal["best_worst", "all"] = "best_worst"
    """Which pairs to make of more than two completions: the best against the worst, or every two with unequal
    scores."""
    min_margin: NonNegativeFloat = 0.0
    """The least difference in score that makes a pair. For votes it is the difference in their shares. For a ready
    pair it is its `margin`, or `score_chosen` minus `score_rejected`."""
    chat: bool = False
    """Write plain prompts and completions as conversations. That happens anyway if only some rows are plain."""
    keep_columns: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """Further columns to carry over, such as the solution that a reward function needs."""
    mask: Annotated[list[Literal["emails", "keys"]], OneOrMore] = Field(default_factory=list)
    """What to redact: `emails` replaces e-mail addresses by `[EMAIL]`, and `keys` replaces access keys of well-known
    forms by `[KEY]`."""
    test_fraction: Share | None = None
    """The share of prompts that goes into the test split. By default it is 0.1, or 0 if there are `test_sources`."""
    seed: int = 0
    """The seed of the split. Together with a prompt's text, it decides whether the prompt is held out."""
    card: Card = Card()
    """Facts for the data card. What is not given is marked unknown."""


class Audit(ReadingOptions):
    """The options of `alignkit data audit`."""

    model: Model | None = None
    """The model whose tokenizer and chat template count the tokens. Without one, lengths are in words."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The token limit at which truncated rows are counted. By default it is 1024, or the model's context length if
    that is less."""

    @model_validator(mode="after")
    def _tokens_need_a_model(self) -> Self:
        if self.max_length and not self.model:
            raise ValueError("`max_length` counts a model's tokens. Name it with --model.")
        return self
