from collections.abc import Sequence

import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from alignkit.decoding.guide import Draft, Guide
from alignkit.research.gan.decoders.guided_beam import GuidedBeam


class DASLocal(GuidedBeam):
    """Discriminative Adversarial Search (Scialom et al., 2020): beams are chosen by log p + `alpha` log D."""

    alpha: NonNegativeFloat = 1.0
    """The weight of log D; at 0 this is beam search."""

    def bonus(self, guide: Guide, drafts: Sequence[Draft]) -> Tensor:
        return self.alpha * F.logsigmoid(guide(drafts))
