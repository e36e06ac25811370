"""The decoder `contrastive_search`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from alignkit.config.fields import Share
from alignkit.decoding.completions import Request
from alignkit.decoding.context import DecodingContext
from alignkit.decoding.decoder import StepwiseDecoder
from alignkit.models.policy import Policy
from alignkit.research.contrastive.lookahead import LookaheadSession


class ContrastiveSearch(StepwiseDecoder):
    """Among the likeliest tokens, prefer one whose state is unlike all earlier states (Su et al., 2022).

    With h_v the last hidden state after appending v, and h_j those of the text so far, it takes the top-k token v of
    the highest

        (1 - penalty_alpha) * p(v) - penalty_alpha * max_j cosine(h_v, h_j)
    """

    top_k: PositiveInt = 8
    """The number of likeliest tokens that are tried at each step."""
    penalty_alpha: Share = 0.6
    """The weight of the degeneration penalty, which is the largest cosine with an earlier hidden state, against the
    token's probability."""

    @property
    def width(self) -> int:
        return self.top_k

    def open(self, policy: Policy, context: DecodingContext, requests: Sequence[Request]) -> LookaheadSession:
        return LookaheadSession(policy, [request.prompt for request in requests])

    def step(self, session: LookaheadSession, logits: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        probabilities, candidates = logits.softmax(-1).topk(min(self.top_k, logits.shape[1]))  # [rows, candidates]
        candidate_states = session.try_tokens(range(len(candidates)), candidates)
        penalties = []
        for new_states, earlier_states in zip(candidate_states, session.states, strict=True):
            cosines = F.normalize(new_states.float()) @ F.normalize(earlier_states.float()).T
            penalties.append(cosines.amax(1))
        scores = (1 - self.penalty_alpha) * probabilities - self.penalty_alpha * torch.stack(penalties)
        best = scores.masked_fill(probabilities == 0, -torch.inf).argmax(1, keepdim=True)
        return candidates.gather(1, best)[:, 0]
