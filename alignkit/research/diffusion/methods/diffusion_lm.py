from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from alignkit.core.batch import Batch
from alignkit.core.groups import Group
from alignkit.core.noise import Noise
from alignkit.core.terms import Loss, Terms, tokens
from alignkit.research.diffusion.decoder import Sampling
from alignkit.research.diffusion.denoiser import MASK, Denoiser
from alignkit.research.diffusion.guided_decoder import GuidedDiffusion
from alignkit.research.diffusion.layers import TimestepEmbedding
from alignkit.research.diffusion.losses import gaussian_posterior, noised, sqrt_level
from alignkit.research.diffusion.methods.base import DiffusionMethod

#: Guidance: Adagrad's steps in each reverse step, and the weight of staying near that step's mean.
GUIDING_STEPS, FLUENCY = 3, 0.01


class DiffusionLM(DiffusionMethod):
    """Diffusion-LM (Li et al., 2022): Gaussian noise on learnt embeddings, which are rounded back to tokens."""

    paper = "2205.14217"

    latent_size: PositiveInt = 16
    """The width of the embeddings that are noised."""
    num_timesteps: int = Field(2000, ge=2)
    """Steps from clean embeddings to pure noise."""
    anchor_coef: NonNegativeFloat = 1.0
    """The weight of the rounding loss on the prediction, which keeps the embeddings apart (Gao et al., 2022). At 0
    the loss and the sampler are the paper's."""

    @property
    def sampling_options(self) -> tuple[str, ...]:
        return ("clamp", "guidance_scale", "suffix")

    def parts(self, model: Denoiser, rows: Iterable[Group]) -> dict[str, nn.Module]:
        up = nn.Linear(self.latent_size, model.embedding_size, bias=False)
        nn.init.normal_(up.weight, std=0.02 / self.latent_size**0.5)  # or it would drown the positions' embeddings
        return {
            "latents": nn.Embedding(model.config.vocab_size, self.latent_size),
            "clock": TimestepEmbedding(model.embedding_size),
            "up": up,
            "down": nn.Linear(model.embedding_size, self.latent_size),
        }

    def table(self, model: Denoiser) -> Tensor:
        """[vocabulary, latent]"""
        table: Tensor = model.parts.latents(torch.arange(model.config.vocab_size, device=model.device))
        return table.float()

    def times(self, batch: Batch, progress: Tensor) -> Tensor:
        """Each token's, given its answer's. [answers] -> [tokens]"""
        return (
            batch.spread((progress * self.num_timesteps).floor().clamp(max=self.num_timesteps - 1)).float()
            / self.num_timesteps
        )

    def source(self, model: Denoiser, batch: Batch) -> Any:
        """What `predict` reads of the prompts. No step changes it."""
        return model.embed(model.prompt_ids(batch))

    def predict(self, model: Denoiser, batch: Batch, source: Any, noisy: Tensor, time: Tensor) -> Tensor:
        """The clean embeddings. [tokens, latent]"""
        states = model.read(batch, model.parts.up(noisy) + model.parts.clock(time), source)
        predicted: Tensor = model.parts.down(states)
        return predicted.float()

    def decoded(self, model: Denoiser, batch: Batch, source: Any, predicted: Tensor) -> Tensor:
        """What is rounded to tokens. [tokens, latent]"""
        return predicted

    def objective(self, model: Denoiser, batch: Batch) -> Terms:
        table, source, noise = self.table(model), self.source(model, batch), Noise(batch)
        time, bare = self.times(batch, batch["time"]), table[batch.targets]
        clean = bare + (1 - sqrt_level(time.new_zeros(()))).sqrt() * noise.normal("start", self.latent_size)
        noisy = noised(clean, sqrt_level(time), noise.normal("noise", self.latent_size))
        predicted = self.predict(model, batch, source, noisy, time)
        decoded = self.decoded(model, batch, source, predicted)

        def rounding_loss(vectors: Tensor) -> Tensor:
            return F.cross_entropy(rounding(vectors, table), batch.targets, reduction="none")

        return {
            "denoising_loss": Loss((predicted - clean.where(time[:, None] > 0, bare)).square().mean(1), tokens),
            "prior_loss": Loss(
                sqrt_level(time.new_tensor(1 - 1 / self.num_timesteps)) * clean.square().mean(1), tokens
            ),
            "rounding_loss": Loss(rounding_loss(clean), tokens),
            "anchor_loss": Loss(rounding_loss(decoded), tokens, weight=self.anchor_coef),
        } | self.decoder_terms(decoded, bare)

    def decoder_terms(self, decoded: Tensor, bare: Tensor) -> Terms:
        return {}

    def denoise(self, model: Denoiser, sampling: Sampling) -> Iterator[Tensor]:
        batch, options, table = sampling.batch, sampling.options, self.table(model)
        source, noisy = self.source(model, batch), sampling.noise.normal("start", self.latent_size)
        for step in range(sampling.steps, 0, -1):
            before, now = (
                self.times(batch, noisy.new_full([len(batch)], t / sampling.steps)) for t in (step - 1, step)
            )
            predicted = self.predict(model, batch, source, noisy, now)
            logits = rounding(self.decoded(model, batch, source, predicted), table)
            yield (guess := sampling.settled(sampling.allowed(logits).argmax(1)))
            snaps = (batch.targets != MASK) | (step <= options.clamp * sampling.steps)
            if self.anchor_coef:  # that loss makes these logits the tokens' chances, and the prediction overshoot
                predicted = sampling.allowed(logits).softmax(1) @ table
            predicted = table[guess].where(snaps[:, None], predicted)
            mean, spread = gaussian_posterior(predicted, noisy, sqrt_level(now), sqrt_level(before))
            noisy = mean + spread * sampling.noise.normal(step, self.latent_size)
            if isinstance(options, GuidedDiffusion) and step > 1:
                noisy = steered(noisy, mean, spread, table, sampling, options.guidance_scale)


def rounding(vectors: Tensor, table: Tensor) -> Tensor:
    """Logits under which the nearest embedding is the likeliest. [places, vocabulary]"""
    with torch.autocast(table.device.type, enabled=False):
        return torch.addmm(-table.square().sum(1) / 2, vectors, table.T)


def steered(drawn: Tensor, mean: Tensor, spread: Tensor, table: Tensor, sampling: Sampling, scale: float) -> Tensor:
    """Adagrad, written out because each token has its own rate."""
    squares = torch.zeros_like(drawn)
    for _ in range(GUIDING_STEPS):
        with torch.enable_grad():
            distance = ((drawn.requires_grad_() - mean).square() / spread.clamp(min=1e-6)).sum()
            loss = FLUENCY * distance - sampling.preference(rounding(drawn, table).softmax(1))
            (slope,) = torch.autograd.grad(loss, drawn)
        squares += slope.square()
        drawn = drawn.detach() - scale * spread * slope / (squares.sqrt() + 1e-10)
    return drawn
