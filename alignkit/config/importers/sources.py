"""Other toolkits' data sets as a recipe's sources."""

from pathlib import Path
from typing import Any

from alignkit.config.importers.translation import Translation

SOURCE_KEYS = ("path", "name", "split", "revision", "data_files")
SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".gz")
#: What `datasets.load_dataset` takes in place of a path, to read the files in `data_files`.
BUILDERS = ("json", "csv", "parquet", "text")


def is_file(path: str) -> bool:
    """Whether `path` names a local file, or a glob of them. Such a source has no splits."""
    return path.lower().endswith(SUFFIXES) or Path(path).is_file()


def set_sources(translation: Translation, recipe_key: str, sources: list[dict[str, Any]], origin: str) -> None:
    """Set `data.train` or `data.eval`, unless there are no `sources`."""
    if sources:
        translation.set(recipe_key, [_as_source(translation, source) for source in sources], origin)


def count_rows(translation: Translation, source: dict[str, Any]) -> int | None:
    """The number of rows of one of the other toolkit's data sets, if it is a local file."""
    return translation.count_rows(_as_source(translation, source))


def resampled(factor: float) -> dict[str, float]:
    """A source's keys for `factor` times its rows. As in the other toolkits, fewer rows are the same in every epoch."""
    return {"weight": factor} if factor > 1 else {"fraction": factor}


def turns_column(role_key: str, has_pair: Any) -> str:
    """What alignkit calls the messages: ShareGPT's, those before a pair of completions, or a whole conversation."""
    if role_key == "from":
        return "conversations"
    return "prompt" if has_pair else "messages"


def _as_source(translation: Translation, given: dict[str, Any]) -> dict[str, Any]:
    """Name a local file directly, and leave out what is not set."""
    source = dict(given)
    split = source.get("split") or "train"
    files = source.get("data_files")
    if isinstance(files, dict):
        files = source["data_files"] = files[split.partition("[")[0]]
        source["split"] = None
    if isinstance(files, list) and len(files) == 1:
        files = files[0]
    if isinstance(files, str) and source["path"] in BUILDERS:
        source["path"] = files

    if is_file(source["path"]):
        source["split"] = None
        if isinstance(files, str):
            source["data_files"] = None
    if "[" in split and not source["split"]:
        translation.differences[f"split of {source['path']}"] = "all its rows are read. Set `fraction` or `max_rows`"
    for key in ("fraction", "weight"):
        if source.get(key) == 1:
            del source[key]
    return {key: value for key, value in source.items() if value}
