from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from alignkit.config.fields import Share
from alignkit.decoding.decoder import Context, Request, StepwiseDecoder
from alignkit.models.policy import Policy
from alignkit.research.contrastive.trial import Trial


class ContrastiveSearch(StepwiseDecoder):
    """Among the likeliest tokens, prefer one whose state is unlike all earlier states (Su et al., 2022)."""

    top_k: PositiveInt = 8
    """Tokens that are tried at each step."""
    penalty_alpha: Share = 0.6
    """The weight of the largest cosine with an earlier state, against the token's probability."""

    @property
    def width(self) -> int:
        return self.top_k

    def open(self, policy: Policy, context: Context, requests: Sequence[Request]) -> Trial:
        return Trial(policy, [request.prompt for request in requests])

    def step(self, session: Trial, logits: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        chances, tokens = logits.softmax(-1).topk(min(self.top_k, logits.shape[1]))
        pairs = zip(session.tried(range(len(tokens)), tokens), session.states, strict=True)
        likeness = torch.stack([(F.normalize(new.float()) @ F.normalize(old.float()).T).amax(1) for new, old in pairs])
        values = (1 - self.penalty_alpha) * chances - self.penalty_alpha * likeness
        return tokens.gather(1, values.masked_fill(chances == 0, -torch.inf).argmax(1, keepdim=True))[:, 0]
