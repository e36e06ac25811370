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
from alignkit.research.diffusion.methods.base import WARPING_OPTIONS, DiffusionMethod, discrete_timesteps

SAMPLING_OPTIONS = (*WARPING_OPTIONS, "projection", "guidance_scale")


class Simplex(DiffusionMethod):
    """The base class of the methods that noise almost-one-hot logits, and train with cross-entropy."""

    scale: PositiveFloat = 5.0
    """The simplex value K: a token's logits are +K at its index and -K elsewhere. It is also the noise's standard
    deviation."""
    num_timesteps: PositiveInt = 5000
    """The number of diffusion timesteps from clean logits to pure noise."""

    def create_parts(self, model: Denoiser, rows: Iterable[Group]) -> dict[str, nn.Module]:
        return {"clock": TimestepEmbedding(model.embedding_size)}

    def noisy_mixtures(self, clean: Tensor, time: Tensor, noise: Tensor) -> Tensor:
        """Noise the `clean` logits, and take their softmax. [tokens, vocabulary]"""
        return noised(clean, cosine_level(time, 1e-4), self.scale * noise).softmax(1)

    def logits(self, model: Denoiser, batch: Batch, mixtures: Tensor, time: Tensor) -> Tensor:
        """Predict the clean tokens from noisy mixtures of tokens. [tokens, vocabulary] -> [tokens, vocabulary]"""
        states = model.completion_states(batch, model.embed_soft(mixtures) + model.parts.clock(time))
        return model.head().logits(states)

    def training_input(self, model: Denoiser, batch: Batch, mixtures: Tensor, time: Tensor) -> Tensor:
        """What the model reads in training, given the noisy mixtures. [tokens, vocabulary]"""
        return mixtures

    def sampling_input(self, mixtures: Tensor, previous_logits: Tensor | None) -> Tensor:
        """What the model reads in sampling, given the noisy mixtures and its last prediction. [tokens, vocabulary]"""
        return mixtures

    def objective(self, model: Denoiser, batch: Batch) -> Terms:
        vocab_size = model.config.vocab_size
        time = discrete_timesteps(batch, self.num_timesteps) / self.num_timesteps
        mixtures = self.noisy_mixtures(
            clean=almost_one_hot(batch.targets, vocab_size, self.scale),
            time=time,
            noise=Noise(batch).normal("noise", vocab_size),
        )
        logits = self.logits(model, batch, self.training_input(model, batch, mixtures, time), time)
        return {"loss": Loss(F.cross_entropy(logits, batch.targets, reduction="none"), tokens)}

    def projected(self, logits: Tensor, sampling: Sampling, step: int) -> tuple[Tensor, Tensor]:
        """Project predicted logits to tokens [tokens], and to almost-one-hot logits [tokens, vocabulary]."""
        projection = sampling.options.projection
        logits = sampling.warped(logits)
        token_ids = sampling.noise.choice(("tokens", step), logits) if projection == "sample" else logits.argmax(1)
        token_ids = sampling.with_given_tokens(token_ids)
        clean = almost_one_hot(token_ids, logits.shape[1], self.scale)
        if projection == "multi_hot":
            is_generated = sampling.batch.targets == MASK
            clean[logits.isfinite() & is_generated[:, None]] = self.scale
        return token_ids, clean

    def denoise(self, model: Denoiser, sampling: Sampling) -> Iterator[Tensor]:
        """At each step, noise the last projection to the step's time, predict the tokens, and project them."""
        batch = sampling.batch
        options = sampling.options
        vocab_size = model.config.vocab_size
        clean = torch.zeros(len(batch.targets), vocab_size, device=batch.device)
        logits = None
        for step in range(sampling.steps, 0, -1):
            time = clean.new_full([len(clean)], step / sampling.steps)
            mixtures = self.noisy_mixtures(clean, time, sampling.noise.normal(step, vocab_size))
            logits = self.logits(model, batch, self.sampling_input(mixtures, logits), time)
            if isinstance(options, GuidedDiffusion):
                logits = _guided(logits, sampling, options.guidance_scale * self.scale)
            token_ids, clean = self.projected(logits, sampling, step)
            yield token_ids


def _guided(logits: Tensor, sampling: Sampling, step_size: float) -> Tensor:
    """Move the logits along the gradient of the guidance score. [tokens, vocabulary]

    Each completion's gradient is normalised, so that one `step_size` suits all classifiers.
    """
    batch = sampling.batch
    with torch.enable_grad():
        score = sampling.guidance_score(logits.requires_grad_().softmax(1))
        (gradient,) = torch.autograd.grad(score, logits)
    norms = batch.spread(batch.sum(gradient.square().sum(1)).sqrt())
    return logits.detach() + step_size * gradient / norms.clamp(min=1e-20)[:, None]
