"""Gaussian noise on logits over the vocabulary. The model reads their softmax as a mixture of embeddings."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from alignkit.core.batch import Batch
from alignkit.core.groups import Group
from alignkit.core.noise import Noise
from alignkit.core.terms import Loss, Terms, tokens
from alignkit.research.diffusion.decoder import Sampling
from alignkit.research.diffusion.denoiser import MASK, Denoiser
from alignkit.research.diffusion.guided_decoder import GuidedDiffusion
from alignkit.research.diffusion.layers import TimestepEmbedding
from alignkit.research.diffusion.losses import almost_one_hot, cosine_level, noised
from alignkit.research.diffusion.methods.base import WARPING, DiffusionMethod

OPTIONS = (*WARPING, "projection", "guidance_scale")


class Simplex(DiffusionMethod):
    scale: PositiveFloat = 5.0
    """A token is this at its index, and its negative elsewhere. It is also the noise's standard deviation."""
    num_timesteps: PositiveInt = 5000
    """Steps from clean logits to pure noise."""

    def parts(self, model: Denoiser, rows: Iterable[Group]) -> dict[str, nn.Module]:
        return {"clock": TimestepEmbedding(model.embedding_size)}

    def blurred(self, clean: Tensor, time: Tensor, noise: Tensor) -> Tensor:
        """The softmax of the noised logits. [tokens, vocabulary]"""
        return noised(clean, cosine_level(time, 1e-4), self.scale * noise).softmax(1)

    def logits(self, model: Denoiser, batch: Batch, mixtures: Tensor, time: Tensor) -> Tensor:
        """Of the clean tokens. [tokens, vocabulary]"""
        states = model.read(batch, model.embed_soft(mixtures) + model.parts.clock(time))
        return model.head().logits(states)

    def training_input(self, model: Denoiser, batch: Batch, mixtures: Tensor, time: Tensor) -> Tensor:
        return mixtures

    def sampling_input(self, mixtures: Tensor, previous: Tensor | None) -> Tensor:
        """`previous` are the last step's logits."""
        return mixtures

    def objective(self, model: Denoiser, batch: Batch) -> Terms:
        size, time = (
            model.config.vocab_size,
            batch.spread((batch["time"] * self.num_timesteps).floor() + 1) / self.num_timesteps,
        )
        mixtures = self.blurred(
            almost_one_hot(batch.targets, size, self.scale), time, Noise(batch).normal("noise", size)
        )
        logits = self.logits(model, batch, self.training_input(model, batch, mixtures, time), time)
        return {"loss": Loss(F.cross_entropy(logits, batch.targets, reduction="none"), tokens)}

    def projected(self, logits: Tensor, sampling: Sampling, step: int) -> tuple[Tensor, Tensor]:
        """A guess at each token, and clean logits. [tokens], [tokens, vocabulary]"""
        logits, kind = sampling.warped(logits), sampling.options.projection
        guess = sampling.settled(
            sampling.noise.choice(("tokens", step), logits) if kind == "sample" else logits.argmax(1)
        )
        clean = almost_one_hot(guess, logits.shape[1], self.scale)
        if kind == "multi_hot":
            clean[logits.isfinite() & (sampling.batch.targets == MASK)[:, None]] = self.scale
        return guess, clean

    def denoise(self, model: Denoiser, sampling: Sampling) -> Iterator[Tensor]:
        batch, options, size = sampling.batch, sampling.options, model.config.vocab_size
        clean, logits = torch.zeros(len(batch.targets), size, device=batch.device), None
        for step in range(sampling.steps, 0, -1):
            time = clean.new_full([len(clean)], step / sampling.steps)
            mixtures = self.blurred(clean, time, sampling.noise.normal(step, size))
            logits = self.logits(model, batch, self.sampling_input(mixtures, logits), time)
            if isinstance(options, GuidedDiffusion):
                logits = steered(logits, sampling, options.guidance_scale * self.scale)
            guess, clean = self.projected(logits, sampling, step)
            yield guess


def steered(logits: Tensor, sampling: Sampling, size: float) -> Tensor:
    """Along the gradient, by `size` for each answer, so that one setting suits all classifiers."""
    with torch.enable_grad():
        (slope,) = torch.autograd.grad(sampling.preference(logits.requires_grad_().softmax(1)), logits)
    norms = sampling.batch.spread(sampling.batch.sum(slope.square().sum(1)).sqrt())
    return logits.detach() + size * slope / norms.clamp(min=1e-20)[:, None]
