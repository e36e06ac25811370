"""Direct Preference Optimization (DPO), with the variants that differ from it only in the loss."""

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
    """Direct Preference Optimization (Rafailov et al., 2023).

    A completion's implicit reward is `r = beta * log(pi / pi_ref)`, and a pair's loss is by default
    `-log sigmoid(r_chosen - r_rejected)`.
    """

    paper = "2305.18290"
    learning_rates = (5e-5, 1e-6)

    beta: PositiveFloat = 0.1
    """The strength of the KL constraint: a higher beta keeps the policy closer to the reference model."""
    loss_type: Annotated[list[LossType], OneOrMore] = Field(["sigmoid"], min_length=1)
    """One loss, or a list of losses that are added. `sft` is cross-entropy on the chosen completion."""
    loss_weights: Annotated[list[PositiveFloat], OneOrMore] | None = None
    """One weight for each entry of `loss_type`. By default every weight is 1."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of labels that are assumed to be wrong. `sigmoid` smooths the labels by it (conservative DPO, cDPO),
    and `robust` corrects for it (Robust DPO)."""

    def reference_batches(self, batch: Batch, run: Run) -> list[Batch]:
        """The reference model scores the batch's own completions."""
        return [batch]

    def updates(self, batch: Batch, run: Run) -> Updates:
        """Look up the reference model's log-probabilities, and make one optimizer step."""
        reference_logp = run.reference.logp(batch)  # [completions]
        batch = batch.attach(answers, reference_logp=reference_logp)
        yield Update(run.policy, batch, self.objective)

    def objective(self, model: Policy, batch: Batch) -> Terms:
        """Compute each loss of `loss_type` for each pair of a micro-batch."""
        # log pi(y | x), summed over the completion's tokens
        logp = model.score(batch).logp  # [completions]
        # log(pi(y | x) / pi_ref(y | x))
        log_ratio = logp - batch["reference_logp"]  # [completions]
        # r_chosen - r_rejected = beta * (log_ratio_chosen - log_ratio_rejected)
        margin = self.beta * batch.margins(log_ratio)  # [pairs]

        terms = pair_metrics(batch, reward=self.beta * log_ratio, logp=logp)
        weights = self.loss_weights or [1.0] * len(self.loss_type)
        for loss_type, weight in zip(self.loss_type, weights, strict=True):
            mean_over = pairs
            match loss_type:
                case "sigmoid":
                    loss = bradley_terry(margin, self.label_smoothing)
                case "robust":
                    loss = robust_bradley_terry(margin, self.label_smoothing)
                case "hinge":
                    loss = hinge(margin)
                case "ipo":
                    mean_log_ratio = log_ratio / batch.lengths  # per token, as in TRL
                    loss = ipo(batch.margins(mean_log_ratio), self.beta)
                case "sft":
                    loss = -logp[batch.winners]
                    mean_over = chosen_tokens
            terms[f"{loss_type}_loss"] = Loss(loss, pairs, over=mean_over, weight=weight)
        return terms

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        loss_types = set(self.loss_type)
        num_weights = len(self.loss_weights or self.loss_type)
        if len(loss_types) != num_weights:
            raise ValueError("name each loss_type once, and give loss_weights one number for each.")
        if self.label_smoothing and loss_types.isdisjoint({"sigmoid", "robust"}):
            raise ValueError("label_smoothing acts on the `sigmoid` and `robust` losses only. Remove it.")
        return self
