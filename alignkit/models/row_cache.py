"""Keys and values for a batch of sequences that grow in step."""

from collections.abc import Sequence
from copy import copy, deepcopy
from inspect import signature
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from alignkit.core.groups import Tokens
from alignkit.models.network import Network
from alignkit.models.packing.attention import masked_attention, tree_attention
from alignkit.models.packing.layout import prefix_tree

#: The fewest places that are kept free, and that a full cache grows by.
SPARE = 32


class RowCache:
    """Transformers' own, which works for every architecture. It copies itself for each token."""

    def __init__(self, network: Network, prompts: Sequence[Tokens]) -> None:
        self._network, width = network, max(map(len, prompts))
        #: Which places hold a token; rows are padded on the left. [rows, places]
        self._real = network.tensor(np.arange(width) >= width - np.array([[len(prompt)] for prompt in prompts]))
        #: After each prompt. [rows, hidden]
        self.first_states = self._read_prompts(prompts)

    @staticmethod
    def of(network: Network, prompts: Sequence[Tokens]) -> "RowCache":
        return (InPlaceCache if network.packed else RowCache)(network, prompts)

    def select(self, rows: Sequence[int]) -> None:
        index = torch.tensor(rows, device=self._network.device)
        self._cache.reorder_cache(index)
        self._real = self._real[index]

    def read(self, inputs: Tensor, real: Tensor | None = None) -> Tensor:
        """Add tokens [rows, new], or embeddings, of which some may be padding. [rows, new, hidden]"""
        real = self._real.new_ones(inputs.shape[:2]) if real is None else real
        return self._extend(inputs, real)

    def copy(self) -> Self:
        twin = copy(self)
        twin._cache = deepcopy(self._cache)
        return twin

    def _read_prompts(self, prompts: Sequence[Tokens]) -> Tensor:
        self._cache = DynamicCache(config=self._network.transformer.config)
        real, self._real = self._real, self._real[:, :0]
        padded = [(0,) * (real.shape[1] - len(prompt)) + prompt for prompt in prompts]
        return self._extend(self._network.tensor(np.array(padded)), real)[:, -1]

    def _positions(self, real: Tensor) -> Tensor:
        """Of the new places, which it adds."""
        self._real = torch.cat([self._real, real], 1)
        return (self._real.cumsum(1) - 1).clamp(min=0)[:, -real.shape[1] :]

    def _extend(self, inputs: Tensor, real: Tensor) -> Tensor:
        backbone, positions = self._network.transformer.base_model, self._positions(real)
        # The argument's name differs between architectures, and between releases of transformers.
        name = next(
            n for n in ("cache", "cache_params", "past_key_values") if n in signature(backbone.forward).parameters
        )
        given: dict[str, Any] = {"input_ids" if inputs.dim() == 2 else "inputs_embeds": inputs, name: self._cache}
        hidden: Tensor = backbone(**given, attention_mask=self._real.long(), position_ids=positions, use_cache=True)[0]
        return hidden


class InPlaceCache(RowCache):
    """For a network that packs. Prompts are read as one tree, and a step or a selection moves only what changes."""

    #: Keys and values by turns, layer after layer. [slots, heads, places, dim]
    _pools: list[Tensor]
    #: Of each row. `_real` and the pools are in the slots' order.
    _slots: list[int]

    def select(self, rows: Sequence[int]) -> None:
        """A row stays in its slot if it can. The others are copied into the slots that have become free."""
        sources, owners = [self._slots[row] for row in rows], dict[int, int]()
        for row, slot in enumerate(sources):
            owners |= {slot: row} if slot < len(rows) and slot not in owners else {}
        free = (slot for slot in range(len(rows)) if slot not in owners)
        self._slots = [slot if owners.get(slot) == row else next(free) for row, slot in enumerate(sources)]
        origins = np.array(sources)[np.argsort(self._slots)]
        moved, used = np.flatnonzero(origins != np.arange(len(rows))), self._real.shape[1]
        index, targets = self._network.tensor(origins), self._network.tensor(moved)
        for i, pool in enumerate(self._pools):
            if len(rows) > len(pool):
                self._pools[i] = pool[index]
            elif len(moved):
                pool[targets, :, :used] = pool[index[targets], :, :used]
        self._real = self._real[index]

    def copy(self) -> Self:
        twin = copy(self)
        twin._pools = [pool[: len(self._real)].clone() for pool in self._pools]
        return twin

    def _read_prompts(self, prompts: Sequence[Tokens]) -> Tensor:
        network, tree, width = self._network, prefix_tree(prompts), self._real.shape[1]
        self._pools, self._slots = [], list(range(len(prompts)))
        places = network.tensor(np.stack([np.pad(path, (width - len(path), 0)) for path in tree.paths]))
        attend = tree_attention(tree, network.device)

        def store_and_attend(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
            self._pools += [F.pad(own[0][:, places].transpose(0, 1), (0, 0, 0, SPARE)).to(v.dtype) for own in (k, v)]
            return attend(q, k, v, *options)

        return network.read_packed(tree.tokens, tree.positions, store_and_attend)[places[:, -1]]

    def _extend(self, inputs: Tensor, real: Tensor) -> Tensor:
        network, (rows, new) = self._network, real.shape
        slots = network.tensor(np.array(self._slots))
        inputs, positions = inputs[slots.argsort()], self._positions(real[slots.argsort()])
        used, pools = self._real.shape[1], iter(range(len(self._pools)))
        behind = torch.arange(used - new, used, device=real.device)[:, None] - torch.arange(used, device=real.device)
        masks: dict[int | None, Tensor] = {}

        def stored(values: Tensor) -> Tensor:
            if (pool := self._pools[i := next(pools)]).shape[2] < used:
                pool = self._pools[i] = F.pad(pool[:rows], (0, 0, 0, used - pool.shape[2] + max(SPARE, used // 4)))
            pool[:rows, :, used - new : used] = values[0].unflatten(1, (rows, new)).transpose(0, 1)
            return pool[:rows, :, :used]

        def store_and_attend(
            q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None
        ) -> Tensor:
            k, v, group = stored(k), stored(v), q.shape[1] // k.shape[1]
            if window not in masks:
                masks[window] = (self._real[:, None] & (behind >= 0) & (behind < (window or used))).repeat(1, group, 1)
            # The heads that share keys stand as more queries, so that the keys are read once.
            q = q[0].unflatten(1, (rows, new)).transpose(0, 1).reshape(rows, k.shape[1], group * new, -1)
            output = masked_attention(q.to(v.dtype), k, v, masks[window][:, None], scale, cap)
            return output.reshape(rows, -1, new, output.shape[3]).transpose(1, 2).flatten(0, 1)[None]

        hidden = network.read_packed(inputs.flatten(0, 1)[None], positions.reshape(1, -1), store_and_attend)
        return hidden.unflatten(0, (rows, new))[slots]
