"""Warnings about what a file holds, each given once."""

import logging
from functools import lru_cache
from pathlib import Path

logger = logging.getLogger(__name__)


def warn_once(path: Path, message: str) -> None:
    """Log a warning, unless it was given already for the unchanged file. A command reads its sources several times."""
    _log(message, path.resolve(), path.stat().st_mtime_ns)


@lru_cache(maxsize=1024)
def _log(message: str, path: Path, modified: int) -> None:
    logger.warning("%s", message)
