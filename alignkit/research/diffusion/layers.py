"""Modules that diffusion methods add to a backbone."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from alignkit.core.batch import Batch

#: A source's states [rows, places, hidden], and which of them are padding.
Memory = tuple[Tensor, Tensor]


class TimestepEmbedding(nn.Module):
    """Embeds a time from 0 to 1. At first it adds nothing."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(64, width), nn.Linear(width, width, bias=False)
        nn.init.zeros_(self.last.weight)

    def forward(self, time: Tensor) -> Tensor:
        embedded: Tensor = self.last(nn.functional.silu(self.first(waves(100 * time.float(), 64))))
        return embedded


class CrossAttender(nn.Module):
    """A transformer from an answer's vectors to others, with full attention among them and to a source."""

    def __init__(self, size: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        settings: dict[str, Any] = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, heads, 4 * width, **settings) for _ in range(layers)
        )
        self.up, self.norm, self.down = nn.Linear(size, width), nn.LayerNorm(width), nn.Linear(width, size)

    def forward(self, batch: Batch, vectors: Tensor, memory: Memory, added: Tensor | float = 0.0) -> Tensor:
        """[tokens, size]"""
        hidden = self.up(vectors)
        hidden, absent = padded(hidden + waves(batch.positions, hidden.shape[1]) + added, batch.lengths)
        for layer in self.layers:
            hidden = layer(hidden, memory[0], tgt_key_padding_mask=absent, memory_key_padding_mask=memory[1])
        output: Tensor = self.down(self.norm(hidden[~absent]))
        return output.float()


class LookupTable(nn.Module):
    """Values that are worked out before training, and saved with the weights."""

    values: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", values)


def mask_embedding(width: int) -> nn.Module:
    return nn.Embedding.from_pretrained(0.02 * torch.randn(1, width), freeze=False)


def padded(values: Tensor, lengths: Tensor) -> Memory:
    rows = pad_sequence(list(values.split(lengths.tolist())), batch_first=True)
    return rows, torch.arange(rows.shape[1], device=rows.device) >= lengths[:, None]


def waves(values: Tensor, width: int) -> Tensor:
    """Sinusoidal features. [places] -> [places, width]"""
    steps = torch.arange(width, device=values.device)
    return torch.sin(values[:, None] * 1000 ** (-(steps // 2 * 2) / width) + steps % 2 * math.pi / 2)
