"""The arguments of `alignkit index`, checked before torch is imported."""

import os
from pathlib import Path
from typing import Any

from alignkit.config.recipes import Overrides, PathLike, apply_overrides
from alignkit.research.retrieval.options import Indexing


def index_corpus(corpus: Any, overrides: Overrides, out: PathLike) -> dict[str, Any]:
    """Build or update the index in `out` from paths or from rows. `alignkit.index` describes the arguments."""
    options = Indexing.parse(apply_overrides({}, overrides))
    items = [corpus] if isinstance(corpus, str | os.PathLike) else corpus
    folder = Path(out).expanduser()
    from alignkit.research.retrieval.indexing import update_index

    if all(isinstance(item, str | os.PathLike) for item in items):
        return update_index([str(path) for path in items], None, options, folder)
    return update_index([], items, options, folder)
