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
RECORD_FILE = "index.json"
VECTORS_FILE = "vectors.faiss"
PASSAGES_FILE = "passages.parquet"
DATA_FILES = (VECTORS_FILE, PASSAGES_FILE)
#: The glob of the folders of data. Nothing else in an index's folder is ever removed.
DATA_FOLDERS = "data-" + "[0-9a-f]" * 12
#: A passage's vectors [vectors, hidden], and for each of them the characters at which its text starts and ends.
Embedded = tuple[np.ndarray, list[list[int]]]


class Index:
    """An index that is open for reading. Its passages and vectors are loaded, and checked, when first used."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        record_path = self.folder / RECORD_FILE
        if not record_path.is_file():
            raise UserError(f"{folder} is no index. Build one with: alignkit index CORPUS --out {folder}")
        require("faiss", "retrieval", "An index")
        record = read_versioned(record_path, FORMAT_VERSION)
        try:
            self.layout = IndexLayout.parse(record["layout"])
            #: Changes with its passages, its layout and its encoder.
            self.fingerprint = str(record["fingerprint"])
            #: The folder that held the index when it was written.
            self.home = Path(record["home"])
            self.encoder_name = str(record["encoder"]["name"])
            self.encoder_fingerprint = str(record["encoder"]["fingerprint"])
            self._encoder_commit = record["encoder"]["commit"]
            self._checksums = {name: record["checksums"][name] for name in DATA_FILES}
        except (KeyError, TypeError, UserError):
            raise DamagedFile(f"{record_path} is damaged. Build the index again in a new folder.") from None

    def require_unit(self, unit: str) -> None:
        """Refuse an index that does not have a vector for each `unit`, which is "passage" or "token"."""
        if self.layout.unit != unit:
            raise UserError(f"{self.folder} has a vector for each {self.layout.unit}. Build one with unit={unit}.")

    def path_of(self, name: str) -> Path:
        """The path of a local file that the index names, which has moved with the index or has stayed behind."""
        current = Path(os.path.normpath(self.folder.resolve().parent / name))
        original = Path(os.path.normpath(self.home / name))
        return original if original.exists() and not current.exists() else current

    def encoder(self, trust_remote_code: bool) -> ModelSource:
        """Find the encoder that the index was built with, and check that its weights are still the same."""
        name = self.encoder_name if self._encoder_commit else str(self.path_of(self.encoder_name))
        try:
            source = locate(name, self._encoder_commit, trust_remote_code)
        except UserError as error:
            advice = f"If it has moved, run: alignkit index --out {self.folder} encoder=PATH"
            raise UserError(f"The encoder of {self.folder}: {error} {advice}") from None
        self.require_encoder(source.fingerprint, f"what {name} now holds")
        return source

    def require_encoder(self, expected: str, name: str) -> None:
        """Refuse an index whose encoder's fingerprint is not `expected`. `name` describes the expected encoder."""
        if expected != self.encoder_fingerprint:
            raise UserError(
                f"{self.folder} was built with another encoder ({self.encoder_name}) than {name}, so their vectors do "
                "not compare. Build an index with that encoder in a new folder."
            )

    def search(self, queries: np.ndarray, count: int) -> np.ndarray:
        """The ids of the vectors with the highest dot products, best first, by exact search. [queries, count or all]"""
        vector_ids: np.ndarray = self._faiss.search(queries, min(count, self._faiss.ntotal))[1]
        return vector_ids

    def vectors(self, vector_ids: np.ndarray) -> np.ndarray:
        """Look up vectors by their ids. [...] -> [..., hidden]"""
        vectors: np.ndarray = self._faiss.reconstruct_batch(vector_ids.ravel())
        return vectors.reshape(*vector_ids.shape, -1)

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def passage(self, passage_id: int) -> Passage:
        """Look up a passage. With `unit=passage`, its id is also that of its vector."""
        return Passage(*(self._table[field.name][passage_id].as_py() for field in fields(Passage)))

    def embedded(self, passage_id: int) -> Embedded:
        """A passage's vectors, and their spans in its text."""
        vector_ids = np.arange(self.offsets[passage_id], self.offsets[passage_id + 1])
        return self.vectors(vector_ids), self._table["spans"][passage_id].as_py()

    @cached_property
    def offsets(self) -> np.ndarray:
        """The id of each passage's first vector, and then the number of all vectors. [passages + 1]"""
        vector_counts = self._table["spans"].combine_chunks().value_lengths().to_numpy()
        return np.concatenate([[0], vector_counts.cumsum()])

    @cached_property
    def _table(self) -> Any:
        return pyarrow.parquet.read_table(self._checked_path(PASSAGES_FILE))

    @cached_property
    def _faiss(self) -> Any:
        import faiss

        return faiss.deserialize_index(np.fromfile(self._checked_path(VECTORS_FILE), np.uint8))

    def _checked_path(self, name: str) -> Path:
        path = _data_folder(self.folder, self.fingerprint) / name
        if not path.is_file() or file_fingerprint(path) != self._checksums[name]:
            raise DamagedFile(f"{path} is missing or damaged. Restore it, or build the index again in a new folder.")
        return path


def write_index(
    folder: Path,
    layout: IndexLayout,
    encoder: dict[str, Any],
    passages: Sequence[Passage],
    embedded: Sequence[Embedded],
) -> None:
    """Write an index. The old data is removed only once the record names the new, so an interruption loses nothing."""
    passage_fingerprints = [fingerprint(asdict(passage)) for passage in passages]
    index_fingerprint = fingerprint(layout.model_dump(), encoder["fingerprint"], passage_fingerprints)
    data_folder = _data_folder(folder, index_fingerprint)
    if not data_folder.is_dir():
        _write_data(data_folder, passages, embedded)

    record = {
        "format_version": FORMAT_VERSION,
        "fingerprint": index_fingerprint,
        "home": str(folder.resolve().parent),
        "encoder": encoder,
        "layout": layout.model_dump(),
        "checksums": {name: file_fingerprint(data_folder / name) for name in DATA_FILES},
    }
    write_json(folder / RECORD_FILE, record)

    for path in [*folder.glob(DATA_FOLDERS), *folder.glob(f".{DATA_FOLDERS}.partial")]:
        if path != data_folder:
            remove(path)


def _data_folder(folder: Path, index_fingerprint: str) -> Path:
    return folder / f"data-{index_fingerprint[:12]}"


def _write_data(data_folder: Path, passages: Sequence[Passage], embedded: Sequence[Embedded]) -> None:
    import faiss

    first_vectors, _ = embedded[0]
    faiss_index = faiss.IndexFlatIP(first_vectors.shape[1])
    rows = []
    for passage, (vectors, spans) in zip(passages, embedded, strict=True):
        faiss_index.add(vectors)
        rows.append(asdict(passage) | {"spans": spans})
    with atomic(data_folder) as scratch:
        scratch.mkdir()
        (scratch / VECTORS_FILE).write_bytes(faiss.serialize_index(faiss_index).data)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), scratch / PASSAGES_FILE)
