from random import Random

import torch
from torch import Tensor

from alignkit.config.fields import Share
from alignkit.core.batch import Batch
from alignkit.core.terms import rows
from alignkit.engine.run import Run
from alignkit.research.diffusion.denoiser import Denoiser
from alignkit.research.diffusion.methods.simplex import OPTIONS, Simplex


class TESS(Simplex):
    """TESS (Karimi Mahabadi et al., 2023): simplex noise on the whole answer, read with the last prediction."""

    paper = "2305.08379"

    self_conditioning_rate: Share = 0.5
    """The share of rounds that get such a prediction from an extra pass. At 0, sampling reads none either."""

    @property
    def sampling_options(self) -> tuple[str, ...]:
        return (*OPTIONS, "suffix")

    def prepared(self, batch: Batch, run: Run) -> Batch:
        # For the whole round, since under ZeRO-3 all ranks must make the same passes.
        twice = Random(run.seed("twice")).random() < self.self_conditioning_rate
        return super().prepared(batch, run).attach(rows, twice=torch.full([len(batch)], twice))

    def training_input(self, model: Denoiser, batch: Batch, mixtures: Tensor, time: Tensor) -> Tensor:
        with torch.no_grad():
            return self.sampling_input(
                mixtures, self.logits(model, batch, mixtures, time) if batch["twice"][0] else None
            )

    def sampling_input(self, mixtures: Tensor, previous: Tensor | None) -> Tensor:
        return mixtures if previous is None or not self.self_conditioning_rate else (mixtures + previous.softmax(1)) / 2
