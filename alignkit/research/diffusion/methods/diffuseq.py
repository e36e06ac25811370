from typing import Any

from pydantic import PositiveInt

from alignkit.core.batch import Batch
from alignkit.research.diffusion.denoiser import Denoiser
from alignkit.research.diffusion.methods.diffusion_lm import DiffusionLM
from alignkit.research.diffusion.methods.importance import LossAware


class DiffuSeq(LossAware, DiffusionLM):
    """DiffuSeq (Gong et al., 2023): prompt and answer share one space, in which only the answer is noised."""

    paper = "2210.08933"

    latent_size: PositiveInt = 128
    """The width of the embeddings that are noised."""

    def source(self, model: Denoiser, batch: Batch) -> Any:
        return model.parts.up(model.parts.latents(model.prompt_ids(batch)))
