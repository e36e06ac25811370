"""The model kind of a generator that the method `rag` has trained."""

import logging
from dataclasses import dataclass

from alignkit.models.kinds import CausalLM
from alignkit.models.locate import ModelSource

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RetrievalAugmentedLM(CausalLM):
    """A causal language model that expects passages in its prompts. The decoder `rag` loads its query encoder."""

    source: ModelSource

    @classmethod
    def from_saved(cls, source: ModelSource) -> "RetrievalAugmentedLM":
        return cls(source)

    def check_decoder(self, name: str) -> None:
        if name != "rag":
            logger.warning("%s was trained to read passages. Set decoder.name=rag and decoder.index.", self.source)
