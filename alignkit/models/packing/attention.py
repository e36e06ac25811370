"""Attention over a prefix tree, plugged into transformers' attention interface.

A model hands its keyword arguments down to the attention function, so `tree_attention=` reaches every layer with no
change to the model's code. Without that argument the model attends as usual, as it does when it generates.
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

NAME = "alignkit"
#: Takes queries, keys and values [1, heads, places, dim], the scale, the window and the cap. [1, places, heads, dim]
Attend = Callable[[Tensor, Tensor, Tensor, float, int | None, float | None], Tensor]


class UnsupportedAttention(Exception):
    """The layer does something that a tree cannot reproduce."""


class BranchAttention:
    """One dense call for each branch, against its own path, so that cost follows the sequences."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._sizes = [branch.size for branch in tree.branches]
        self._lengths = [len(branch.path) for branch in tree.branches]
        self._paths = torch.from_numpy(np.concatenate([branch.path for branch in tree.branches])).to(device)
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}  # shared by the layers

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None) -> Tensor:
        """[1, heads, places, dim] -> [1, places, heads, dim]"""
        if len(self._paths) > k.shape[2]:  # one gather for all branches: each would cost a full-size gradient
            k, v = k.index_select(2, self._paths), v.index_select(2, self._paths)
        outputs = []
        parts = q.split(self._sizes, 2), k.split(self._lengths, 2), v.split(self._lengths, 2)
        for query, key, value in zip(*parts, strict=True):
            size, length = query.shape[2], key.shape[2]
            if cap is not None:
                output = _capped_attention(query, key, value, self._mask(query, length, window), scale, cap)
            elif size == length and (window is None or length <= window):
                output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
            else:
                mask = self._mask(query, length, window)
                output = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
            outputs.append(output.transpose(1, 2))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def _mask(self, query: Tensor, length: int, window: int | None) -> Tensor:
        key = (query.shape[2], length, window)
        if key not in self._masks:
            self._masks[key] = _additive(_causal(*key, query.device), query.dtype)
        return self._masks[key]


class FlexTreeAttention:
    """One FlexAttention kernel for the whole tree. Its block mask skips what no query sees."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._size = tree.tokens.size
        # The kernel evaluates the mask on whole blocks, and so reads past the last place.
        self._last, self._positions = (
            F.pad(torch.from_numpy(values), (0, -self._size % 128), value=-1).to(device)
            for values in (tree.last_descendants(), tree.positions[0])
        )
        self._masks: dict[int | None, BlockMask] = {}

    def visible(self, window: int | None) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
        last, positions = self._last, self._positions

        def ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            seen = (key <= query) & (query <= last[key])
            return seen if window is None else seen & (positions[query] - positions[key] < window)

        return ancestor

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None) -> Tensor:
        if window not in self._masks:
            # Uncompiled, it would first evaluate the mask for every query and key.
            create: Any = _compiled(create_block_mask) if q.is_cuda else create_block_mask
            self._masks[window] = create(self.visible(window), None, None, self._size, self._size, q.device)
        kernel: Any = _compiled(flex_attention) if q.is_cuda else flex_attention
        capped = None if cap is None else lambda score, *_: cap * torch.tanh(score / cap)
        # Under autocast, rotary embeddings leave queries and keys in float32.
        q, k = q.to(v.dtype), k.to(v.dtype)
        output = kernel(q, k, v, score_mod=capped, block_mask=self._masks[window], scale=scale, enable_gqa=True)
        return torch.transpose(output, 1, 2)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, scale: float, cap: float | None) -> Tensor:
    """[rows, heads, places, dim], and so is the result."""
    if cap is None:
        return F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
    return _capped_attention(q, k, v, _additive(seen, q.dtype), scale, cap)


def tree_attention(tree: PrefixTree, device: torch.device) -> BranchAttention | FlexTreeAttention:
    # FlexAttention has no backward pass on a CPU.
    return FlexTreeAttention(tree, device) if device.type == "cuda" else BranchAttention(tree, device)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    for name in ("s_aux", "position_bias"):
        if kwargs.get(name) is not None:
            raise UnsupportedAttention(f"its attention takes `{name}`")
    scale, cap = kwargs.get("scaling") or query.shape[-1] ** -0.5, kwargs.get("softcap")
    if (attend := kwargs.get("tree_attention")) is not None:
        return attend(query, key, value, scale, _window(module, kwargs), cap).contiguous(), None
    if cap is None:
        usual: tuple[Tensor, None] = AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)
        return usual
    seen = _causal(query.shape[2], key.shape[2], None, query.device) if attention_mask is None else attention_mask
    output = _capped_attention(query, key, value, _additive(seen, query.dtype), scale, cap)
    return output.transpose(1, 2).contiguous(), None


def _window(module: Any, kwargs: dict[str, Any]) -> int | None:
    """The layer's sliding window: as it says itself, or else by the rule of transformers' cache."""
    window: int | None = kwargs.get("sliding_window")
    if "sliding_window" not in kwargs:
        kinds = getattr(module.config, "layer_types", None)
        if not kinds or kinds[module.layer_idx] == "sliding_attention":
            window = getattr(module.config, "sliding_window", None)
    return window or None


def _causal(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """Which keys each query sees, where the queries are the last of the keys."""
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return seen if window is None else seen.triu(keys - queries - window + 1)


def _additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)


def _capped_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, cap: float) -> Tensor:
    """Soft-capped scores (Gemma 2), which the fused kernel cannot do."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = cap * torch.tanh(q @ k.mT * (scale / cap)) + mask
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)  # every micro-batch has another length


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
