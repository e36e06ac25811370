"""The options of `alignkit index`."""

from typing import Annotated, Literal

from pydantic import Field

from alignkit.config.fields import Location, OneOrMore
from alignkit.config.options import Options


class IndexLayout(Options):
    """The options that an index is built with, and that no update can change."""

    unit: Literal["passage", "token"] = "passage"
    """What gets a vector: each passage, for `rag`, or each token, for `npm`."""
    pooling: Literal["mean", "first", "last"] = "mean"
    """How hidden states are pooled into a passage's or a query's vector. Use what the encoder was trained with: BGE
    models take the `first` (CLS) token."""
    passage_tokens: int = Field(200, ge=8)
    """The chunk size: the most tokens of a passage. Text is split at headings, or else at paragraphs, sentences or
    words."""


class Indexing(IndexLayout):
    """The options of `alignkit index`."""

    encoder: Location = "sentence-transformers/all-MiniLM-L6-v2"
    """The embedding model. An index that exists keeps its own encoder, `unit`, `pooling` and `passage_tokens`."""
    remove: Annotated[list[Location], OneOrMore] = Field(default_factory=list)
    """Files or folders whose passages are taken out of the index."""
    trust_remote_code: bool = False
    """Run code from the encoder's repository."""
