"""Texts as vectors, for coherence and MAUVE."""

from collections.abc import Sequence

import numpy as np

from alignkit.models.embedder import Embedder


class Embeddings:
    """Prompts and references are the same for all systems, and are embedded once."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder, self._known = embedder, dict[str, np.ndarray]()

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            self._known.update(zip(new, self._embedder(new), strict=True))
        return np.stack([self._known[text] for text in texts])
