"""The function `alignkit.index`. The retrieval family does the work."""

from typing import Any

from alignkit.config.recipes import Overrides, PathLike
from alignkit.core.connection import HUB
from alignkit.core.registry import Registry

_COMMANDS: Registry[Any] = Registry("command", {"index": "alignkit.research.retrieval.command:index_corpus"})


@HUB.falling_back_to_cache()
def index(corpus: Any, overrides: Overrides = (), *, out: PathLike) -> dict[str, Any]:
    """Build or update the index in `out`, and return its counts. Only text that it does not have yet is embedded.

    `corpus` is a file, glob or folder, or a list of them; or a `datasets.Dataset` or list of rows with a `text`. The
    index follows what has changed in them, and what is deleted from a folder. It keeps all other files' passages.
    """
    counts: dict[str, Any] = _COMMANDS["index"](corpus, overrides, out)
    return counts
