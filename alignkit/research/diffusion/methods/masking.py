"""Noise that hides tokens: the loss on the hidden ones, and the sampler that reveals them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.models.head import LogProbQuery
from alignkit.research.diffusion.decoder import Sampling
from alignkit.research.diffusion.denoiser import MASK, Denoiser
from alignkit.research.diffusion.methods.base import WARPING

OPTIONS = (*WARPING, "order", "block_size", "suffix")


def hidden_nll(model: Denoiser, batch: Batch, hidden: Tensor, openness: float = 1.0) -> Tensor:
    """Cross-entropy on the `hidden` tokens, which alone are projected; 0 on the others. [tokens]"""
    states = model.read(batch, model.embed_masked(batch.targets.masked_fill(hidden, MASK)), openness=openness)
    targets = batch.targets[hidden]
    logp, _ = model.head().read(states[hidden], LogProbQuery(lambda rows: targets[rows, None]))
    return logp.new_zeros(len(hidden)).masked_scatter(hidden, -logp)


def reveal(model: Denoiser, sampling: Sampling) -> Iterator[Tensor]:
    batch, options, noise = sampling.batch, sampling.options, sampling.noise
    tokens, luck = batch.targets, noise.uniform("order")
    blocks = batch.positions // (options.block_size or len(tokens))

    def count(flags: Tensor) -> Tensor:
        return batch.spread(batch.sum(flags.long()))

    for block in range(int(blocks.max()) + 1):
        total = count((tokens == MASK) & (blocks == block))
        steps = total.clamp(1, sampling.steps)
        for step in range(sampling.steps):
            if not (left := (tokens == MASK) & (blocks == block)).any():
                break
            quota = count(left) - total * (steps - step - 1) // steps
            if options.order == "independent":  # a mask is filled with the chance (t - s) / t
                asked = left & (luck * sampling.steps < step + 1)
            else:
                asked = left & ((batch.ranks(luck.where(left, 2)) < quota) | (options.order == "confident"))
            if not asked.any():
                continue
            states = model.read(batch, model.embed_masked(tokens))[asked]
            logits = model.head().logits(states)
            drawn = noise.choice((block, step), sampling.warped(logits, asked), asked)
            filled = tokens.masked_scatter(asked, drawn)
            if options.order == "confident":
                doubt = torch.full_like(luck, torch.inf).masked_scatter(
                    asked, -logits.log_softmax(1).gather(1, drawn[:, None])
                )
                filled = filled.where(batch.ranks(doubt) < quota, tokens)
            yield (tokens := filled)
