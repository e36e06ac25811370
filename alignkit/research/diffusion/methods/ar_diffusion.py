from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.research.diffusion.losses import leftward_timesteps
from alignkit.research.diffusion.methods.genie import GENIE


class ARDiffusion(GENIE):
    """AR-Diffusion (Wu et al., 2023): GENIE with less noise on the left, and a sampler that skips most steps."""

    paper = "2305.09515"
    sampling_steps = 20

    def times(self, batch: Batch, progress: Tensor) -> Tensor:
        count, lengths = self.num_timesteps, batch.spread(batch.lengths)
        step = (batch.spread(progress) * (lengths + count - 2)).round()
        return leftward_timesteps(step, batch.positions, lengths, count).float() / count
