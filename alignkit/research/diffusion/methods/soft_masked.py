from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from alignkit.core.batch import Batch
from alignkit.core.groups import Group
from alignkit.core.noise import Noise
from alignkit.core.terms import Loss, Terms, tokens
from alignkit.research.diffusion.decoder import Sampling
from alignkit.research.diffusion.denoiser import Denoiser
from alignkit.research.diffusion.layers import LookupTable, TimestepEmbedding
from alignkit.research.diffusion.losses import noised, sqrt_level
from alignkit.research.diffusion.methods.base import WARPING, DiffusionMethod


class SoftMasked(DiffusionMethod):
    """Soft-masked diffusion (Chen et al., 2023): important words are noised first, and so are written last."""

    paper = "2304.04746"

    latent_size: PositiveInt = 16
    """The width of the embeddings that are noised."""
    num_timesteps: PositiveInt = 500
    """Steps from clean embeddings to pure noise."""
    num_buckets: PositiveInt = 3
    """An answer's words fall into this many ranks of importance, which begin to be noised one after the other."""

    @property
    def sampling_options(self) -> tuple[str, ...]:
        return (*WARPING, "suffix")

    def parts(self, model: Denoiser, rows: Iterable[Group]) -> dict[str, nn.Module]:
        size, width = model.config.vocab_size, model.embedding_size
        counts = torch.zeros(2, size, dtype=torch.long)  # of each token, and of the answers that have it
        for group in rows:
            distinct, times = torch.tensor(group.answers[-1].tokens).unique(return_counts=True)
            counts[:, distinct] += torch.stack([times, torch.ones_like(times)])
        up = nn.Linear(self.latent_size, width, bias=False)
        nn.init.normal_(up.weight, std=0.02 / self.latent_size**0.5)  # or it would drown the positions' embeddings
        latents, hidden = nn.Embedding(size, self.latent_size), nn.Linear(width, 1)
        return {
            "latents": latents,
            "clock": TimestepEmbedding(width),
            "up": up,
            "hidden": hidden,
            "counts": LookupTable(counts),
        }

    def onsets(self, counts: Tensor, batch: Batch, ids: Tensor) -> Tensor:
        """The time at which each token begins to be noised. The run of tokens that ends an answer is last. [tokens]"""
        frequency = (counts[0] + 1) / (counts[0] + 1).sum()
        rarity, entropy = ((counts[1].max() + 2) / (counts[1] + 1)).log(), -frequency * frequency.log()
        onsets = []
        for own in ids.split(batch.lengths.tolist()):
            is_word = (own != own[-1]).flip(0).cumsum(0).flip(0) > 0
            scores = torch.stack([(own[:, None] == own).sum(1) * rarity[own], entropy[own]]) * is_word
            importance = F.normalize(scores, p=1, dim=1).sum(0)
            above = (importance > importance[:, None] + 1e-6).sum(1) * self.num_buckets // is_word.sum().clamp(min=1)
            onsets.append(above.clamp(max=self.num_buckets - 1) / self.num_buckets)
        return torch.cat(onsets)

    def logits(self, model: Denoiser, batch: Batch, ids: Tensor, onsets: Tensor, time: Tensor, noise: Tensor) -> Tensor:
        """Of the clean tokens and, last, of a mask, from a noised copy of `ids`. [tokens, vocabulary + 1]"""
        # Unless their size is fixed, the embeddings grow until the noise hides nothing.
        clean = F.normalize(model.parts.latents(ids).float(), dim=1) * self.latent_size**0.5
        noisy = noised(clean, sqrt_level((time - onsets).clamp(min=0) / (1 - onsets)), noise)
        states = model.read(batch, model.parts.up(noisy) + model.parts.clock(time))
        return torch.cat([model.head().logits(states), model.parts.hidden(states).float()], 1)

    def objective(self, model: Denoiser, batch: Batch) -> Terms:
        time = batch.spread((batch["time"] * self.num_timesteps).floor() + 1).float() / self.num_timesteps
        onsets, noise = self.onsets(model.parts.counts.values, batch, batch.targets), Noise(batch)
        logits = self.logits(model, batch, batch.targets, onsets, time, noise.normal("noise", self.latent_size))
        masked = batch.targets.masked_fill(onsets < time - 1 / self.num_timesteps, logits.shape[1] - 1)
        clean_loss, masked_loss = (F.cross_entropy(logits, ids, reduction="none") for ids in (batch.targets, masked))
        return {"clean_loss": Loss((1 - time) * clean_loss, tokens), "masked_loss": Loss(masked_loss, tokens)}

    def denoise(self, model: Denoiser, sampling: Sampling) -> Iterator[Tensor]:
        """Each step draws all tokens, and noises them as training would have."""
        batch, guess = sampling.batch, torch.zeros_like(sampling.batch.targets)
        for step in range(sampling.steps, 0, -1):
            onsets = self.onsets(model.parts.counts.values, batch, guess)
            time, noise = torch.full_like(onsets, step / sampling.steps), sampling.noise.normal(step, self.latent_size)
            logits = sampling.warped(self.logits(model, batch, guess, onsets, time, noise)[:, :-1])
            yield (guess := sampling.settled(sampling.noise.choice(("tokens", step), logits)))
