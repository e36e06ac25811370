from dataclasses import replace
from functools import partial

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group
from alignkit.core.terms import Loss, Term, Terms, tokens
from alignkit.data.selection import RowNeeds
from alignkit.engine.learner import Update
from alignkit.engine.method import Method, Updates
from alignkit.engine.run import Run
from alignkit.losses.candidates import EarlierTokens
from alignkit.losses.likelihood import likelihood_and_unlikelihood
from alignkit.methods.likelihood.sft import SHAPES
from alignkit.models.head import LogProbQuery
from alignkit.models.policy import Policy


class Unlikelihood(Method):
    """Token-level unlikelihood (Welleck et al., 2020): learn each token, and push down those that came before it."""

    paper = "1908.04319"
    learning_rates = (2e-4, 2e-5)

    alpha: NonNegativeFloat = 1.0
    """The weight of pushing down earlier tokens, and the answers of rows with `label: false`. 0 is SFT."""
    include_prompt: bool = False
    """Count the prompt's tokens, and earlier turns, among those that came before."""
    window: PositiveInt | None = None
    """Look back this many tokens at most."""

    @property
    def rows(self) -> RowNeeds:
        return RowNeeds(SHAPES, answers="best", undesirable=self.alpha > 0)

    def updates(self, batch: Batch, run: Run) -> Updates:
        # A bad answer is not bad for having ended.
        def judged(answer: Answer) -> Answer:
            return answer if answer.score else replace(answer, mask=tuple(answer.content(run.stop_tokens) or [0]))

        groups = [replace(group, answers=tuple(map(judged, group.answers))) for group in batch.groups]
        yield Update(run.policy, Batch(groups), self.objective)

    def objective(self, model: Policy, batch: Batch) -> Terms:
        earlier = EarlierTokens(batch, self.include_prompt, self.window)
        good = (batch.scores > 0).repeat_interleave(batch.lengths)[:, None]  # [tokens, 1]

        def picks(rows: slice) -> Tensor:
            target, is_good = batch.targets[rows, None], good[rows]
            return torch.cat(
                [target.where(is_good, -1), target.where(~is_good, -1), earlier(rows).where(is_good, -1)], 1
            )

        reduce = partial(likelihood_and_unlikelihood, alpha=self.alpha)
        loss, nll = model.read(batch, LogProbQuery(picks, reduce, statistic=lambda _, picked: reduce(picked[:, :1])))
        return {
            "loss": Loss(loss, tokens),
            "nll_loss": Term(nll, tokens, over=_good_tokens),
            "unlikelihood_loss": Term(loss - nll, tokens),
        }


def _good_tokens(group: Group) -> int:
    return sum(len(answer.scored) for answer in group.answers if answer.score)
