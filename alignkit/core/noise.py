"""Random numbers for a batch's tokens that depend on each row's `seed` and their purpose alone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.hashing import derive_seed


@dataclass(frozen=True)
class Noise:
    """For groups with one answer each. A draw has a row for each token, or for each that `where` marks."""

    batch: Batch

    def uniform(self, purpose: object, *width: int, where: Tensor | None = None) -> Tensor:
        return self._draw(torch.rand, purpose, width, where)

    def normal(self, purpose: object, *width: int) -> Tensor:
        return self._draw(torch.randn, purpose, width, None)

    def choice(self, purpose: object, logits: Tensor, where: Tensor | None = None) -> Tensor:
        """By Gumbel-max. [tokens, choices] -> [tokens]"""
        return (logits - self.uniform(purpose, logits.shape[1], where=where).log_().neg_().log_()).argmax(1)

    def _draw(
        self, draw: Callable[..., Tensor], purpose: object, width: tuple[int, ...], where: Tensor | None
    ) -> Tensor:
        batch, generator = self.batch, torch.Generator(self.batch.device)
        counts = batch.lengths if where is None else batch.sum(where.long())
        parts = [
            draw(count, *width, device=batch.device, generator=generator.manual_seed(derive_seed(seed, purpose)))
            for seed, count in zip(batch["seed"].tolist(), counts.tolist(), strict=True)
        ]
        return torch.cat(parts)
