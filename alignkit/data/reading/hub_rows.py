"""The rows of a dataset on the Hub."""

import math
from typing import Any

from filelock import FileLock

from alignkit.config.source import Source
from alignkit.core.connection import HUB
from alignkit.core.errors import UserError, first_line
from alignkit.core.files import atomic, cache_folder, remove
from alignkit.core.hashing import fingerprint


def hub_rows(source: Source, split: str) -> Any:
    """A `datasets.Dataset`. With `max_rows`, only as much of it is downloaded as those rows need."""
    from datasets import load_dataset  # slow to import, and local files do without it

    HUB.probe_once()
    if source.data_files and not source.split:
        split = "train"  # `data_files` alone always makes a split of this name
    names = (source.path, source.name)
    arguments = {
        "split": split,
        "revision": source.revision,
        "data_files": source.data_files,
    }
    try:
        if source.max_rows is None:
            return load_dataset(*names, **arguments)
        return _first_rows(names, arguments, math.ceil(source.max_rows / source.fraction))
    except Exception as error:  # datasets raises a dozen unrelated types for a wrong id, subset or split
        raise UserError(
            f"{source.path}: no such local path, and the Hub did not give it ({first_line(error)}). Check the id, "
            "`name`, `split` and the network; for a private dataset, run `hf auth login`. For a node without "
            "a network, run `alignkit prefetch` first."
        ) from None


def _first_rows(names: tuple[str, str | None], arguments: dict[str, Any], count: int) -> Any:
    """Stream the first `count` rows. Streaming leaves nothing in the Hub's cache, so a copy is kept for offline use."""
    from datasets import Dataset, load_dataset
    from huggingface_hub import constants

    copy = cache_folder("hub_rows") / fingerprint(names, arguments, count)
    is_sliced = any(sign in arguments["split"] for sign in "[+")  # as in train[:10%], which cannot be streamed
    with FileLock(copy.with_suffix(".lock")):
        if constants.HF_HUB_OFFLINE and copy.exists():
            return Dataset.load_from_disk(str(copy), keep_in_memory=True)
        if constants.HF_HUB_OFFLINE or is_sliced:
            return load_dataset(*names, **arguments)
        stream = load_dataset(*names, **arguments, streaming=True).decode(False)
        rows = list(stream.take(count))
        columns = dict.fromkeys(name for row in rows for name in row)
        dataset = Dataset.from_dict({name: [row.get(name) for row in rows] for name in columns}, stream.features)
        if rows:
            remove(copy)
            with atomic(copy) as scratch:
                dataset.save_to_disk(str(scratch))
        return dataset
