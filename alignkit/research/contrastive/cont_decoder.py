from typing import Self

import torch

from alignkit.config.fields import Share
from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.groups import Answer, Group, Tokens
from alignkit.decoding.beam import Beam
from alignkit.decoding.decoder import Request
from alignkit.models.kinds import ModelKind
from alignkit.models.policy import Policy
from alignkit.research.contrastive.projection import ProjectedLM, similarities


class ContRerank(Beam):
    """Beam search, reranked by the similarity to the prompt that the method `cont` has learnt (An et al., 2022)."""

    alpha: Share = 0.5
    """The weight of the similarity, against the beams' log-probabilities scaled to a sum of -1."""

    def for_kind(self, kind: ModelKind, context_length: int | None) -> Self:
        if not isinstance(kind, ProjectedLM):
            raise UserError("decoder.name: `cont` needs a run of the method `cont`, and the model is none. Use `beam`.")
        return self

    def rank(self, policy: Policy, request: Request, found: dict[Tokens, float]) -> dict[Tokens, float]:
        likelihood = torch.tensor(list(super().rank(policy, request, found).values())).nan_to_num(neginf=-1e9)
        similarity, _ = similarities(policy, Batch([Group(request.prompt, tuple(map(Answer, found)))]))
        values = (1 - self.alpha) * likelihood / likelihood.abs().sum().clamp(min=1e-12) + self.alpha * similarity.cpu()
        return dict(zip(found, values.tolist(), strict=True))
