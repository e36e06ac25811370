from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Terms, tokens
from alignkit.losses.diffusion import cosine_level
from alignkit.methods.diffusion.categorical import Categorical
from alignkit.methods.diffusion.importance import LossAware
from alignkit.models.denoiser import Denoiser


class MultinomialDiffusion(LossAware, Categorical):
    """Multinomial diffusion (Hoogeboom et al., 2021): uniform noise, the bare bound, and times drawn by their loss."""

    paper = "2102.05379"

    def level(self, time: Tensor) -> Tensor:
        return cosine_level(time, 0.008).sqrt()

    def objective(self, model: Denoiser, batch: Batch) -> Terms:
        return {"bound": Loss(self.bound(model, batch), tokens)}
