"""Keys and values for a tree of sequences, so that a search may extend any sequence that it has seen."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from alignkit.core.groups import Tokens
from alignkit.models.attention import Attend, masked_attention, tree_attention
from alignkit.models.layout import prefix_tree
from alignkit.models.network import Network

_ROOT = np.empty(0, dtype=np.int64)


class PrefixCache:
    """Each token has one slot, which all its continuations share. Use it without gradients.

    A network that cannot be packed reads every sequence whole instead.
    """

    def __init__(self, network: Network, prompts: Iterable[Tokens]) -> None:
        self._network = network
        #: The slots of each known sequence's tokens.
        self._paths: dict[Tokens, np.ndarray] = {(): _ROOT}
        #: Keys and values by turns, layer after layer. [slots, heads, dim]
        self._pools: list[Tensor] = []
        self._free: list[int] = []
        self._capacity = self._written = 0
        # A prompt's last token waits until its state is asked for.
        starts = sorted({prompt[:-1] for prompt in prompts if len(prompt) > 1})
        if starts and network.packed:
            tree = prefix_tree(starts)
            slots = self._allocate(tree.tokens.size)
            self._paths |= {start: slots[path] for start, path in zip(starts, tree.paths, strict=True)}
            self._read(tree.tokens, tree.positions, slots, tree_attention(tree, network.device))

    def states(self, sequences: Sequence[Tokens]) -> Tensor:
        """The state after each sequence, in one pass over the tokens that are new. [sequences, hidden]"""
        if not self._network.packed:
            return self._network.last_states(sequences)
        new: dict[Tokens, int] = {}
        for sequence in sequences:
            known = next(size for size in reversed(range(len(sequence))) if sequence[:size] in self._paths)
            for node in (sequence[:size] for size in range(known + 1, len(sequence) + 1)):
                if node not in self._paths:
                    self._paths[node] = np.append(self._paths[node[:-1]], self._allocate(1))
                new.setdefault(node, len(new))
        paths = np.full((len(new), max(map(len, new))), -1)
        for node, row in new.items():
            paths[row, -len(node) :] = self._paths[node]
        tokens, positions = np.array([[node[-1] for node in new]]), np.array([[len(node) - 1 for node in new]])
        attend = partial(self._attend_to_paths, self._network.tensor(paths))
        return self._read(tokens, positions, paths[:, -1].copy(), attend)[[new[sequence] for sequence in sequences]]

    def keep(self, sequences: Iterable[Tokens]) -> None:
        """Free all that is not needed to read these, or to extend them."""
        wanted = {(), *(start for sequence in sequences for start in (sequence, sequence[:-1]))}
        self._paths = {sequence: self._paths[sequence] for sequence in wanted & self._paths.keys()}
        self._free = np.setdiff1d(np.arange(self._capacity), np.concatenate(list(self._paths.values()))).tolist()

    def _allocate(self, count: int) -> np.ndarray:
        if len(self._free) < count:
            before, self._capacity = self._capacity, (self._capacity + count) * 3 // 2 + 1
            self._free += range(before, self._capacity)
        return np.array([self._free.pop() for _ in range(count)])

    def _read(self, tokens: np.ndarray, positions: np.ndarray, slots: np.ndarray, attend: Attend) -> Tensor:
        index, self._written = self._network.tensor(slots), 0

        def store_and_attend(
            q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None
        ) -> Tensor:
            for values in (k, v):
                self._store(index, values[0].transpose(0, 1))
            return attend(q, k, v, scale, window, cap)

        return self._network.read_packed(tokens, positions, store_and_attend)

    def _store(self, slots: Tensor, values: Tensor) -> None:
        """Into the next pool: the layers come in the same order in every pass."""
        if self._written == len(self._pools):
            self._pools.append(values[:0])
        pool = self._pools[self._written]
        if len(pool) < self._capacity:
            larger = pool.new_zeros(self._capacity, *pool.shape[1:])
            larger[: len(pool)] = pool
            pool = self._pools[self._written] = larger
        pool[slots] = values
        self._written += 1

    def _attend_to_paths(
        self, paths: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """`paths` are the slots that each query sees, after padding of -1. [queries, longest]"""
        paths = paths[:, -window:] if window else paths
        k, v = (
            pool.index_select(0, paths.clamp(min=0).flatten()).unflatten(0, paths.shape).transpose(1, 2)
            for pool in self._pools[self._written - 2 : self._written]
        )
        return masked_attention(q.transpose(0, 2), k, v, (paths >= 0)[:, None, None], scale, cap).permute(2, 0, 1, 3)
