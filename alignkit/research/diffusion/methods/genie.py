from collections.abc import Iterable
from dataclasses import replace
from random import Random
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group
from alignkit.engine.run import Run
from alignkit.research.diffusion.denoiser import MASK, Denoiser
from alignkit.research.diffusion.layers import CrossAttender, TimestepEmbedding, mask_embedding, padded
from alignkit.research.diffusion.methods.diffusion_lm import DiffusionLM


class GENIE(DiffusionLM):
    """GENIE (Lin et al., 2023): the model encodes the prompt, and a new Gaussian denoiser attends to it."""

    paper = "2212.11685"

    latent_size: PositiveInt = 128
    """The width of the embeddings that are noised."""
    num_layers: PositiveInt = 6
    """Of the denoiser, which is as wide as the model."""
    pretraining: bool = False
    """Take each answer for a document, hide a part of it, and learn to restore that from the rest."""
    mask_rate: float = Field(0.3, gt=0, le=1)
    """The share that pretraining hides."""

    def stack(self, model: Denoiser, layers: int) -> nn.Module:
        return CrossAttender(self.latent_size, model.embedding_size, model.config.num_attention_heads, layers)

    def parts(self, model: Denoiser, rows: Iterable[Group]) -> dict[str, nn.Module]:
        return {
            "latents": nn.Embedding(model.config.vocab_size, self.latent_size),
            "clock": TimestepEmbedding(model.embedding_size),
            "mask": mask_embedding(model.embedding_size),
            "denoiser": self.stack(model, self.num_layers),
        }

    def example(self, group: Group, random: Random, run: Run) -> Group:
        """In pretraining, one mask takes the place of a contiguous span, which becomes the answer."""
        answer = group.answers[-1]
        text = tuple(answer.tokens[i] for i in answer.content(run.stop_tokens))
        if not (self.pretraining and text):
            return super().example(group, random, run)
        size = max(round(self.mask_rate * len(text)), 1)
        start, end = random.randint(0, len(text) - size), run.context.tokenizer.eos_token_id
        source = (*group.prompt, *text[:start], MASK, *text[start + size :])
        span = replace(group, prompt=source, answers=(Answer((*text[start : start + size], end)),))
        return self.filled(span, run.max_length, run.stop_tokens)

    def source(self, model: Denoiser, batch: Batch) -> Any:
        sizes = torch.tensor([len(group.prompt) for group in batch.groups], device=model.device)
        embedded, absent = padded(model.embed_masked(model.prompt_ids(batch)), sizes)
        return model.states(embedded, ~absent[:, None]), absent

    def predict(self, model: Denoiser, batch: Batch, source: Any, noisy: Tensor, time: Tensor) -> Tensor:
        predicted: Tensor = model.parts.denoiser(batch, noisy, source, model.parts.clock(time))
        return predicted
