from functools import partial

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Term, Terms, answers, tokens
from alignkit.engine.learner import Update
from alignkit.engine.method import Updates
from alignkit.engine.run import Run
from alignkit.losses.policy import clipped_surrogate, leave_one_out
from alignkit.methods.rl.online import OnlineMethod
from alignkit.models.policy import Policy


class RLOO(OnlineMethod):
    """REINFORCE Leave-One-Out (Ahmadian et al., 2024): a whole answer is one action."""

    paper = "2402.14740"
    learning_rates = (1e-4, 1e-6)

    num_generations: int = Field(2, ge=2)
    """Answers sampled for each prompt."""
    beta: NonNegativeFloat = 0.05
    """The penalty for each nat of KL from the starting model."""
    num_iterations: PositiveInt = 1
    """Optimizer steps on each round's answers."""
    epsilon: PositiveFloat = 0.2
    """How far an answer's probability ratio may move from 1 with any gain."""
    normalize_advantages: bool = False
    """Scale the round's advantages to unit variance."""

    def updates(self, batch: Batch, run: Run) -> Updates:
        episodes = run.sample(batch, self.num_generations)
        episodes = self.with_reference(episodes, run, self.current_logp(episodes, run))
        if run.step.stop_reason:
            return
        rewards = self.scores(episodes) - self.beta * episodes.sum(episodes["old_logp"] - episodes["reference_logp"])
        advantages = leave_one_out(rewards.view(-1, self.num_generations)).flatten()
        if self.normalize_advantages:
            advantages = advantages / (advantages.std() + 1e-4)
        for _ in range(self.num_iterations):
            yield Update(
                run.policy, episodes.attach(answers, advantages=advantages), partial(self.objective, run.temperature)
            )

    def objective(self, temperature: float, model: Policy, batch: Batch) -> Terms:
        scores = model.score(batch, temperature=temperature, entropy=True)
        log_ratio = batch.sum(scores.token_logp - batch["old_logp"])  # [answers]
        loss, clipped = clipped_surrogate(log_ratio, batch["advantages"], self.epsilon, self.epsilon)
        return {
            "loss": Loss(loss, answers),
            "entropy": Term(scores.entropy, tokens),
            "clip_ratio/region_mean": Term(clipped, answers),
        }
