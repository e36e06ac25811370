"""Keys and values for a tree of sequences, so that a search may extend any sequence that it has seen."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from alignkit.core.groups import Tokens
from alignkit.models.network import Network
from alignkit.models.packing.attention import Attend, masked_attention, tree_attention
from alignkit.models.packing.layout import prefix_tree

_ROOT = np.empty(0, dtype=np.int64)


class _Families(NamedTuple):
    """New tokens that continue the same sequence. A family's keys are gathered once for all its members."""

    #: The members' places in the pass, padded. [families, members]
    rows: Tensor
    #: Which of those, flattened, are no padding.
    real: Tensor
    #: [families, keys]
    slots: Tensor
    #: How far back each key lies; -1 if the member does not see it. [families, members, keys]
    distances: Tensor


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
        self._start_states: dict[Tokens, Tensor] = {}
        # A prompt's last token waits until its state is asked for.
        starts = sorted({prompt[:-1] for prompt in prompts if len(prompt) > 1})
        if starts and network.packed:
            tree = prefix_tree(starts)
            slots = self._allocate(tree.tokens.size)
            self._paths |= {start: slots[path] for start, path in zip(starts, tree.paths, strict=True)}
            hidden = self._read(tree.tokens, tree.positions, slots, tree_attention(tree, network.device))
            self._start_states = {s: hidden[network.tensor(path)] for s, path in zip(starts, tree.paths, strict=True)}

    def prompt_states(self, prompts: Sequence[Tokens]) -> list[Tensor]:
        """The state after each token of each of its prompts. [tokens, hidden]"""
        if not self._network.packed:
            hidden, paths = self._network.hidden_states(prompts)
            return [hidden[self._network.tensor(path)] for path in paths]
        lasts = zip(prompts, self.states(prompts).split(1), strict=True)
        return [torch.cat([self._start_states.get(prompt[:-1], last[:0]), last]) for prompt, last in lasts]

    def states(self, sequences: Sequence[Tokens]) -> Tensor:
        """The state after each sequence, in one pass over the tokens that are new. [sequences, hidden]"""
        if not self._network.packed:
            return self._network.last_states(sequences)
        #: For each sequence whose last token is read, the longest start of it that is not.
        anchors: dict[Tokens, Tokens] = {}
        for sequence in sequences:
            known = next(size for size in reversed(range(len(sequence))) if sequence[:size] in self._paths)
            for node in (sequence[:size] for size in range(known + 1, len(sequence) + 1)):
                if node not in self._paths:
                    self._paths[node] = np.append(self._paths[node[:-1]], self._allocate(1))
                anchors.setdefault(node, anchors.get(node[:-1], node[:-1]))
        families: dict[Tokens, list[Tokens]] = {}
        for node, anchor in anchors.items():
            families.setdefault(anchor, []).append(node)
        new = {node: row for row, node in enumerate(node for nodes in families.values() for node in nodes)}
        tokens, positions = np.array([[node[-1] for node in new]]), np.array([[len(node) - 1 for node in new]])
        slots = np.array([self._paths[node][-1] for node in new])
        attend = partial(self._attend, _Families(*map(self._network.tensor, self._lay_out(families))))
        return self._read(tokens, positions, slots, attend)[[new[sequence] for sequence in sequences]]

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

    def _lay_out(self, families: dict[Tokens, list[Tokens]]) -> tuple[np.ndarray, ...]:
        """The fields of `_Families`."""
        size = max(map(len, families.values()))
        width = max(len(anchor) + len(nodes) for anchor, nodes in families.items())
        rows, slots = np.zeros((len(families), size), np.int64), np.zeros((len(families), width), np.int64)
        distances, first = np.full((len(families), size, width), -1, np.int32), 0
        distances[..., 0] = 0  # so that padding sees something
        for i, (anchor, nodes) in enumerate(families.items()):
            paths, shared = [self._paths[node] for node in nodes], len(anchor)
            own, depths = np.array([path[-1] for path in paths]), np.array([len(path) - 1 for path in paths])
            rows[i, : len(nodes)] = np.arange(first, first := first + len(nodes))
            slots[i, : shared + len(nodes)] = np.concatenate([self._paths[anchor], own])
            distances[i, : len(nodes), :shared] = depths[:, None] - np.arange(shared)
            descends = np.stack([path.take(depths, mode="clip") == own for path in paths])
            distances[i, : len(nodes), shared : shared + len(nodes)] = np.where(descends, depths[:, None] - depths, -1)
        sizes = np.array([len(nodes) for nodes in families.values()])
        return rows, np.flatnonzero(np.arange(size) < sizes[:, None]), slots, distances

    def _attend(
        self, layout: _Families, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        k, v = (
            pool.index_select(0, layout.slots.flatten()).unflatten(0, layout.slots.shape).transpose(1, 2)
            for pool in self._pools[self._written - 2 : self._written]
        )
        seen = (layout.distances >= 0) & (layout.distances < window) if window else layout.distances >= 0
        output = masked_attention(q[0][:, layout.rows].transpose(0, 1), k, v, seen[:, None], scale, cap)
        return output.transpose(1, 2).flatten(0, 1)[layout.real][None]
