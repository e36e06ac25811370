from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple, Self

import torch
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor

from alignkit.core.groups import Tokens
from alignkit.decoding.decoder import Completion, Context, Decoder, Request
from alignkit.models.policy import Policy


class Hypothesis(NamedTuple):
    request: int
    group: int
    tokens: Tokens = ()
    logp: float = 0.0
    #: The session's row that it extends.
    parent: int = 0


class Beam(Decoder):
    """Keep the likeliest few continuations, set the finished ones aside, and return the best of those."""

    num_beams: PositiveInt = 4
    """Continuations kept at each step."""
    length_penalty: NonNegativeFloat = 1.0
    """Finished answers are compared by log-probability over length to this power."""
    num_beam_groups: PositiveInt | None = 1
    """Split the beams into groups that avoid each other (Vijayakumar et al., 2018); `null` is one a beam."""
    diversity_penalty: NonNegativeFloat = 2.0
    """What a token costs a group, in nats, for each beam of an earlier group that took it at the same step."""

    @property
    def width(self) -> int:
        return self.num_beams

    def decode(self, policy: Policy, context: Context, requests: Sequence[Request]) -> list[Completion]:
        completions = []
        for request, found in zip(requests, self.search(policy, context, requests), strict=True):
            best = max(found, key=self.rank(policy, request, found).__getitem__)
            completions.append(replace(self.completion(context, request, best), candidates=tuple(found)))
        return completions

    def gains(self, session: Any, logp: Tensor) -> Tensor:
        """What each token adds to its row's score. [rows, vocabulary]"""
        return logp

    def rank(self, policy: Policy, request: Request, found: dict[Tokens, float]) -> dict[Tokens, float]:
        """The values by which the finished answers are compared, given their log-probabilities."""
        return {tokens: logp / len(tokens) ** self.length_penalty for tokens, logp in found.items()}

    def search(self, policy: Policy, context: Context, requests: Sequence[Request]) -> list[dict[Tokens, float]]:
        """For each request, the finished answers with their log-probabilities."""
        count = self.num_beam_groups or self.num_beams
        size = self.num_beams // count
        live = [Hypothesis(i, group) for i in range(len(requests)) for group in range(count)]
        session = self.open(policy, context, [requests[h.request] for h in live])
        done: list[list[list[Hypothesis]]] = [[[] for _ in range(count)] for _ in requests]
        while live:
            logp = self.penalised(session.logits.log_softmax(-1), (requests[h.request].prompt + h.tokens for h in live))
            logp = self.gains(session, logp)
            totals = logp + torch.tensor([h.logp for h in live], device=logp.device)[:, None]
            taken = logp.new_zeros(len(requests), logp.shape[1])
            survivors = []
            for (i, group), members in groupby(range(len(live)), key=lambda row: live[row][:2]):
                request, rows = requests[i], list(members)
                values = (totals[rows] - self.diversity_penalty * taken[i]).flatten()
                going: list[Hypothesis] = []
                best, indices = values.topk(min(size, len(values)))
                for index in indices[: max(int(best.isfinite().sum()), 1)].tolist():
                    row, token = rows[index // logp.shape[1]], index % logp.shape[1]
                    taken[i, token] += 1
                    new = Hypothesis(i, group, (*live[row].tokens, token), float(totals[row, token]), row)
                    (done[i][group] if self.ended(context, request, new.tokens) else going).append(new)
                survivors += going if len(done[i][group]) < size else []
            if live := survivors:
                session.select([h.parent for h in live])
                session.append([h.tokens[-1] for h in live])
        return [{h.tokens: h.logp for group in groups for h in group} for groups in done]

    @model_validator(mode="after")
    def _groups_are_equal(self) -> Self:
        if self.num_beams % (self.num_beam_groups or 1):
            raise ValueError("num_beams must be a multiple of num_beam_groups.")
        return self
