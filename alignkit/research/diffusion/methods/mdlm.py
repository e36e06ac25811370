from collections.abc import Iterable, Iterator
from functools import partial

from pydantic import NonNegativeInt
from torch import Tensor, nn

from alignkit.core.batch import Batch
from alignkit.core.groups import Group
from alignkit.core.noise import Noise
from alignkit.core.terms import Loss, Terms, tokens
from alignkit.engine.learner import Update
from alignkit.engine.method import Updates
from alignkit.engine.run import Run
from alignkit.research.diffusion.decoder import Sampling
from alignkit.research.diffusion.denoiser import Denoiser
from alignkit.research.diffusion.layers import mask_embedding
from alignkit.research.diffusion.methods import masking
from alignkit.research.diffusion.methods.base import DiffusionMethod

#: The lowest mask rate in training, whose inverse weighs the loss.
LEAST_RATE = 1e-3


class MDLM(DiffusionMethod):
    """Masked diffusion (Sahoo et al., 2024): hide each token with the chance t, and weigh its loss by 1 / t."""

    paper = "2406.07524"
    sampling_steps = 128

    anneal_steps: NonNegativeInt = 0
    """Open a causal model's attention to later tokens link by link over this many rounds (Gong et al., 2024)."""

    @property
    def sampling_options(self) -> tuple[str, ...]:
        return masking.OPTIONS

    @property
    def has_bound(self) -> bool:
        return True

    @property
    def masks(self) -> bool:
        return True

    def parts(self, model: Denoiser, rows: Iterable[Group]) -> dict[str, nn.Module]:
        return {"mask": mask_embedding(model.embedding_size)}

    def hide(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Which tokens are hidden, and the weight of their loss. [tokens], [tokens]"""
        rate = batch.spread(LEAST_RATE + (1 - LEAST_RATE) * batch["time"]).float()
        return Noise(batch).uniform("masks") < rate, 1 / rate

    def updates(self, batch: Batch, run: Run) -> Updates:
        openness = run.step.index / self.anneal_steps if self.anneal_steps and run.step.training else 1.0
        yield Update(run.policy, self.prepared(batch, run), partial(self.objective, openness=openness))

    def objective(self, model: Denoiser, batch: Batch, openness: float = 1.0) -> Terms:
        hidden, weight = self.hide(batch)
        return {"loss": Loss(weight * masking.hidden_nll(model, batch, hidden, openness), tokens)}

    def bound(self, model: Denoiser, batch: Batch) -> Tensor:
        """By a number of masks in place of a rate, which has the same mean and less variance."""
        hidden, weight = hide_exactly(batch)
        return weight * masking.hidden_nll(model, batch, hidden)

    def denoise(self, model: Denoiser, sampling: Sampling) -> Iterator[Tensor]:
        return masking.reveal(model, sampling)


def hide_exactly(batch: Batch) -> tuple[Tensor, Tensor]:
    """From one to all of an answer's tokens, the last ones of a random order."""
    count = (batch["time"] * batch.lengths).long() + 1
    return batch.ranks(Noise(batch).uniform("masks")) < batch.spread(count), batch.spread(batch.lengths / count)
