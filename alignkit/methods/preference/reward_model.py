from typing import Literal

import torch
from pydantic import NonNegativeFloat

from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Term, Terms, answers, pairs, rows
from alignkit.data.selection import RowNeeds
from alignkit.engine.learner import Update
from alignkit.engine.method import Method, Updates
from alignkit.engine.run import Run
from alignkit.losses.preference import bradley_terry, plackett_luce
from alignkit.models.classifier import Classifier
from alignkit.models.kinds import SequenceClassifier


class RewardModel(Method):
    """A scalar head, trained to score the better answer higher (Bradley and Terry, 1952; Ouyang et al., 2022)."""

    paper = "2203.02155"
    learning_rates = (3e-4, 1e-5)
    trained_kind = SequenceClassifier
    metrics = ("preference_accuracy", "calibration", "reward_sensitivity")
    margin_term = "margin"

    loss_type: Literal["bradley_terry", "plackett_luce"] = "bradley_terry"
    """For a ranking: the mean over its pairs, or the likelihood of its whole order. They agree on a pair."""
    margin: NonNegativeFloat = 0.0
    """By how much the better answer should lead. A row's own `margin` column takes its place."""
    center_rewards_coefficient: NonNegativeFloat = 0.0
    """The weight of a term that keeps the scores' mean near zero."""

    @property
    def rows(self) -> RowNeeds:
        return RowNeeds(shapes=("preference", "ranking"), answers="compared", keep_row=True)

    def updates(self, batch: Batch, run: Run) -> Updates:
        wanted = [
            self.margin if g.row.get("margin") is None else g.row["margin"] for g in batch.groups for _ in g.pairs
        ]
        share = [1 / len(group.pairs) for group in batch.groups for _ in group.pairs]  # every row weighs the same
        yield Update(
            run.policy, batch.attach(pairs, wanted=torch.tensor(wanted), share=torch.tensor(share)), self.objective
        )

    def objective(self, model: Classifier, batch: Batch) -> Terms:
        reward = model.reward(batch)  # [answers]
        margin = batch.margins(reward)  # [pairs]
        if self.loss_type == "plackett_luce":
            ranking = Loss(plackett_luce(margin - batch["wanted"], batch.winners, len(reward)), answers, over=rows)
        else:
            ranking = Loss(bradley_terry(margin - batch["wanted"]) * batch["share"], pairs, over=rows)
        offset = (reward[batch.winners] + reward[batch.losers]) ** 2 * batch["share"]
        return {
            "ranking_loss": ranking,
            "center_loss": Loss(offset, pairs, over=rows, weight=self.center_rewards_coefficient),
            "accuracy": Term(margin > 0, pairs),
            "margin": Term(margin, pairs),
            "mean_reward": Term(reward, answers),
        }
