from collections.abc import Sequence
from dataclasses import replace

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt

from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group
from alignkit.core.hashing import derive_seed
from alignkit.decoding.decoder import Completion, Context, Request
from alignkit.decoding.guide import Guide
from alignkit.decoding.sample import Sample
from alignkit.models.policy import Policy


class DASGlobal(Sample):
    """Draw whole answers, and return the best by likelihood plus `alpha` log D (after Deng et al., 2020)."""

    guided = True

    n: PositiveInt = 10
    """Samples for each prompt."""
    alpha: NonNegativeFloat = 1.0
    """The weight of log D."""
    length_penalty: NonNegativeFloat = 1.0
    """An answer's likelihood is its log-probability over its length to this power."""

    @property
    def width(self) -> int:
        return self.n

    def decode(self, policy: Policy, context: Context, requests: Sequence[Request]) -> list[Completion]:
        draws = [replace(request, seed=derive_seed(request.seed, k)) for request in requests for k in range(self.n)]
        drawn = super().decode(policy, context, draws)
        batch = Batch(
            [Group(r.prompt, (Answer(c.tokens),)) for r, c in zip(draws, drawn, strict=True)], {}, policy.device
        )
        likelihood = (policy.score(batch).logp / batch.lengths**self.length_penalty).cpu()
        logits = Guide(self, context, draws)([(i, completion.tokens) for i, completion in enumerate(drawn)])
        best = (likelihood + self.alpha * F.logsigmoid(logits)).view(-1, self.n).argmax(1).tolist()
        return [drawn[i * self.n + k] for i, k in enumerate(best)]
