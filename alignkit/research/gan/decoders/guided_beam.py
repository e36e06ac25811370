"""Beam search in which the `reward` has a say at every step."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, Self

import torch
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor

from alignkit.core.groups import Tokens
from alignkit.decoding.decoder import Completion, Context, Decoder, Request
from alignkit.decoding.guide import Draft, Guide
from alignkit.decoding.session import Session
from alignkit.models.policy import Policy


class BeamCandidate(NamedTuple):
    request: int
    tokens: Tokens = ()
    logp: float = 0.0
    #: The session's row that it extends.
    parent: int = 0
    #: About the whole answer so far. It takes the place of the last step's, and is not added to it.
    bonus: float = 0.0

    @property
    def draft(self) -> Draft:
        return self.request, self.tokens


class GuidedBeam(Decoder):
    guided = asks_prefixes = True

    num_beams: PositiveInt = 4
    """Continuations kept at each step."""
    num_candidates: PositiveInt = 10
    """The likeliest extensions of all beams, among which the reward chooses."""
    length_penalty: NonNegativeFloat = 1.0
    """Finished answers are compared by log-probability over length to this power, plus the reward's term."""

    @property
    def width(self) -> int:
        return self.num_beams + self.num_candidates

    @abstractmethod
    def bonus(self, guide: Guide, drafts: Sequence[Draft]) -> Tensor:
        """What is added to each draft's log-probability. [drafts]"""

    def priority(self, candidate: BeamCandidate, request: Request) -> float:
        return candidate.logp + candidate.bonus

    def likelihood(self, logp: float, tokens: Tokens) -> float:
        """What a finished answer's log-probability counts."""
        return float(logp / len(tokens) ** self.length_penalty)

    def decode(self, policy: Policy, context: Context, requests: Sequence[Request]) -> list[Completion]:
        live = [BeamCandidate(i) for i in range(len(requests))]
        session, guide = Session(policy, [request.prompt for request in requests]), Guide(self, context, requests)
        done: list[list[BeamCandidate]] = [[] for _ in requests]
        while live:
            proposed = self._propose(session, live, requests)
            bonuses = self.bonus(guide, [candidate.draft for candidate in proposed]).tolist()
            scored = (candidate._replace(bonus=bonus) for candidate, bonus in zip(proposed, bonuses, strict=True))
            live = []
            for i, own in groupby(scored, key=lambda candidate: candidate.request):
                going: list[BeamCandidate] = []
                for new in sorted(own, key=lambda c: -self.priority(c, requests[c.request]))[: self.num_beams]:
                    (done[i] if self.ended(context, requests[i], new.tokens) else going).append(new)
                live += going if len(done[i]) < self.num_beams else []
            if live:
                guide.keep([candidate.draft for candidate in live])
                session.select([candidate.parent for candidate in live])
                session.append([candidate.tokens[-1] for candidate in live])
        best = (max(found, key=lambda c: self.likelihood(c.logp, c.tokens) + c.bonus) for found in done)
        return [
            replace(self.completion(context, request, winner.tokens), candidates=tuple(c.tokens for c in found))
            for request, winner, found in zip(requests, best, done, strict=True)
        ]

    def _propose(self, session: Session, live: list[BeamCandidate], requests: Sequence[Request]) -> list[BeamCandidate]:
        logp = self.penalised(session.logits.log_softmax(-1), (requests[c.request].prompt + c.tokens for c in live))
        totals = logp + torch.tensor([candidate.logp for candidate in live], device=logp.device)[:, None]
        proposed = []
        for i, members in groupby(range(len(live)), key=lambda row: live[row].request):
            rows = list(members)
            values, indices = totals[rows].flatten().topk(min(self.num_candidates, len(rows) * logp.shape[1]))
            for value, index in zip(values.tolist(), indices.tolist(), strict=True):
                row, token = rows[index // logp.shape[1]], index % logp.shape[1]
                proposed.append(BeamCandidate(i, (*live[row].tokens, token), value, row))
        return proposed

    @model_validator(mode="after")
    def _candidates_fill_the_beams(self) -> Self:
        if self.num_candidates < self.num_beams:
            raise ValueError("num_candidates must be at least num_beams.")
        return self
