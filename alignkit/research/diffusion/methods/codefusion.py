from collections.abc import Iterable
from dataclasses import replace
from random import Random
from typing import Any

from pydantic import Field, PositiveInt, field_validator
from pygments.lexers import get_lexer_by_name
from pygments.token import Keyword, Name, Operator
from torch import Tensor, nn

from alignkit.core.batch import Batch
from alignkit.core.groups import Group
from alignkit.core.terms import Loss, Terms, tokens
from alignkit.engine.run import Run
from alignkit.research.diffusion.denoiser import MASK, Denoiser
from alignkit.research.diffusion.methods.genie import GENIE


class CodeFusion(GENIE):
    """CodeFusion (Singh et al., 2023): GENIE with a decoder before the rounding, and pretraining that knows code."""

    paper = "2310.17680"

    num_timesteps: int = Field(1200, ge=2)
    """Steps from clean embeddings to pure noise."""
    num_decoder_layers: PositiveInt = 2
    """Of the decoder, in which each token sees all that were denoised."""
    pretraining: bool = False
    """Take each answer for a piece of code. Half are denoised from their prompt alone, which for a `text` is empty;
    and half from a copy with hidden words too."""
    mask_rate: float = Field(0.3, gt=0, le=1)
    """The share of the identifiers and keywords that pretraining hides."""
    language: str = "python"
    """Of the code, by Pygments' name."""

    def parts(self, model: Denoiser, rows: Iterable[Group]) -> dict[str, nn.Module]:
        return super().parts(model, rows) | {"decoder": self.stack(model, self.num_decoder_layers)}

    def example(self, group: Group, random: Random, run: Run) -> Group:
        whole = self.filled(group, run.max_length, run.stop_tokens)
        if not self.pretraining or random.random() < 0.5:
            return whole
        code = tuple(group.answers[-1].tokens[i] for i in group.answers[-1].content(run.stop_tokens))
        words = get_lexer_by_name(self.language).get_tokens_unprocessed(run.context.text(group.prompt, code))
        spans = [
            (start, start + len(word))
            for start, kind, word in words
            if (kind in Name or kind in Keyword or kind in Operator.Word) and random.random() < self.mask_rate
        ]
        hidden = run.context.within(group.prompt, code, spans)
        return replace(whole, prompt=(*group.prompt, *(MASK if h else t for t, h in zip(code, hidden, strict=True))))

    def decoded(self, model: Denoiser, batch: Batch, source: Any, predicted: Tensor) -> Tensor:
        decoded: Tensor = predicted + model.parts.decoder(batch, predicted, source)
        return decoded

    def decoder_terms(self, decoded: Tensor, bare: Tensor) -> Terms:
        return {"decoder_loss": Loss((decoded - bare).square().mean(1), tokens)}

    @field_validator("language")
    @classmethod
    def _has_a_lexer(cls, name: str) -> str:
        get_lexer_by_name(name)  # what it raises is a ValueError
        return name
