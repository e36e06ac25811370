"""An index on disk: `index.json` names the one folder of passages and vectors that is current."""

import os
from collections.abc import Sequence
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from alignkit.core.errors import DamagedFile, UserError, require
from alignkit.core.files import atomic, read_versioned, remove, write_json
from alignkit.core.hashing import file_fingerprint, fingerprint
from alignkit.models.locate import ModelSource, locate
from alignkit.research.retrieval.corpus import Passage
from alignkit.research.retrieval.options import IndexLayout

FORMAT_VERSION = 1
RECORD, VECTORS, PASSAGES = "index.json", "vectors.faiss", "passages.parquet"
#: The folders of data. Nothing else in an index's folder is ever removed.
DATA = "data-" + "[0-9a-f]" * 12
#: A passage's vectors [vectors, hidden], and the characters at which the text of each starts and ends.
Embedded = tuple[np.ndarray, list[list[int]]]


class Index:
    """Opening it reads its record alone."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        if not (self.folder / RECORD).is_file():
            raise UserError(f"{folder} is no index. Build one with: alignkit index CORPUS --out {folder}")
        require("faiss", "retrieval", "An index")
        record = read_versioned(self.folder / RECORD, FORMAT_VERSION)
        try:
            self.layout = IndexLayout.parse(record["layout"])
            #: Follows its passages, its layout and its encoder.
            self.fingerprint, self.home = str(record["fingerprint"]), Path(record["home"])
            self.encoder_name, self.encoder_fingerprint = (str(record["encoder"][k]) for k in ("name", "fingerprint"))
            self._commit, self._data = record["encoder"]["commit"], self.folder / f"data-{self.fingerprint[:12]}"
            self._checksums = {name: record["checksums"][name] for name in (VECTORS, PASSAGES)}
        except (KeyError, TypeError, UserError):
            raise DamagedFile(f"{self.folder / RECORD} is damaged. Build the index again in a new folder.") from None

    def require_unit(self, unit: str) -> None:
        if self.layout.unit != unit:
            raise UserError(f"{self.folder} has a vector for each {self.layout.unit}. Build one with unit={unit}.")

    def located(self, name: str) -> Path:
        """A local file, which has moved with the index or has stayed behind."""
        here, there = (Path(os.path.normpath(folder / name)) for folder in (self.folder.resolve().parent, self.home))
        return there if there.exists() and not here.exists() else here

    def encoder(self, trust_remote_code: bool) -> ModelSource:
        try:
            name = self.encoder_name if self._commit else str(self.located(self.encoder_name))
            files = locate(name, self._commit, trust_remote_code)
        except UserError as error:
            cure = f"If it has moved, run: alignkit index --out {self.folder} encoder=PATH"
            raise UserError(f"The encoder of {self.folder}: {error} {cure}") from None
        self.require_encoder(files.fingerprint, f"what {name} now holds")
        return files

    def require_encoder(self, expected: str, name: str) -> None:
        if expected != self.encoder_fingerprint:
            raise UserError(
                f"{self.folder} was built with another encoder ({self.encoder_name}) than {name}, so their vectors do "
                "not compare. Build an index with that encoder in a new folder."
            )

    def search(self, queries: np.ndarray, count: int) -> np.ndarray:
        """The vectors with the highest dot products, the best first. It is exact. [queries, count or all]"""
        found: np.ndarray = self._faiss.search(queries, min(count, self._faiss.ntotal))[1]
        return found

    def vectors(self, numbers: np.ndarray) -> np.ndarray:
        """[...] -> [..., hidden]"""
        vectors: np.ndarray = self._faiss.reconstruct_batch(numbers.ravel())
        return vectors.reshape(*numbers.shape, -1)

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def passage(self, number: int) -> Passage:
        return Passage(*(self._table[field.name][number].as_py() for field in fields(Passage)))

    def embedded(self, number: int) -> Embedded:
        return self.vectors(np.arange(*self.firsts[number : number + 2])), self._table["spans"][number].as_py()

    @cached_property
    def firsts(self) -> np.ndarray:
        """Each passage's first vector, and the number of all. [passages + 1]"""
        return np.concatenate([[0], self._table["spans"].combine_chunks().value_lengths().to_numpy().cumsum()])

    @cached_property
    def _table(self) -> Any:
        return pyarrow.parquet.read_table(self._checked(PASSAGES))

    @cached_property
    def _faiss(self) -> Any:
        import faiss

        return faiss.deserialize_index(np.fromfile(self._checked(VECTORS), np.uint8))

    def _checked(self, name: str) -> Path:
        if not (path := self._data / name).is_file() or file_fingerprint(path) != self._checksums[name]:
            raise DamagedFile(f"{path} is missing or damaged. Restore it, or build the index again in a new folder.")
        return path


def write_index(
    folder: Path,
    layout: IndexLayout,
    encoder: dict[str, Any],
    passages: Sequence[Passage],
    embedded: Sequence[Embedded],
) -> None:
    """The old data goes only once the record names the new."""
    import faiss

    digest = fingerprint(layout.model_dump(), encoder["fingerprint"], [fingerprint(asdict(p)) for p in passages])
    data, vectors = folder / f"data-{digest[:12]}", faiss.IndexFlatIP(embedded[0][0].shape[1])
    if not data.is_dir():
        for own, _ in embedded:
            vectors.add(own)
        rows = [asdict(passage) | {"spans": spans} for passage, (_, spans) in zip(passages, embedded, strict=True)]
        with atomic(data) as scratch:
            scratch.mkdir()
            (scratch / VECTORS).write_bytes(faiss.serialize_index(vectors).data)
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), scratch / PASSAGES)
    record = {"fingerprint": digest, "home": str(folder.resolve().parent), "encoder": encoder}
    checksums = {name: file_fingerprint(data / name) for name in (VECTORS, PASSAGES)}
    write_json(
        folder / RECORD,
        {"format_version": FORMAT_VERSION, **record, "layout": layout.model_dump(), "checksums": checksums},
    )
    for old in {*folder.glob(DATA), *folder.glob(f".{DATA}.partial")} - {data}:
        remove(old)
