from pydantic import Field, NonNegativeFloat, PositiveFloat

from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Terms, pairs
from alignkit.engine.learner import Update
from alignkit.engine.method import Updates
from alignkit.engine.run import Run
from alignkit.losses.preference import bradley_terry
from alignkit.methods.preference.pairwise import PairwiseMethod, pair_metrics
from alignkit.models.policy import Policy


class SimPO(PairwiseMethod):
    """Simple Preference Optimization (Meng et al., 2024): the reward is the mean log-probability."""

    paper = "2405.14734"
    learning_rates = (5e-5, 1e-6)

    beta: PositiveFloat = 2.0
    """Scales the reward."""
    simpo_gamma: NonNegativeFloat = 0.5
    """The margin by which the chosen answer's reward should lead."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of labels taken to be wrong."""

    def updates(self, batch: Batch, run: Run) -> Updates:
        yield Update(run.policy, batch, self.objective)

    def objective(self, model: Policy, batch: Batch) -> Terms:
        logp = model.score(batch).mean_logp  # [answers]
        reward = self.beta * logp
        loss = bradley_terry(batch.margins(reward) - self.simpo_gamma, self.label_smoothing)  # [pairs]
        return {"loss": Loss(loss, pairs)} | pair_metrics(batch, reward, logp)
