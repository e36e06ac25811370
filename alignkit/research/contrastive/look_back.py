from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor

from alignkit.core.groups import Tokens
from alignkit.decoding.decoder import Context, Request, StepwiseDecoder
from alignkit.decoding.sample import draw
from alignkit.models.policy import Policy
from alignkit.research.contrastive.trial import Trial


class Memory(Trial):
    """Each earlier distribution is kept as its state and its normaliser, which is far smaller."""

    def __init__(self, policy: Policy, prompts: Sequence[Tokens]) -> None:
        super().__init__(policy, prompts)
        self.prompt_sizes = list(map(len, prompts))
        self._norms = [torch.cat([self.head.logits(s).logsumexp(1) for s in own.split(128)]) for own in self.states]

    def select(self, rows: Sequence[int]) -> None:
        super().select(rows)
        self.prompt_sizes, self._norms = [self.prompt_sizes[i] for i in rows], [self._norms[i] for i in rows]

    def append(self, tokens: Sequence[int]) -> None:
        super().append(tokens)
        self._norms = list(map(torch.cat, zip(self._norms, self.logits.logsumexp(1, keepdim=True), strict=True)))

    def nearest(self, logits: Tensor, places: dict[int, slice]) -> Tensor:
        """The least KL to those at each row's `places`. [rows, candidates, vocabulary] -> [rows, candidates]"""
        logp = logits.log_softmax(-1)
        chances = logp.exp()
        means = self.head.mean_logits(chances, [self.states[row][own] for row, own in places.items()])
        logqs = (mean - self._norms[row][own] for mean, (row, own) in zip(means, places.items(), strict=True))
        best = [logq.amax(1) if logq.numel() else logq.new_full([len(logq)], -torch.inf) for logq in logqs]
        return (chances * logp).sum(-1) - torch.stack(best)


class LookBack(StepwiseDecoder):
    """Greedy, but at a step too like an earlier one, draw a token that stays near the prompt (Xu et al., 2023)."""

    random = True

    top_k: PositiveInt = 8
    """Tokens among which such a step draws."""
    threshold: float = 1.0
    """A step is too like another if the KL between their distributions is at most this."""
    window: PositiveInt = 128
    """Earlier steps that are compared, the prompt's included."""

    @property
    def width(self) -> int:
        return self.top_k

    def open(self, policy: Policy, context: Context, requests: Sequence[Request]) -> Memory:
        return Memory(policy, [request.prompt for request in requests])

    def step(self, session: Memory, logits: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        chosen, recent = logits.argmax(1), dict.fromkeys(range(len(logits)), slice(-self.window - 1, -1))
        repeating = session.nearest(session.logits[:, None], recent)[:, 0].clamp(min=0) <= self.threshold
        if rows := repeating.nonzero()[:, 0].tolist():
            values, tokens = logits[rows].topk(min(self.top_k, logits.shape[1]))
            ahead = session.head.logits(session.tried(rows, tokens))
            drift = session.nearest(ahead, {row: slice(session.prompt_sizes[row]) for row in rows})
            picks = draw(-drift.masked_fill(values.isinf(), torch.inf), [generators[row] for row in rows])
            chosen[rows] = tokens.gather(1, picks[:, None])[:, 0]
        return chosen
