from collections.abc import Sequence

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from alignkit.config.fields import Share
from alignkit.core.errors import UserError
from alignkit.decoding.decoder import Decoder, StepwiseDecoder
from alignkit.decoding.session import Rows

TRUNCATIONS = ("top_k", "top_p", "min_p")
PENALTIES = ("repetition_penalty", "no_repeat_ngram_size")


class Sample(StepwiseDecoder):
    """Draw from the model's distribution, optionally sharpened and truncated."""

    random = True

    temperature: PositiveFloat = 1.0
    """Divides the logits."""
    top_k: NonNegativeInt = 0
    """Keep this many of the likeliest tokens; 0 keeps all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Keep the fewest likeliest tokens that hold this share of the probability."""
    min_p: Share = 0.0
    """Keep tokens that are at least this share as likely as the likeliest."""

    def step(self, session: Rows, logits: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        return self.choose(logits, generators)

    def for_temperature_sweep(self) -> Decoder | None:
        return self if self.random and not self.guided else None

    def choose(self, logits: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        return draw(self.warped(logits), generators)

    def warped(self, logits: Tensor) -> Tensor:
        """The logits of the distribution that it draws from."""
        logits = logits / self.temperature
        if self.top_k:
            logits = TopKLogitsWarper(self.top_k)(None, logits)
        if self.top_p < 1:
            logits = TopPLogitsWarper(self.top_p)(None, logits)
        if self.min_p:
            logits = MinPLogitsWarper(self.min_p)(None, logits)
        return logits


def draw(logits: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
    """By Gumbel-max. Sampling by cumulative sums would let rounding flip about one token in a thousand."""
    uniform = torch.stack([torch.rand(logits.shape[1], generator=g, device=logits.device) for g in generators])
    return (logits - uniform.log_().neg_().log_()).argmax(-1)


def require_on_policy(decoder: Decoder, reason: str) -> None:
    """Refuse all under which answers no longer follow the model's distribution."""
    if type(decoder) is not Sample:
        raise UserError(f"decoder.name: {reason}. Use `sample`.")
    require_defaults(decoder, (*TRUNCATIONS, *PENALTIES), reason)


def require_defaults(decoder: Decoder, keys: Sequence[str], reason: str) -> None:
    for key in keys:
        if getattr(decoder, key) != Sample.model_fields[key].default:
            raise UserError(f"decoder.{key}: {reason}. Remove it; `temperature` is allowed.")
