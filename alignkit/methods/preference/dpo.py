from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from alignkit.config.fields import OneOrMore
from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Terms, answers, pairs
from alignkit.engine.learner import Update
from alignkit.engine.method import Updates
from alignkit.engine.run import Run
from alignkit.losses.preference import bradley_terry, hinge, ipo, robust_bradley_terry
from alignkit.methods.preference.pairwise import PairwiseMethod, chosen_tokens, pair_metrics
from alignkit.models.policy import Policy

LossType = Literal["sigmoid", "hinge", "ipo", "robust", "sft"]


class DPO(PairwiseMethod):
    """Direct Preference Optimization (Rafailov et al., 2023)."""

    paper = "2305.18290"
    learning_rates = (5e-5, 1e-6)

    beta: PositiveFloat = 0.1
    """How strongly the policy is held to the reference."""
    loss_type: Annotated[list[LossType], OneOrMore] = Field(["sigmoid"], min_length=1)
    """One loss, or several that are added. `sft` is cross-entropy on the chosen answer."""
    loss_weights: Annotated[list[PositiveFloat], OneOrMore] | None = None
    """One weight for each loss type; by default 1."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of labels taken to be wrong. `sigmoid` smooths by it (cDPO), and `robust` corrects for it."""

    def reference_batches(self, batch: Batch, run: Run) -> list[Batch]:
        return [batch]

    def updates(self, batch: Batch, run: Run) -> Updates:
        yield Update(run.policy, batch.attach(answers, reference=run.reference.logp(batch)), self.objective)

    def objective(self, model: Policy, batch: Batch) -> Terms:
        logp = model.score(batch).logp  # [answers]
        log_ratio = logp - batch["reference"]
        margin = self.beta * batch.margins(log_ratio)  # [pairs]
        losses = {
            "sigmoid": bradley_terry(margin, self.label_smoothing),
            "robust": robust_bradley_terry(margin, self.label_smoothing),
            "hinge": hinge(margin),
            "ipo": ipo(batch.margins(log_ratio / batch.lengths), self.beta),
            "sft": -logp[batch.winners],
        }
        weights = self.loss_weights or [1.0] * len(self.loss_type)
        return pair_metrics(batch, self.beta * log_ratio, logp) | {
            f"{kind}_loss": Loss(losses[kind], pairs, over=chosen_tokens if kind == "sft" else pairs, weight=weight)
            for kind, weight in zip(self.loss_type, weights, strict=True)
        }

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if len(set(self.loss_type)) != len(self.loss_weights or self.loss_type):
            raise ValueError("name each loss_type once, and give loss_weights one number for each.")
        if self.label_smoothing and not {"sigmoid", "robust"} & set(self.loss_type):
            raise ValueError("label_smoothing acts on the `sigmoid` and `robust` losses only. Remove it.")
        return self
