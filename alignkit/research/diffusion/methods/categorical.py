"""Diffusion over tokens in discrete steps, trained on its variational bound."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from alignkit.core.batch import Batch
from alignkit.core.groups import Group
from alignkit.core.noise import Noise
from alignkit.research.diffusion.decoder import Sampling
from alignkit.research.diffusion.denoiser import MASK, Denoiser
from alignkit.research.diffusion.layers import TimestepEmbedding
from alignkit.research.diffusion.losses import categorical_kl
from alignkit.research.diffusion.methods.base import WARPING, DiffusionMethod
from alignkit.research.diffusion.methods.transitions import Transitions, posterior, uniform


class Categorical(DiffusionMethod):
    num_timesteps: PositiveInt = 1000
    """Steps from clean text to pure noise."""

    @property
    def sampling_options(self) -> tuple[str, ...]:
        return (*WARPING, "suffix")

    @property
    def has_bound(self) -> bool:
        return True

    @abstractmethod
    def level(self, time: Tensor) -> Tensor: ...

    def transitions(self, model: Denoiser) -> Transitions:
        return uniform

    def parts(self, model: Denoiser, rows: Iterable[Group]) -> dict[str, nn.Module]:
        return {"clock": TimestepEmbedding(model.embedding_size)}

    def timesteps(self, batch: Batch) -> Tensor:
        """From 1. [tokens]"""
        return batch.spread((batch["time"] * self.num_timesteps).floor() + 1)

    def logits(self, model: Denoiser, batch: Batch, noisy: Tensor, time: Tensor) -> Tensor:
        """Of the clean tokens. [tokens, vocabulary]"""
        states = model.read(batch, model.embed(noisy) + model.parts.clock(time))
        return model.head().logits(states)

    def terms(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        """The bound, as estimated from one step; and the clean tokens' cross-entropy. [tokens], [tokens]"""
        step, move = self.timesteps(batch), self.transitions(model)
        earlier, level = (self.level(t / self.num_timesteps) for t in (step - 1, step))
        clean = F.one_hot(batch.targets, model.config.vocab_size).float()
        noisy = Noise(batch).choice("swaps", move(clean, torch.ones_like(level), level).log())
        logits = self.logits(model, batch, noisy, step / self.num_timesteps)
        true, guessed = (posterior(move, p, noisy, earlier, level) for p in (clean, logits.softmax(1)))
        return self.num_timesteps * categorical_kl(true, guessed), F.cross_entropy(
            logits, batch.targets, reduction="none"
        )

    def bound(self, model: Denoiser, batch: Batch) -> Tensor:
        return self.terms(model, batch)[0]

    def denoise(self, model: Denoiser, sampling: Sampling) -> Iterator[Tensor]:
        batch, move, size = sampling.batch, self.transitions(model), model.config.vocab_size
        noisy, given = (sampling.noise.uniform("start") * size).long().clamp(max=size - 1), batch.targets != MASK
        for step in range(sampling.steps, 0, -1):
            before, now = (torch.full_like(noisy, t / sampling.steps, dtype=torch.float64) for t in (step - 1, step))
            clean = sampling.warped(self.logits(model, batch, noisy, now)).softmax(1)
            clean[given] = F.one_hot(batch.targets[given], size).float()
            chances = posterior(move, clean, noisy, self.level(before), self.level(now))
            yield sampling.settled(noisy := sampling.noise.choice(step, chances.log()))
