"""The order of the rows in an epoch. It follows from the seed, the epoch and the rows alone.

Stored runs depend on every order here: never change one. RandomState's stream is frozen across NumPy releases, which
a resumed run relies on.
"""

import math
from collections.abc import Sequence

import numpy as np

from alignkit.core.hashing import derive_seed

#: Rows with a more common prompt are shuffled apart, or data with few prompts would be trained one prompt at a time.
MOST_KEPT_TOGETHER = 16


def rows_per_epoch(source_sizes: Sequence[int], weights: Sequence[float]) -> list[int]:
    """How many rows each source gives to an epoch: its size times its weight, rounded, but not down to 0."""
    counts = []
    for size, weight in zip(source_sizes, weights, strict=True):
        nearest = math.floor(size * weight + 0.5)
        counts.append(max(nearest, 1) if size else 0)
    return counts


def shuffled(prompt_keys: np.ndarray, seed: int) -> np.ndarray:
    """The indices of all rows in a random order, in which rows that share a prompt are adjacent. [rows]"""
    random = _random_state(seed)

    # A bundle is a set of rows that stay adjacent: all rows of one prompt, or one row of a very common prompt.
    _, prompt_of_row, rows_per_prompt = np.unique(prompt_keys, return_inverse=True, return_counts=True)
    stands_alone = rows_per_prompt[prompt_of_row] > MOST_KEPT_TOGETHER
    single_row_bundle = len(rows_per_prompt) + stands_alone.cumsum() - 1
    bundle_of_row = np.where(stands_alone, single_row_bundle, prompt_of_row)

    rank_within_bundle = random.permutation(len(bundle_of_row))
    rank_of_bundle = random.permutation(bundle_of_row.max() + 1)
    return np.lexsort((rank_within_bundle, rank_of_bundle[bundle_of_row]))  # the last key sorts first


def mixed(
    prompt_keys: np.ndarray, source_sizes: Sequence[int], weights: Sequence[float], seed: int, epoch: int
) -> np.ndarray:
    """The indices of an epoch's rows, each as often as its source's weight says. [rows of the epoch]

    Every source is spread evenly over the epoch, so any stretch of steps has about the sources' shares.
    """
    rows_by_source = []
    positions_by_source = []
    first_row = 0
    for index, (size, count) in enumerate(zip(source_sizes, rows_per_epoch(source_sizes, weights), strict=True)):
        if size == 0:
            continue
        source_seed = derive_seed(seed, "mixture", index)
        rows = first_row + _repeated(prompt_keys[first_row : first_row + size], count, source_seed, epoch)
        rows_by_source.append(rows)
        positions_by_source.append(_spread(prompt_keys[rows], size, derive_seed(source_seed, "positions", epoch)))
        first_row += size
    order = np.argsort(np.concatenate(positions_by_source), kind="stable")
    return np.concatenate(rows_by_source)[order]


def _repeated(prompt_keys: np.ndarray, count: int, seed: int, epoch: int) -> np.ndarray:
    """`count` indices into one source's rows: whole passes over it, each shuffled anew, and then part of a pass."""
    size = len(prompt_keys)
    whole_passes, remainder = divmod(count, size)
    passes = [shuffled(prompt_keys, derive_seed(seed, "pass", epoch, number)) for number in range(whole_passes)]
    if remainder:
        # The partial passes of successive epochs go round one fixed order, so that all rows take their turn.
        turns = shuffled(prompt_keys, derive_seed(seed, "turns"))
        taken = turns[(epoch * remainder + np.arange(remainder)) % size]
        passes.append(taken[shuffled(prompt_keys[taken], derive_seed(seed, "pass", epoch, whole_passes))])
    return np.concatenate(passes)


def _spread(prompt_keys: np.ndarray, pass_size: int, seed: int) -> np.ndarray:
    """Rising positions in [0, 1) for a source's ordered rows. Adjacent rows that share a prompt share a position."""
    count = len(prompt_keys)
    starts_prompt = np.append(True, prompt_keys[1:] != prompt_keys[:-1])
    starts_prompt[::pass_size] = True  # two copies of a row are never tied together
    prompt_starts = np.flatnonzero(starts_prompt)
    prompt_sizes = np.diff(prompt_starts, append=count)
    stands_alone = np.repeat(prompt_sizes > MOST_KEPT_TOGETHER, prompt_sizes)

    # Each bundle of rows gets a random position within its own share of the epoch.
    bundle_starts = np.flatnonzero(starts_prompt | stands_alone)
    bundle_sizes = np.diff(bundle_starts, append=count)
    offsets = _random_state(seed).random_sample(len(bundle_starts)) * bundle_sizes
    return np.repeat((bundle_starts + offsets) / count, bundle_sizes)


def _random_state(seed: int) -> np.random.RandomState:
    return np.random.RandomState(seed % 2**32)
