"""Random numbers for a batch's tokens that depend only on each row's `seed` and on what they are drawn for."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.hashing import derive_seed


@dataclass(frozen=True)
class Noise:
    """Draws random numbers for a batch that has one completion in each group, and a field `seed` for each row.

    A row gets the same numbers whichever rows are batched with it. Draws with different values of `purpose` are
    independent. A draw has a row for each completion token or, with `where` [tokens], for each token that it marks.
    """

    batch: Batch

    def uniform(self, purpose: object, *width: int, where: Tensor | None = None) -> Tensor:
        """Draw uniformly from [0, 1). [tokens, *width]"""
        return self._draw(torch.rand, purpose, width, where)

    def normal(self, purpose: object, *width: int) -> Tensor:
        """Draw from the standard normal distribution. [tokens, *width]"""
        return self._draw(torch.randn, purpose, width, None)

    def choice(self, purpose: object, logits: Tensor, where: Tensor | None = None) -> Tensor:
        """Sample from softmax(logits) by the Gumbel-max trick. [tokens, choices] -> [tokens]"""
        uniform = self.uniform(purpose, logits.shape[1], where=where)
        # argmax(logits + g), with g = -log(-log u)
        negative_gumbel = uniform.log_().neg_().log_()
        return (logits - negative_gumbel).argmax(1)

    def _draw(
        self, draw: Callable[..., Tensor], purpose: object, width: tuple[int, ...], where: Tensor | None
    ) -> Tensor:
        batch = self.batch
        generator = torch.Generator(batch.device)
        counts = batch.lengths if where is None else batch.sum(where.long())
        parts = []
        for seed, count in torch.stack([batch["seed"], counts], 1).tolist():  # one wait for the device
            generator.manual_seed(derive_seed(seed, purpose))
            parts.append(draw(count, *width, device=batch.device, generator=generator))
        return torch.cat(parts)
