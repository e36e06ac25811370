from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from pydantic import PositiveInt
from torch import Tensor

from alignkit.config.fields import Share
from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.groups import Answer, Group, Tokens
from alignkit.core.hashing import derive_seed
from alignkit.core.noise import Noise
from alignkit.core.terms import rows, tokens
from alignkit.decoding.consensus import consensus
from alignkit.decoding.decoder import Completion, Context, Request, suffix_of
from alignkit.decoding.sample import Sample
from alignkit.models.kinds import ModelKind
from alignkit.models.locate import ModelSource
from alignkit.research.diffusion.denoiser import MASK, DiffusionConfig
from alignkit.research.diffusion.kind import DiffusionModel

#: The options that every diffusion method heeds.
COMMON = ("max_new_tokens", "stop_strings", "num_steps", "n")
#: Drafts that are kept of each answer.
DRAFTS = 12


@dataclass(frozen=True)
class DenoisedCompletion(Completion):
    """A completion with some of the states that it went through."""

    #: The whole completion after some of the steps, with `MASK` where no token stands yet.
    drafts: tuple[Tokens, ...] = ()


@dataclass(frozen=True)
class Sampling:
    """What a diffusion method needs to write a batch's answers, in which `MASK` stands for all that is not given."""

    options: "Diffusion"
    context: Context
    batch: Batch
    steps: int

    @property
    def noise(self) -> Noise:
        return Noise(self.batch)

    def allowed(self, logits: Tensor, where: Tensor | None = None) -> Tensor:
        """Without the tokens that would end an answer before its suffix. [tokens, vocabulary]"""
        gap = self.batch["gap"] if where is None else self.batch["gap"][where]
        if not gap.any():
            return logits
        stops = torch.tensor(sorted(self.context.stop_tokens), device=logits.device)
        return logits.masked_fill(gap[:, None] & torch.isin(torch.arange(logits.shape[1]).to(stops), stops), -torch.inf)

    def warped(self, logits: Tensor, where: Tensor | None = None) -> Tensor:
        return self.options.warped(self.allowed(logits, where))

    def settled(self, guess: Tensor) -> Tensor:
        """With the given tokens in their places. [tokens]"""
        return guess.where(self.batch.targets == MASK, self.batch.targets)

    def preference(self, probabilities: Tensor) -> Tensor:
        return self.options.preference(self, probabilities)


class Diffusion(Sample):
    """Denoise a whole answer, by the sampler of the model's diffusion method. It is such a model's default."""

    reads = ("suffix",)

    max_new_tokens: PositiveInt | None = None  # type: ignore[assignment]
    """The answer's tokens, with the end tokens that fill it; by default, as in training. For a row with a `suffix`,
    exactly the tokens of the gap."""
    num_steps: PositiveInt | None = None
    """Passes for an answer, or for each block; by default, the method's own number."""
    order: Literal["random", "confident", "independent"] = "random"
    """For masks: fill equally many a step, at random or the surest first; or let each draw its own step."""
    block_size: PositiveInt | None = None
    """For masks and `ssd_lm`: finish this many tokens before the next."""
    clamp: Share = 0.5
    """For Gaussian noise: in this share of the steps, the last, the prediction snaps to its nearest embedding."""
    projection: Literal["sample", "greedy", "multi_hot"] = "sample"
    """For simplex noise: the tokens that a step's logits are reduced to. `multi_hot` keeps all within `top_p`."""
    n: PositiveInt = 1
    """Draw this many, and return the one with the best mean BLEU-2 against the others (minimum Bayes risk)."""

    _design: DiffusionConfig
    #: Whether `max_new_tokens` was given.
    _told: bool

    def for_kind(self, kind: ModelKind, context_length: int | None) -> Self:
        if not isinstance(kind, DiffusionModel):
            raise UserError("decoder.name: this decoder is for diffusion models, and the model is none. Use `sample`.")
        design = kind.config
        heeded = (*COMMON, *design.process.sampling_options)
        for key in self.model_dump(exclude_defaults=True):
            if key not in heeded:
                raise UserError(f"decoder.{key}: the sampler of `{design.name}` has no use for it. Remove it.")
        is_truncated = self.model_dump(exclude_defaults=True).keys() & {"top_k", "top_p", "min_p"}
        if self.projection == "multi_hot" and not is_truncated:
            raise UserError("decoder.projection: `multi_hot` would keep every token. Set decoder.top_p, as to 0.9.")
        if self.projection == "greedy" and (is_truncated or self.temperature != 1):
            raise UserError("decoder.projection: `greedy` has no use for a temperature or a truncation. Remove it.")
        if context_length and (self.max_new_tokens or 0) >= context_length:
            raise UserError(
                f"decoder.max_new_tokens: the model reads {context_length} tokens, the prompt's included. Lower it."
            )
        suited = self.model_copy(update={"max_new_tokens": self.max_new_tokens or design.length})
        suited._design, suited._told = design, self.max_new_tokens is not None
        return suited

    def for_model(self, files: ModelSource) -> Self:
        return self

    def for_temperature_sweep(self) -> "Diffusion":
        options = self.model_dump(include=set(Diffusion.model_fields) - (set() if self._told else {"max_new_tokens"}))
        return Diffusion(**options).for_kind(DiffusionModel(self._design), None)

    @property
    def width(self) -> int:
        return 8 * self.n  # a token holds a whole distribution, where others hold keys and values

    def token_limit(self, request: Request) -> int:
        return min(super().token_limit(request), self._size(request))

    def check_request(self, context: Context, request: Request) -> None:
        self._canvas(context, request)

    def preference(self, sampling: Sampling, probabilities: Tensor) -> Tensor:
        raise NotImplementedError("only a guided decoder is asked")

    def decode(self, policy: Any, context: Context, requests: Sequence[Request]) -> list[Completion]:
        draws = [replace(r, seed=derive_seed(r.seed, k)) for r in requests for k in range(self.n)]
        canvases, gaps = zip(*(self._canvas(context, request) for request in draws), strict=True)
        groups = [Group(r.prompt, (Answer(own),), r.origin, r.row) for r, own in zip(draws, canvases, strict=True)]
        batch = Batch(groups, {}, policy.device)
        batch = batch.attach(tokens, gap=batch.positions < batch.spread(batch.lengths.new_tensor(gaps)))
        batch = batch.attach(rows, seed=batch.lengths.new_tensor([request.seed for request in draws]))
        process = self._design.process
        sampling = Sampling(self, context, batch, self.num_steps or process.sampling_steps)
        history = torch.stack(list(process.denoise(policy, sampling)))  # [steps, tokens]
        kept = history[torch.linspace(0, len(history) - 1, min(DRAFTS, len(history))).round().long()]
        drawn = []
        for request, gap, own in zip(draws, gaps, kept.split(batch.lengths.tolist(), 1), strict=True):
            drafts = tuple(map(tuple, own.tolist()))
            completion = self.completion(context, request, self.cut(context, request, drafts[-1][: gap or None]))
            completion = replace(completion, finished=completion.finished or bool(gap))
            drawn.append(DenoisedCompletion(**vars(completion), drafts=drafts))
        pools = (drawn[i : i + self.n] for i in range(0, len(drawn), self.n))
        return [pool[consensus([completion.tokens for completion in pool])] for pool in pools]

    def _size(self, request: Request) -> int:
        """Tokens that are denoised. By default they are as many as in training, even if the answer is then cut."""
        return super().token_limit(request) if self._told else self._design.length - len(request.prompt)

    def _canvas(self, context: Context, request: Request) -> tuple[Tokens, int]:
        """The answer before the first step, and the size of its gap if the row has a suffix."""
        suffix, room = suffix_of(request), self._design.length - len(request.prompt)
        if not suffix:
            if self.token_limit(request) < 1:
                raise UserError(
                    f"its prompt fills the {self._design.length} tokens that the model was trained on. Shorten it, "
                    "or set decoder.max_new_tokens."
                )
            return (MASK,) * self._size(request), 0
        if "suffix" not in self._design.process.sampling_options:
            raise UserError(f"has a `suffix`, which `{self._design.name}` cannot see ahead to. Remove the column.")
        if not (self._told and self.max_new_tokens):
            raise UserError("has a `suffix`. Set decoder.max_new_tokens to the size of the gap.")
        given = context.continuing(suffix)
        end = context.tokenizer.eos_token_id if isinstance(request.row["prompt"], str) else context.end_of_turn
        if (spare := room - self.max_new_tokens - len(given)) < 0:
            raise UserError(
                f"its prompt, gap and suffix pass the {self._design.length} tokens of training. Shorten them."
            )
        return (MASK,) * self.max_new_tokens + given + (end,) * spare, self.max_new_tokens
