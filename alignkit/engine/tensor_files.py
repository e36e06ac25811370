"""Safetensors files that carry a checksum of their tensors."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

#: The metadata key of the checksum over the tensors' names, types, shapes and values.
CHECKSUM = "xxh3_tensors"
#: The first release's, over the values alone.
VALUES_CHECKSUM = "xxh3"


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write tensors as a safetensors file, with their checksum in its metadata."""
    values = {name: tensors[name].cpu().contiguous() for name in sorted(tensors)}
    try:
        save_file(values, path, metadata={CHECKSUM: _checksum(values.items())})
    except SafetensorError as error:  # its name for a full disk
        raise OSError(f"{path}: {error}") from None


def is_whole(path: Path) -> bool:
    """Whether the file exists, and its tensors have the checksum that was written with them."""
    try:
        with safe_open(path, "pt") as file:
            return _has_its_checksum(file)
    except (SafetensorError, FileNotFoundError):
        return False


class Pieces:
    """One flat tensor whose pieces lie in several files. Slicing it reads only the rows that hold the range."""

    def __init__(self, name: str, files: Sequence[safe_open]) -> None:
        self._name = name
        self._files = files

    def __getitem__(self, span: slice) -> Tensor:
        parts = []
        piece_start = 0
        for file in self._files:
            if piece_start >= span.stop:
                break
            piece = file.get_slice(self._name)
            shape = piece.get_shape()
            size = math.prod(shape)
            # The range, counted from the start of this piece.
            start = max(span.start - piece_start, 0)
            stop = min(span.stop - piece_start, size)
            piece_start += size
            if start >= stop:
                continue
            if stop - start == size:
                parts.append(file.get_tensor(self._name).flatten())
                continue
            row_size = size // shape[0]
            first_row = start // row_size
            rows = piece[first_row : math.ceil(stop / row_size)]
            parts.append(rows.flatten().narrow(0, start - first_row * row_size, stop - start))
        return torch.cat(parts) if parts else torch.empty(0)


class Joined(Mapping[str, Tensor]):
    """Flat tensors whose pieces lie in several files, read one at a time."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self._files = [safe_open(path, "pt") for path in paths]
        self._holders: dict[str, list[safe_open]] = {}
        for file in self._files:
            for name in file.keys():  # noqa: SIM118
                self._holders.setdefault(name, []).append(file)

    @property
    def checksums(self) -> list[dict[str, str] | None]:
        """The checksums that were written with the files. They identify the tensors, if no file is damaged."""
        return [file.metadata() for file in self._files]

    def unread(self) -> dict[str, Pieces]:
        """The tensors by name, for a caller that reads only a range of each."""
        return {name: Pieces(name, files) for name, files in self._holders.items()}

    def find_damaged(self) -> Path | None:
        """The first file whose tensors lack the checksum that was written with them, if there is one."""
        for path, file in zip(self.paths, self._files, strict=True):
            if not _has_its_checksum(file):
                return path
        return None

    def __getitem__(self, name: str) -> Tensor:
        return torch.cat([file.get_tensor(name).flatten() for file in self._holders[name]])

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __len__(self) -> int:
        return len(self._holders)


def _has_its_checksum(file: safe_open) -> bool:
    metadata = file.metadata() or {}
    tensors = ((name, file.get_tensor(name)) for name in sorted(file.keys()))
    if VALUES_CHECKSUM in metadata:
        return bool(metadata[VALUES_CHECKSUM] == _checksum(tensors, values_only=True))
    return bool(metadata.get(CHECKSUM) == _checksum(tensors))


def _checksum(tensors: Iterable[tuple[str, Tensor]], values_only: bool = False) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in tensors:
        if not values_only:
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
