"""Which of the given sources are held out already."""

import re
from pathlib import Path
from typing import TypeVar

from alignkit.config.locations import matching_files
from alignkit.config.preparation import ReadingOptions
from alignkit.config.source import Source
from alignkit.data.sources import split_files

R = TypeVar("R", bound=ReadingOptions)

SPLITS = ("test", "validation", "valid", "val", "dev", "eval")
HELD_OUT = re.compile(rf"(?<![a-z])({'|'.join(SPLITS)})(?![a-z])", re.IGNORECASE)


def with_test_sources(options: R) -> R:
    """A folder's other splits, and files named like one beside files that are not; unless `test_sources` is set."""
    if "test_sources" in options.model_fields_set:
        return options
    train, test = list[Source](), list[Source]()
    for source in options.sources:
        path = source.path if isinstance(source.path, str) and not (source.split or source.data_files) else ""
        if path and Path(path).is_dir():
            splits = [split for split in SPLITS if any(file.stat().st_size for file in split_files(path, split))]
            test += [source.model_copy(update={"split": split}) for split in splits]
        files = matching_files(path)
        if not any(HELD_OUT.search(file.name) for file in files):
            train.append(source)
            continue
        for file in files:
            (test if HELD_OUT.search(file.name) else train).append(source.model_copy(update={"path": str(file)}))
    return options.model_copy(update={"sources": train, "test_sources": test}) if train and test else options
