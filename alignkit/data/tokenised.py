"""Tokenise sources once, in parallel, into one memory-mapped Arrow file."""

import json
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock
from transformers import PreTrainedTokenizerBase

from alignkit.config.source import Shape
from alignkit.core.errors import UserError
from alignkit.core.files import atomic, cache_folder
from alignkit.core.groups import Answer, Group
from alignkit.core.hashing import fingerprint
from alignkit.data.readers import Row
from alignkit.data.reasons import DROP_REASONS
from alignkit.data.selection import Dropped, Selector
from alignkit.data.sources import OpenSource

#: Part of the cache's key: raise it whenever the same rows would give other tokens or another layout.
FORMAT_VERSION = 2
CHUNK_ROWS = 512
EXAMPLES_KEPT = 3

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

Item = tuple[str, Row, Shape | None]


@dataclass
class Tally:
    """Rows read = rows kept + rows dropped."""

    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    #: The first few rows of each reason and note.
    examples: dict[str, list[str]] = field(default_factory=dict)
    #: Stored rows that their source left out, and so are not among those read.
    left_out: Counter[str] = field(default_factory=Counter)

    def add(self, origin: str, dropped: str | None, notes: Sequence[str]) -> None:
        self.read += 1
        self.dropped.update([dropped] if dropped else [])
        self.notes.update(notes)
        for name in [dropped] if dropped else notes:
            if len(self.examples.setdefault(name, [])) < EXAMPLES_KEPT:
                self.examples[name].append(origin)

    def require_enough(self, key: str, max_dropped: float) -> None:
        dropped = self.dropped.total()
        if not self.read:
            raise UserError(f"{key} has no rows. Check the files that it names.")
        if dropped == self.read or dropped > max_dropped * self.read:
            reasons = "".join(
                f"\n  {count} {reason}: {DROP_REASONS[reason]} (first: {self.examples[reason][0]})"
                for reason, count in self.dropped.most_common()
            )
            cure = "" if dropped == self.read else "\nTo train on the rest, raise data.max_dropped."
            raise UserError(f"{key}: {dropped} of {self.read} rows would be dropped.{reasons}{cure}")


class Tokenised:
    """The kept rows of some sources. Only the rows that are asked for come into memory."""

    def __init__(self, folder: Path) -> None:
        self._table = pa.ipc.open_file(pa.memory_map(str(folder / "groups.arrow"))).read_all()
        tally = json.loads((folder / "tally.json").read_text(encoding="utf-8"))
        self.tally = Tally(**tally | {key: Counter(tally[key]) for key in ("dropped", "notes", "left_out")})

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


def tokenise(sources: Sequence[OpenSource], selector: Selector, processes: int | None = None) -> Tokenised:
    """The sources' rows as tokens, from the cache if they are there."""
    folder = cache_folder("data") / fingerprint(
        FORMAT_VERSION,
        [(source.label, source.fingerprint) for source in sources],
        tokenizer_fingerprint(selector.encoder.tokenizer),
        selector.encoder.settings,
        asdict(selector.needs),
        selector.max_length,
        selector.cut_prompts,
    )
    with FileLock(folder.with_suffix(".lock")):  # one process builds it, and the others find it built
        if not folder.exists():
            with atomic(folder) as scratch:
                _build(scratch, sources, selector, processes or min(os.cpu_count() or 1, 16))
    return Tokenised(folder)


def items(sources: Sequence[OpenSource]) -> Iterator[Item]:
    return ((origin, row, source.shape) for source in sources for origin, row in source)


def left_out(sources: Sequence[OpenSource]) -> Counter[str]:
    """Once they have been read."""
    return sum((source.left_out for source in sources), Counter[str]())


def select(selector: Selector, item: Item) -> tuple[Group | None, tuple[str, str | None, list[str]]]:
    """A row's group, if it is kept, and the arguments for `Tally.add`."""
    try:
        group, notes = selector(*item)
    except Dropped as reason:
        return None, (item[0], str(reason), [])
    return group, (item[0], None, notes)


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    return fingerprint(definition, tokenizer.chat_template, tokenizer.special_tokens_map)


def _build(folder: Path, sources: Sequence[OpenSource], selector: Selector, processes: int) -> None:
    folder.mkdir()
    tally, rows = Tally(), items(sources)
    with pa.ipc.new_file(str(folder / "groups.arrow"), SCHEMA) as writer:
        for records, outcomes in _convert_all(iter(lambda: list(islice(rows, CHUNK_ROWS)), []), selector, processes):
            writer.write_batch(records)
            for outcome in outcomes:
                tally.add(*outcome)
    tally.left_out = left_out(sources)
    (folder / "tally.json").write_text(json.dumps(vars(tally)), encoding="utf-8")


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


def _convert(chunk: list[Item], selector: Selector) -> tuple[pa.RecordBatch, list[Any]]:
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
    return pa.RecordBatch.from_pylist(records, SCHEMA), list(outcomes)


_worker_selector: Selector


def _start_worker(selector: Selector) -> None:
    global _worker_selector
    _worker_selector = selector
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _convert_in_worker(chunk: list[Item]) -> tuple[pa.RecordBatch, list[Any]]:
    return _convert(chunk, _worker_selector)
