"""Embeddings of texts, for the metrics `coherence` and `mauve`."""

from collections.abc import Sequence

import numpy as np

from alignkit.models.embedder import Embedder


class CachedEmbedder:
    """Embeds each text only once, since the prompts and references are the same for all candidates."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._embeddings: dict[str, np.ndarray] = {}

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """The texts' embeddings. [texts, dimensions]"""
        new_texts = [text for text in dict.fromkeys(texts) if text not in self._embeddings]
        if new_texts:
            self._embeddings.update(zip(new_texts, self._embedder(new_texts), strict=True))
        return np.stack([self._embeddings[text] for text in texts])
