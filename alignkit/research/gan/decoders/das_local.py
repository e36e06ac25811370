"""The decoder `das_local`: beam search with a discriminator's score at every step."""

from collections.abc import Sequence

import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from alignkit.decoding.guide import Draft, Guide
from alignkit.research.gan.decoders.guided_beam import GuidedBeam


class DASLocal(GuidedBeam):
    """Discriminative Adversarial Search (Scialom et al., 2020): beams are chosen by log p + `alpha` log D."""

    alpha: NonNegativeFloat = 1.0
    """The weight of log D, the discriminator's log-probability, in a beam's score. At 0 this is plain beam search."""

    def bonus(self, guide: Guide, drafts: Sequence[Draft]) -> Tensor:
        """alpha * log D for each draft. [drafts]"""
        return self.alpha * F.logsigmoid(guide(drafts))
