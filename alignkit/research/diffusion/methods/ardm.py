from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.research.diffusion.methods.mdlm import MDLM, hide_exactly


class ARDM(MDLM):
    """Order-agnostic autoregression (Hoogeboom et al., 2022): from the start of a random order, predict the rest."""

    paper = "2110.02037"

    def hide(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return hide_exactly(batch)
