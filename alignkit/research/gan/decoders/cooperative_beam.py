import logging
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from random import Random
from typing import Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from alignkit.config.source import Source
from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.groups import Answer, Group, Tokens
from alignkit.core.hashing import derive_seed
from alignkit.data.rendering.renderer import Renderer
from alignkit.data.selection import ANSWERED, RowNeeds, Selector
from alignkit.data.sources import DatasetReader
from alignkit.data.tokenised import items, select
from alignkit.decoding.decoder import Context, Request
from alignkit.decoding.guide import Draft, Guide
from alignkit.decoding.sampler import LocalSampler
from alignkit.models.policy import Policy
from alignkit.models.runner import ModelRunner
from alignkit.research.gan.decoders.guided_beam import BeamCandidate, GuidedBeam
from alignkit.rewards.combined import Rewards

logger = logging.getLogger(__name__)

#: Rows that are decoded between two changes of the weights.
FIT_ROWS = 8


class CooperativeBeam(GuidedBeam):
    """Beams are chosen by log p plus a weighted sum of several scorers' outputs (Holtzman et al., 2018)."""

    weights: list[float] | None = None
    """One for each source of the `reward`, in place of their own."""
    fit_on: Source | None = None
    """Rows with answers, on which the weights are first learnt, starting from 0 or `weights`. They are logged."""
    learning_rate: PositiveFloat = 0.01
    """Of that one pass of SGD, on the squared difference in score between a row's own answer and the decoded one."""
    temperature: NonNegativeFloat = 0.0
    """Above 0, the beams are sampled from the candidates, instead of being the best."""

    def check_reward(self, reward: Rewards, context: Context) -> None:
        super().check_reward(reward, context)
        if self.weights is not None and len(self.weights) != len(reward.scorers):
            raise UserError(f"decoder.weights: the reward has {len(reward.scorers)} sources. Give one weight for each.")
        self._source  # noqa: B018 (it checks the files)

    def bonus(self, guide: Guide, drafts: Sequence[Draft]) -> Tensor:
        return guide.logits(drafts) @ (guide.weights if self.weights is None else torch.tensor(self.weights))

    def priority(self, candidate: BeamCandidate, request: Request) -> float:
        # The largest values under Gumbel noise are a sample without replacement.
        noise = -math.log(Random(derive_seed(request.seed, candidate.tokens)).expovariate(1))
        return super().priority(candidate, request) + self.temperature * noise

    @property
    def inputs(self) -> str | None:
        return source.fingerprint if (source := self._source) else None

    def fitted(self, policy: ModelRunner, renderer: Renderer, context: Context) -> Self:
        assert context.reward is not None
        if (source := self._source) is None:
            return self
        decoder = self.model_copy(update={"weights": self.weights or [0.0] * len(context.reward.scorers)})
        rows = self._own_answers(
            source, renderer, context, getattr(policy.network.config, "max_position_embeddings", 1 << 20)
        )
        while part := list(islice(rows, FIT_ROWS)):
            requests, own = zip(*part, strict=True)
            decoded = [completion.tokens for completion in LocalSampler(policy, decoder, context)(requests)]
            weights = policy.call(decoder._descend, context, requests, own, decoded)
            if not weights.isfinite().all() or weights.abs().max() > 1e3:
                raise UserError("decoder.learning_rate: the weights diverge. Lower it.")
            decoder = decoder.model_copy(update={"weights": weights.tolist()})
        logger.info("Learnt decoder.weights=[%s]", ",".join(f"{weight:.6g}" for weight in decoder.weights or ()))
        return decoder

    def _descend(
        self, policy: Policy, context: Context, requests: Sequence[Request], *sides: Sequence[Tokens]
    ) -> Tensor:
        """The weights after one step. `sides` are the rows' own answers and the decoded ones."""
        drafts = [draft for side in sides for draft in enumerate(side)]
        batch = Batch([Group(requests[i].prompt, (Answer(tokens),)) for i, tokens in drafts], {}, policy.device)
        likelihood = (policy.score(batch).logp / batch.lengths**self.length_penalty).cpu()
        lead, leads = (torch.sub(*x.chunk(2)) for x in (likelihood, Guide(self, context, requests).logits(drafts)))
        weights = torch.tensor(self.weights)
        return weights - self.learning_rate * 2 * (lead + leads @ weights) @ leads / len(requests)

    def _own_answers(
        self, source: DatasetReader, renderer: Renderer, context: Context, limit: int
    ) -> Iterator[tuple[Request, Tokens]]:
        selector = Selector(renderer, RowNeeds(ANSWERED, "best", keep_row=True, prompted=True), limit)
        for i, item in enumerate(items([source])):
            if group := select(selector, item)[0]:
                request = Request(group.prompt, derive_seed("fit", i), limit, group.row, group.origin)
                yield request, self.cut(context, request, group.answers[-1].tokens)

    @property
    def _source(self) -> DatasetReader | None:
        return DatasetReader(self.fit_on, "train") if self.fit_on else None
