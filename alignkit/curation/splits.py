"""Find out which of the given sources are held out already."""

import re
from pathlib import Path
from typing import TypeVar

from alignkit.config.locations import matching_files
from alignkit.config.preparation import ReadingOptions
from alignkit.config.source import Source
from alignkit.data.sources import split_files

OptionsT = TypeVar("OptionsT", bound=ReadingOptions)

HELD_OUT_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")
_HELD_OUT_NAME = re.compile(rf"(?<![a-z])({'|'.join(HELD_OUT_SPLITS)})(?![a-z])", re.IGNORECASE)


def with_test_sources(options: OptionsT) -> OptionsT:
    """Fill in `test_sources`, unless the user has set it.

    Held out are a folder's test and validation splits, and files that are named like such a split, as long as some
    other source is left to train on.
    """
    if "test_sources" in options.model_fields_set:
        return options
    train: list[Source] = []
    test: list[Source] = []
    for source in options.sources:
        if not isinstance(source.path, str) or source.split or source.data_files:
            train.append(source)
            continue
        test += _held_out_splits(source)
        files = matching_files(source.path)
        if not any(_HELD_OUT_NAME.search(file.name) for file in files):
            train.append(source)
            continue
        for file in files:
            side = test if _HELD_OUT_NAME.search(file.name) else train
            side.append(source.model_copy(update={"path": str(file)}))
    if not train or not test:
        return options
    return options.model_copy(update={"sources": train, "test_sources": test})


def _held_out_splits(source: Source) -> list[Source]:
    """If the source is a folder, a source for each of its held-out splits that is not empty."""
    if not Path(source.path).is_dir():
        return []
    splits = []
    for split in HELD_OUT_SPLITS:
        if any(file.stat().st_size for file in split_files(source.path, split)):
            splits.append(source.model_copy(update={"split": split}))
    return splits
