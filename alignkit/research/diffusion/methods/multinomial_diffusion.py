"""The method `multinomial_diffusion`."""

from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Terms, tokens
from alignkit.research.diffusion.denoiser import Denoiser
from alignkit.research.diffusion.losses import cosine_level
from alignkit.research.diffusion.methods.categorical import Categorical
from alignkit.research.diffusion.methods.importance import LossAware


class MultinomialDiffusion(LossAware, Categorical):
    """Multinomial diffusion (Hoogeboom et al., 2021): uniform noise, the bare bound, and times drawn by their loss.

    For V tokens, q(x_t | x_0) = A_t onehot(x_0) + (1 - A_t) / V, and A_t is the square root of the cosine schedule:

        loss = T * KL(q(x_(t-1) | x_t, x_0) || p(x_(t-1) | x_t))
    """

    paper = "2102.05379"

    def level(self, time: Tensor) -> Tensor:
        return cosine_level(time, 0.008).sqrt()

    def objective(self, model: Denoiser, batch: Batch) -> Terms:
        return {"bound": Loss(self.bound(model, batch), tokens)}
