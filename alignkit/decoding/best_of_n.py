from collections.abc import Sequence
from dataclasses import replace

from pydantic import PositiveInt

from alignkit.core.hashing import derive_seed
from alignkit.decoding.decoder import Completion, Context, Request
from alignkit.decoding.sample import Sample
from alignkit.models.policy import Policy


class BestOfN(Sample):
    """Draw several samples, and return the one that the `reward` scores highest."""

    guided = True

    n: PositiveInt = 4
    """Samples for each prompt. A larger `n` draws the same ones first."""

    @property
    def width(self) -> int:
        return self.n

    def decode(self, policy: Policy, context: Context, requests: Sequence[Request]) -> list[Completion]:
        assert context.reward is not None
        draws = [replace(r, seed=derive_seed(r.seed, k) if k else r.seed) for r in requests for k in range(self.n)]
        drawn = super().decode(policy, context, draws)
        samples = [completion.as_reward_input(request) for request, completion in zip(draws, drawn, strict=True)]
        best = context.reward(samples).total.view(-1, self.n).argmax(1).tolist()
        return [drawn[i * self.n + k] for i, k in enumerate(best)]
