"""Tokenise sources once, in parallel, into one memory-mapped Arrow file."""

import json
import logging
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock
from transformers import PreTrainedTokenizerBase

from alignkit.config.source import DatasetFormat
from alignkit.core.files import atomic, cache_folder, remove
from alignkit.core.groups import Answer, Group
from alignkit.core.hashing import file_fingerprint, fingerprint
from alignkit.data.reading.files import Row
from alignkit.data.selection import Dropped, Selector
from alignkit.data.sources import DatasetReader
from alignkit.data.tally import Tally

logger = logging.getLogger(__name__)

#: Part of the cache's key: raise it whenever the same rows would give other tokens or another layout.
FORMAT_VERSION = 3
CHUNK_ROWS = 512

_ANSWER = pa.struct(
    {"tokens": pa.list_(pa.int32()), "mask": pa.list_(pa.int32()), "score": pa.float64(), "characters": pa.int64()}
)
SCHEMA = pa.schema(
    {
        "prompt": pa.list_(pa.int32()),
        "answers": pa.list_(_ANSWER),
        "origin": pa.string(),
        "row": pa.string(),
        "prompt_key": pa.int64(),
    }
)

Item = tuple[str, Row, DatasetFormat | None]


class Tokenised:
    """The kept rows of some sources. Only the rows that are asked for come into memory."""

    def __init__(self, folder: Path) -> None:
        self._table = pa.ipc.open_file(pa.memory_map(str(folder / "groups.arrow"))).read_all()
        record = _read_record(folder)
        counters = {key: Counter(record["tally"][key]) for key in ("dropped", "notes", "left_out")}
        self.tally = Tally(**record["tally"] | counters)
        #: Stands for the tokens of all rows in their order, with their masks and scores.
        self.fingerprint: str = record["fingerprint"]
        #: The columns that any row has.
        self.columns: set[str] = set(record["columns"])
        #: What there is to say about columns that do not reach the model.
        self.column_warnings: list[str] = record["column_warnings"]

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Group:
        (record,) = self._table.slice(index, 1).to_pylist()
        answers = tuple(
            Answer(**answer | {"tokens": tuple(answer["tokens"]), "mask": answer["mask"] and tuple(answer["mask"])})
            for answer in record["answers"]
        )
        return Group(tuple(record["prompt"]), answers, record["origin"], json.loads(record["row"]))

    def __iter__(self) -> Iterator[Group]:
        return map(self.__getitem__, range(len(self)))

    def vocabulary(self) -> set[int]:
        """The distinct tokens of all rows."""
        tokens: set[int] = set()
        for chunk in self._table.to_batches():
            for lists in (chunk["prompt"], chunk["answers"].flatten().field("tokens")):
                tokens.update(lists.flatten().unique().to_pylist())
        return tokens

    @property
    def prompt_keys(self) -> np.ndarray:
        """Equal for rows with the same prompt."""
        keys: np.ndarray = self._table["prompt_key"].to_numpy()
        return keys


def tokenise(sources: Sequence[DatasetReader], selector: Selector, processes: int | None = None) -> Tokenised:
    """The sources' rows as tokens, from the cache if they are there and whole."""
    folder = cache_folder("data") / fingerprint(
        FORMAT_VERSION,
        [(source.label, source.fingerprint) for source in sources],
        tokenizer_fingerprint(selector.renderer.tokenizer),
        selector.renderer.settings,
        asdict(selector.needs),
        selector.max_length,
        selector.cut_prompts,
        sorted(selector.read_elsewhere),
    )
    with FileLock(folder.with_suffix(".lock")):  # one process builds it, and the others find it built
        if folder.exists() and not _is_whole(folder):
            logger.warning("The cached tokens in %s are damaged, and are made again.", folder)
            remove(folder)
        if not folder.exists():
            with atomic(folder) as scratch:
                _build(scratch, sources, selector, processes or min(os.cpu_count() or 1, 16))
    return Tokenised(folder)


def items(sources: Sequence[DatasetReader]) -> Iterator[Item]:
    return ((origin, row, source.format) for source in sources for origin, row in source)


def left_out(sources: Sequence[DatasetReader]) -> Counter[str]:
    """Once they have been read."""
    return sum((source.left_out for source in sources), Counter[str]())


def column_warnings(sources: Sequence[DatasetReader], selector: Selector) -> list[str]:
    """Once the sources have been read."""
    shapes = selector.needs.shapes
    return [warning for source in sources for warning in source.column_warnings(shapes, selector.read_elsewhere)]


def select(selector: Selector, item: Item) -> tuple[Group | None, tuple[str, str | None, list[str]]]:
    """A row's group, if it is kept, and the arguments for `Tally.add`."""
    try:
        group, notes = selector(*item)
    except Dropped as reason:
        return None, (item[0], str(reason), [])
    return group, (item[0], None, notes)


def tokens_fingerprint(group: Group) -> str:
    """Stands for all that a method is given of a row. Stored runs depend on it: never change it."""
    return fingerprint(group.prompt, [(answer.tokens, answer.mask, float(answer.score)) for answer in group.answers])


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    return fingerprint(definition, tokenizer.chat_template, tokenizer.special_tokens_map)


def _read_record(folder: Path) -> dict[str, Any]:
    record: dict[str, Any] = json.loads((folder / "record.json").read_text(encoding="utf-8"))
    return record


def _is_whole(folder: Path) -> bool:
    try:
        record = _read_record(folder)
        return bool(record.pop("checksum") == _checksum(folder, record))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _checksum(folder: Path, record: dict[str, Any]) -> str:
    return fingerprint(file_fingerprint(folder / "groups.arrow"), record)


def _build(folder: Path, sources: Sequence[DatasetReader], selector: Selector, processes: int) -> None:
    folder.mkdir()
    tally = Tally()
    columns = set[str]()
    digest = xxhash.xxh3_128()

    def chunks() -> Iterator[list[Item]]:
        rows = items(sources)
        while chunk := list(islice(rows, CHUNK_ROWS)):
            columns.update(str(name) for _, row, _ in chunk for name in row)
            yield chunk

    with pa.ipc.new_file(str(folder / "groups.arrow"), SCHEMA) as writer:
        for records, outcomes, row_digests in _convert_all(chunks(), selector, processes):
            writer.write_batch(records)
            digest.update(row_digests)
            for outcome in outcomes:
                tally.add(*outcome)
    tally.left_out = left_out(sources)
    record = {
        "tally": vars(tally),
        "fingerprint": digest.hexdigest(),
        "columns": sorted(columns),
        "column_warnings": column_warnings(sources, selector),
    }
    (folder / "record.json").write_text(json.dumps(record | {"checksum": _checksum(folder, record)}), encoding="utf-8")


def _convert_all(chunks: Iterator[list[Item]], selector: Selector, processes: int) -> Iterable[Any]:
    """Convert in order, with few chunks in flight, so that memory stays flat."""
    head = list(islice(chunks, 3))
    if processes == 1 or len(head) < 3:  # not worth starting processes
        yield from (_convert(chunk, selector) for chunk in chain(head, chunks))
        return
    with ProcessPoolExecutor(processes, initializer=_start_worker, initargs=(selector,)) as pool:
        pending: deque[Future[Any]] = deque()
        for chunk in chain(head, chunks):
            pending.append(pool.submit(_convert_in_worker, chunk))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _convert(chunk: list[Item], selector: Selector) -> tuple[pa.RecordBatch, list[Any], bytes]:
    """The kept rows, each row's arguments for `Tally.add`, and the kept rows' fingerprints."""
    groups, outcomes = zip(*(select(selector, item) for item in chunk), strict=True)
    records = [
        {
            "prompt": group.prompt,
            "answers": [vars(answer) for answer in group.answers],
            "origin": group.origin,
            "row": json.dumps(group.row, default=str),
            "prompt_key": group.prompt_key,
        }
        for group in groups
        if group is not None
    ]
    row_digests = "".join(tokens_fingerprint(group) for group in groups if group is not None)
    return pa.RecordBatch.from_pylist(records, SCHEMA), list(outcomes), row_digests.encode()


_worker_selector: Selector


def _start_worker(selector: Selector) -> None:
    global _worker_selector
    _worker_selector = selector
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _convert_in_worker(chunk: list[Item]) -> tuple[pa.RecordBatch, list[Any], bytes]:
    return _convert(chunk, _worker_selector)
