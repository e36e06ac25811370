"""Attention over a prefix tree, in which each token attends only to its ancestors and itself.

It is registered with transformers' attention interface. A model hands its keyword arguments down to the attention
function, so `tree_attention=` reaches every layer with no change to the model's code. Without that argument the model
attends as usual, as it does when it generates.

A GPU runs one FlexAttention kernel over the whole tree. A CPU runs ordinary attention once for each branch.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers import AttentionInterface, AttentionMaskInterface

from alignkit.models.packing.layout import PrefixTree

#: The `attn_implementation` under which transformers knows this module.
NAME = "alignkit"
#: The side of one block of FlexAttention's block mask.
_FLEX_BLOCK_SIZE = 128

#: Computes one layer's attention: `attend(query, key, value, scale, sliding window, soft cap of the scores)`.
#: The three tensors are [1, heads, tokens, head_dim], and the result is [1, tokens, heads, head_dim].
Attend = Callable[[Tensor, Tensor, Tensor, float, int | None, float | None], Tensor]


class UnsupportedAttention(Exception):
    """An attention layer does something that cannot be reproduced over a prefix tree."""


class BranchAttention:
    """Tree attention as one dense call for each branch, whose queries attend to the keys on its own path.

    So the cost follows the lengths of the sequences, and not the square of the packed row's length.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._query_lengths = [branch.size for branch in tree.branches]
        self._key_lengths = [len(branch.path) for branch in tree.branches]
        key_indices = np.concatenate([branch.path for branch in tree.branches])
        self._key_indices = torch.from_numpy(key_indices).to(device)
        #: Masks by query length, key length and window. All layers share them.
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """Compute one layer's attention. [1, heads, tokens, head_dim] -> [1, tokens, heads, head_dim]"""
        shares_prefixes = len(self._key_indices) > key.shape[2]
        if shares_prefixes:
            # One gather serves all branches. A gather for each would cost a full-size gradient each.
            key = key.index_select(2, self._key_indices)
            value = value.index_select(2, self._key_indices)
        queries = query.split(self._query_lengths, 2)
        keys = key.split(self._key_lengths, 2)
        values = value.split(self._key_lengths, 2)

        outputs = []
        for branch_query, branch_key, branch_value in zip(queries, keys, values, strict=True):
            output = self._attend_branch(branch_query, branch_key, branch_value, scale, window, cap)
            outputs.append(output.transpose(1, 2))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def _attend_branch(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        key_length = key.shape[2]
        starts_at_root = query.shape[2] == key_length
        fits_window = window is None or key_length <= window
        if cap is None and starts_at_root and fits_window:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
        mask = self._mask(query, key_length, window)
        if cap is None:
            return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
        return _capped_attention(query, key, value, mask, scale, cap)

    def _mask(self, query: Tensor, key_length: int, window: int | None) -> Tensor:
        query_length = query.shape[2]
        cache_key = (query_length, key_length, window)
        if cache_key not in self._masks:
            visible = _causal_mask(query_length, key_length, window, query.device)
            self._masks[cache_key] = _additive_mask(visible, query.dtype)
        return self._masks[cache_key]


class FlexTreeAttention:
    """Tree attention as one FlexAttention kernel. Its block mask skips the blocks of keys that no query sees."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._length = tree.tokens.size
        # The kernel evaluates the mask on whole blocks, and so reads past the last token.
        padding = (0, -self._length % _FLEX_BLOCK_SIZE)
        self._last_descendants = F.pad(torch.from_numpy(tree.last_descendants()), padding, value=-1).to(device)
        self._positions = F.pad(torch.from_numpy(tree.positions[0]), padding, value=-1).to(device)
        #: Block masks by window. All layers share them.
        self._masks: dict[int | None, BlockMask] = {}

    def visible(self, window: int | None) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
        """Return FlexAttention's `mask_mod`: whether the query at one index attends to the key at another."""
        last_descendants = self._last_descendants
        positions = self._positions

        def mask_mod(batch: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
            is_ancestor = (key_index <= query_index) & (query_index <= last_descendants[key_index])
            if window is None:
                return is_ancestor
            return is_ancestor & (positions[query_index] - positions[key_index] < window)

        return mask_mod

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """Compute one layer's attention. [1, heads, tokens, head_dim] -> [1, tokens, heads, head_dim]"""
        if window not in self._masks:
            # Uncompiled, it would first evaluate the mask for every query and key.
            create: Any = _compiled(create_block_mask) if query.is_cuda else create_block_mask
            self._masks[window] = create(self.visible(window), None, None, self._length, self._length, query.device)
        kernel: Any = _compiled(flex_attention) if query.is_cuda else flex_attention
        soft_cap = None if cap is None else lambda score, *_: cap * torch.tanh(score / cap)
        # Under autocast, rotary embeddings leave queries and keys in float32.
        query = query.to(value.dtype)
        key = key.to(value.dtype)
        block_mask = self._masks[window]
        output = kernel(query, key, value, score_mod=soft_cap, block_mask=block_mask, scale=scale, enable_gqa=True)
        return torch.transpose(output, 1, 2)


def tree_attention(tree: PrefixTree, device: torch.device) -> BranchAttention | FlexTreeAttention:
    """Create the attention function for one forward pass over a tree."""
    if device.type == "cuda":
        return FlexTreeAttention(tree, device)
    return BranchAttention(tree, device)  # FlexAttention has no backward pass on a CPU


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float, cap: float | None
) -> Tensor:
    """Attention under a boolean mask [rows, 1, queries, keys]. Other tensors are [rows, heads, tokens, head_dim]."""
    if cap is None:
        return F.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
    return _capped_attention(query, key, value, _additive_mask(visible, query.dtype), scale, cap)


def _attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """The function that transformers calls in every attention layer. It returns no attention weights."""
    for name in ("s_aux", "position_bias"):
        if kwargs.get(name) is not None:
            raise UnsupportedAttention(f"its attention takes `{name}`")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    cap = kwargs.get("softcap")

    attend = kwargs.get("tree_attention")
    if attend is not None:
        window = _sliding_window(module, kwargs)
        return attend(query, key, value, scale, window, cap).contiguous(), None

    if cap is None:
        result: tuple[Tensor, None] = AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)
        return result

    if attention_mask is None:
        attention_mask = _causal_mask(query.shape[2], key.shape[2], None, query.device)
    output = _capped_attention(query, key, value, _additive_mask(attention_mask, query.dtype), scale, cap)
    return output.transpose(1, 2).contiguous(), None


def _sliding_window(module: Any, kwargs: dict[str, Any]) -> int | None:
    """A layer's sliding window: the one that it passes, or else the one that transformers' cache would assume."""
    if "sliding_window" in kwargs:
        return kwargs["sliding_window"] or None
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None) or None


def _causal_mask(query_length: int, key_length: int, window: int | None, device: torch.device) -> Tensor:
    """Which keys each query sees, where the queries belong to the last of the keys' tokens. [queries, keys]"""
    offset = key_length - query_length
    visible = torch.ones(query_length, key_length, dtype=torch.bool, device=device).tril(offset)
    if window is None:
        return visible
    return visible.triu(offset - window + 1)


def _additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a boolean mask into one that is added to the scores: 0 where visible, and the lowest value elsewhere."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


def _capped_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, cap: float) -> Tensor:
    """Attention with soft-capped scores, as in Gemma 2. PyTorch's fused kernel cannot compute it."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    scores = cap * torch.tanh(query @ key.mT * (scale / cap)) + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)  # every micro-batch has another length


AttentionInterface.register(NAME, _attention_forward)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
