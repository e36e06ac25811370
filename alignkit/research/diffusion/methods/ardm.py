"""The method `ardm`."""

from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.research.diffusion.methods.mdlm import MDLM, mask_by_count


class ARDM(MDLM):
    """Order-agnostic autoregression (Hoogeboom et al., 2022): from the start of a random order, predict the rest.

    Of a completion's L tokens, a uniformly drawn number m is masked:

        loss = (L / m) * sum over the masked tokens of -log p(token | the unmasked tokens)
    """

    paper = "2110.02037"

    def draw_masks(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return mask_by_count(batch)
