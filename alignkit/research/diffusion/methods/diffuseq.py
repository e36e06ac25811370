"""The method `diffuseq`."""

from typing import Any

from pydantic import PositiveInt

from alignkit.core.batch import Batch
from alignkit.research.diffusion.denoiser import Denoiser
from alignkit.research.diffusion.methods.diffusion_lm import DiffusionLM
from alignkit.research.diffusion.methods.importance import LossAware


class DiffuSeq(LossAware, DiffusionLM):
    """DiffuSeq (Gong et al., 2023): prompt and completion share one space, in which only the completion is noised.

    The loss is Diffusion-LM's, divided by the density p(t) of its time, with p(t) proportional to sqrt(E[loss_t^2]).
    """

    paper = "2210.08933"

    latent_size: PositiveInt = 128
    """The dimension of the embeddings that are noised."""

    def encode_prompts(self, model: Denoiser, batch: Batch) -> Any:
        return model.parts.up(model.parts.latents(model.prompt_ids(batch)))
