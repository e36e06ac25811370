from collections.abc import Iterator
from dataclasses import replace
from random import Random

import torch
from pydantic import PositiveInt
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group
from alignkit.core.hashing import derive_seed
from alignkit.core.terms import rows, tokens
from alignkit.engine.run import Run
from alignkit.research.diffusion.decoder import Sampling
from alignkit.research.diffusion.denoiser import Denoiser
from alignkit.research.diffusion.methods.simplex import OPTIONS, Simplex


class SSDLM(Simplex):
    """SSD-LM (Han et al., 2023): simplex noise on one block at a time, after the clean text before it."""

    paper = "2210.17432"

    block_size: PositiveInt = 25
    """Tokens that are denoised together."""

    @property
    def sampling_options(self) -> tuple[str, ...]:
        return (*OPTIONS, "block_size")

    def example(self, group: Group, random: Random, run: Run) -> Group:
        """One block, among those that begin before the answer has ended."""
        start = random.randrange(0, len(self.filled(group, 0, run.stop_tokens).answers[0].tokens), self.block_size)
        return _block(group, super().example(group, random, run).answers[0].tokens, start, self.block_size)

    def denoise(self, model: Denoiser, sampling: Sampling) -> Iterator[Tensor]:
        batch, size = sampling.batch, sampling.options.block_size or self.block_size
        written, seeds = batch.targets, batch["seed"].tolist()
        for start in range(0, int(batch.lengths.max()), size):
            texts = [tuple(own.tolist()) for own in written.split(batch.lengths.tolist())]
            going = [len(text) > start and sampling.context.stop_tokens.isdisjoint(text) for text in texts]
            if not (active := [i for i, goes in enumerate(going) if goes]):
                return
            block = Batch([_block(batch.groups[i], texts[i], start, size) for i in active], {}, batch.device)
            block = block.attach(tokens, gap=torch.zeros_like(block.targets, dtype=torch.bool)).attach(
                rows,
                seed=written.new_tensor([derive_seed(seeds[i], start) for i in active]),
                written=written.new_full([len(active)], start),
            )
            inside = batch.spread(written.new_tensor(going).bool()) & (batch.positions // size == start // size)
            for guess in super().denoise(model, replace(sampling, batch=block)):
                yield (written := written.masked_scatter(inside, guess))


def _block(group: Group, text: tuple[int, ...], start: int, size: int) -> Group:
    return replace(group, prompt=group.prompt + text[:start], answers=(Answer(text[start : start + size]),))
