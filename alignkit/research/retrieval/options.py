"""The options of `alignkit index`."""

from typing import Annotated, Literal

from pydantic import Field

from alignkit.config.fields import Location, OneOrMore
from alignkit.config.options import Options


class IndexLayout(Options):
    """What an index is built with, and keeps for good."""

    unit: Literal["passage", "token"] = "passage"
    """What gets a vector: each passage, for `rag`, or each token, for `npm`."""
    pooling: Literal["mean", "first", "last"] = "mean"
    """The states that make a passage's or a query's vector, as the encoder was trained: BGE's take the `first`."""
    passage_tokens: int = Field(200, ge=8)
    """The most tokens of a passage. Text is cut at headings, else paragraphs, else sentences, else words."""


class Indexing(IndexLayout):
    encoder: Location = "sentence-transformers/all-MiniLM-L6-v2"
    """The model that embeds. An index that exists keeps its own, and so for the three keys above."""
    remove: Annotated[list[Location], OneOrMore] = Field(default_factory=list)
    """Files or folders whose passages are taken out."""
    trust_remote_code: bool = False
    """Run code from the encoder's repository."""
