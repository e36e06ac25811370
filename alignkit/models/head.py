"""The vocabulary projection, a chunk of tokens at a time, so that the full logits never exist."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from alignkit.models.kernels.cpu.onednn import linear

#: Logits alive at once, by device type. Fewer would leave the matrix product short of its full rate; on a CPU, more
#: would pass the 32 MB above which glibc maps fresh pages for every allocation.
CHUNK_LOGITS = {"cpu": 6 << 20, "cuda": 1 << 27}
#: Tokens of the vocabulary in one product, where logits are written into a tensor that exists.
BLOCK = 2048

#: Two tensors of a chunk's size, which every chunk uses in turn.
Room = list[Tensor] | None


@dataclass(frozen=True)
class LogProbQuery:
    """What to take from the distribution at each place: a function of a few tokens' log-probabilities."""

    #: The tokens to read at these places. -1 is none, and reads as a probability of 0. [places, picks]
    token_ids: Callable[[slice], Tensor]
    #: [places, picks] -> [places]
    reduce: Callable[[Tensor], Tensor] = lambda logp: logp[:, 0]
    #: Anything else, without gradient, given all log-probabilities and the picked ones. [places]
    statistic: Callable[[Tensor, Tensor], Tensor] = lambda logp, picked: logp.new_zeros(len(logp))


def entropy(logp: Tensor, picked: Tensor) -> Tensor:
    return -logp.exp().mul_(logp).sum(-1)


def likeliest(logp: Tensor, picked: Tensor) -> Tensor:
    return logp.argmax(-1)


@dataclass(frozen=True)
class Head:
    """logits = cap(scale * (hidden @ weight.T + bias)) / temperature"""

    weight: Tensor
    bias: Tensor | None
    scale: float
    cap: float | None
    temperature: float = 1.0

    @classmethod
    def of(cls, model: PreTrainedModel, temperature: float = 1.0) -> "Head":
        """Under ZeRO-3, call this inside the wrapped forward pass, after the backbone: that frees a tied weight."""
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        weight = layer.weight
        if hasattr(layer, "lora_A") and not layer.disable_adapters:
            weight = weight + sum(
                layer.get_delta_weight(name) for name in layer.active_adapters if name in layer.lora_A
            )
        cap = getattr(config, "final_logit_softcapping", None)
        return cls(weight, getattr(layer, "bias", None), _logit_scale(config), cap, temperature)

    def logits(self, hidden: Tensor) -> Tensor:
        """All logits, in float32. [tokens, hidden] -> [tokens, vocabulary]"""
        project = F.linear if torch.is_grad_enabled() else linear
        return self._scaled(project(hidden.to(self.weight.dtype), self.weight, self.bias).float())

    def mean_logits(self, weights: Tensor, hidden: Sequence[Tensor]) -> list[Tensor]:
        """Each state's logits, averaged under each of its row's distributions, mostly without forming them.

        [rows, distributions, vocabulary], and for each row [states, hidden] -> for each row [distributions, states]
        """
        if self.cap is not None:
            return [own @ self.logits(states).T for own, states in zip(weights, hidden, strict=True)]
        means = linear(weights.to(self.weight.dtype), self.weight.T).float()
        offsets = weights[..., :1] * 0 if self.bias is None else weights @ self.bias.float()[:, None]
        rows = zip(means, offsets, hidden, strict=True)
        return [(mean @ states.float().T + offset) * (self.scale / self.temperature) for mean, offset, states in rows]

    def read(self, hidden: Tensor, reading: LogProbQuery) -> tuple[Tensor, Tensor]:
        """The reading's values and its notes. [places, hidden] -> [places], [places]"""
        size = max(CHUNK_LOGITS.get(hidden.device.type, 1 << 25) // len(self.weight), 1)
        trained = self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)
        recomputed, room, chunks = trained and torch.is_grad_enabled(), None, []
        if hidden.is_cpu and len(hidden) > size and not recomputed:  # glibc seldom reuses a freed chunk for the next
            room = [torch.empty(size, len(self.weight)) for _ in range(2)]
        for i, part in enumerate(hidden.split(size)):
            arguments = part, slice(i * size, (i + 1) * size), reading, room
            if not torch.is_grad_enabled():
                chunks.append(self._read(*arguments))
            elif recomputed:
                chunks.append(checkpoint(self._read, *arguments, use_reentrant=False))
            else:
                chunks.append(_FrozenHead.apply(*arguments, self))
        values, notes = map(torch.cat, zip(*chunks, strict=True))
        return values, notes

    def distributions(self, hidden: Tensor, room: Room) -> tuple[Tensor, Tensor]:
        """Logits and log-probabilities. [tokens, vocabulary]"""
        if room is None:
            return (logits := self.logits(hidden)), logits.log_softmax(-1)
        (logits, logp), hidden = (own[: len(hidden)] for own in room), hidden.to(self.weight.dtype)
        for block in (slice(i, i + BLOCK) for i in range(0, len(self.weight), BLOCK)):
            logits[:, block] = linear(hidden, self.weight[block], None if self.bias is None else self.bias[block])
        return (logits := self._scaled(logits)), torch.log_softmax(logits, -1, out=logp)

    def _scaled(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * (self.cap / self.temperature)
        return logits if self.scale == self.temperature else logits.mul_(self.scale / self.temperature)

    def _read(self, hidden: Tensor, places: slice, reading: LogProbQuery, room: Room) -> tuple[Tensor, Tensor]:
        (_, logp), picks = self.distributions(hidden, room), reading.token_ids(places)
        picked = logp.gather(1, picks.clamp(min=0)).masked_fill(picks < 0, -torch.inf)
        return reading.reduce(picked), reading.statistic(logp.detach(), picked.detach())


class _FrozenHead(torch.autograd.Function):
    """With a frozen weight, d value / d hidden is one vector a place, and is known while the logits are at hand.

    Keeping it saves the backward pass from projecting a second time.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, places: slice, reading: LogProbQuery, room: Room, head: Head
    ) -> tuple[Tensor, Tensor]:
        (logits, logp), picks = head.distributions(hidden, room), reading.token_ids(places)
        columns = picks.clamp(min=0)
        gathered = logp.gather(1, columns).requires_grad_()
        with torch.enable_grad():
            picked = gathered.masked_fill(picks < 0, -torch.inf)
            values = reading.reduce(picked)
            (weights,) = torch.autograd.grad(values.sum(), gathered)
        notes = reading.statistic(logp, picked.detach())
        by_logit = logp.exp_().mul_(-weights.sum(1, keepdim=True)).scatter_add_(1, columns, weights)
        if head.cap is not None:
            by_logit *= 1 - logits.mul_(head.temperature / head.cap).square_()
        slope = linear(by_logit.to(head.weight.dtype), head.weight.T).float() * (head.scale / head.temperature)
        ctx.save_for_backward(slope)
        ctx.mark_non_differentiable(notes)
        return values.detach(), notes

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return grad[:, None] * ctx.saved_tensors[0], None, None, None, None


def _logit_scale(config: Any) -> float:
    """What an architecture multiplies its logits by. `Policy.choose_layout` checks it against the model's own."""
    for name in ("logit_scale", "lm_head_multiplier", "output_multiplier"):
        if (scale := getattr(config, name, None)) is not None:
            return float(scale)
    scaling = float(getattr(config, "logits_scaling", None) or 1)
    return scaling if config.model_type == "hyperclovax" else 1 / scaling
