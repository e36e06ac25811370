"""Lay token sequences out for one forward pass: as a prefix tree, or as a padded batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from alignkit.core.groups import Tokens


@dataclass(frozen=True)
class Branch:
    """The tokens that one sequence adds to the tree. They lie side by side, and are the end of `path`."""

    size: int
    #: The places of the whole sequence, from the root.
    path: np.ndarray


@dataclass(frozen=True)
class Layout:
    """`tokens` and `positions` are the model's input; a *place* is an index into them, flattened."""

    tokens: np.ndarray
    positions: np.ndarray
    #: For each given sequence, the places of its tokens.
    paths: list[np.ndarray]


@dataclass(frozen=True)
class Padded(Layout):
    """One row for each distinct sequence, padded on the right."""

    real: np.ndarray


@dataclass(frozen=True)
class PrefixTree(Layout):
    """One row, in depth-first order, in which every distinct prefix stands once. A token sees its ancestors."""

    branches: list[Branch]

    def last_descendants(self) -> np.ndarray:
        """In depth-first order, token `k` is seen by exactly the places from `k` to `last_descendants()[k]`."""
        last = np.arange(self.tokens.size)
        for branch in self.branches:
            last[branch.path] = branch.path[-1]
        return last


def prefix_tree(sequences: Sequence[Tokens]) -> PrefixTree:
    tokens: list[int] = []
    positions: list[int] = []
    branches = []
    paths = {}
    path = np.empty(0, dtype=np.int64)
    for sequence, shared in _depth_first(sequences):
        size = len(sequence) - shared
        path = paths[sequence] = np.concatenate([path[:shared], np.arange(len(tokens), len(tokens) + size)])
        branches.append(Branch(size, path))
        tokens += sequence[shared:]
        positions += range(shared, len(sequence))
    return PrefixTree(np.array([tokens]), np.array([positions]), [paths[s] for s in sequences], branches)


def padded(sequences: Sequence[Tokens]) -> Padded:
    rows = {sequence: row for row, sequence in enumerate(dict.fromkeys(sequences))}
    lengths = np.array([len(sequence) for sequence in rows])
    positions = np.tile(np.arange(lengths.max()), (len(rows), 1))
    real = positions < lengths[:, None]
    tokens = np.zeros_like(positions)
    tokens[real] = np.concatenate(list(rows))
    paths = [rows[sequence] * real.shape[1] + np.arange(len(sequence)) for sequence in sequences]
    return Padded(tokens, positions, paths, real)


def tree_size(sequences: Iterable[Tokens]) -> int:
    """The tokens of `prefix_tree(sequences)`, without building it."""
    return sum(len(sequence) - shared for sequence, shared in _depth_first(sequences))


def _depth_first(sequences: Iterable[Tokens]) -> Iterator[tuple[Tokens, int]]:
    """The distinct sequences in sorted order, each with the length that it shares with the one before."""
    for previous, sequence in pairwise([(), *sorted(set(sequences))]):
        differences = (i for i, (a, b) in enumerate(zip(previous, sequence, strict=False)) if a != b)
        yield sequence, next(differences, len(previous))
