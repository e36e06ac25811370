from functools import partial
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Term, Terms, answers, tokens
from alignkit.engine.learner import Update
from alignkit.engine.method import Updates
from alignkit.engine.run import Run
from alignkit.losses.policy import clipped_surrogate, kl_estimate
from alignkit.methods.rl.online import OnlineMethod
from alignkit.models.policy import Policy


class GRPO(OnlineMethod):
    """Group Relative Policy Optimization (Shao et al., 2024): a prompt's other answers take the critic's place."""

    paper = "2402.03300"
    learning_rates = (1e-4, 1e-6)

    num_generations: int = Field(8, ge=2)
    """Answers sampled for each prompt."""
    beta: NonNegativeFloat = 0.0
    """The weight of each token's KL from the starting model."""
    num_iterations: PositiveInt = 1
    """Optimizer steps on each round's answers."""
    epsilon: PositiveFloat = 0.2
    """How far the probability ratio may move from 1 with any gain."""
    epsilon_high: PositiveFloat | None = None
    """The same upwards, if it differs."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divide advantages by the rewards' standard deviation in their group, in the round, or not at all."""
    loss_type: Literal["dapo", "grpo"] = "dapo"
    """Average over all tokens of the round, or over each answer first."""

    @property
    def needs_reference(self) -> bool:
        return bool(self.beta or self.max_kl)

    def updates(self, batch: Batch, run: Run) -> Updates:
        episodes = run.sample(batch, self.num_generations)
        if self.beta or self.max_kl:
            episodes = self.with_reference(episodes, run, self.current_logp(episodes, run))
        elif self.num_iterations > 1:
            episodes = episodes.attach(tokens, old_logp=self.current_logp(episodes, run))
        if run.step.stop_reason:
            return
        rewards = self.scores(episodes).view(-1, self.num_generations)
        advantages = rewards - rewards.mean(1, keepdim=True)
        if self.scale_rewards != "none":
            advantages = advantages / (rewards.std(1 if self.scale_rewards == "group" else None, keepdim=True) + 1e-4)
        run.log({"frac_reward_zero_std": (rewards == rewards[:, :1]).all(1).float().mean()})
        episodes = episodes.attach(answers, advantages=advantages.flatten())
        for _ in range(self.num_iterations):
            yield Update(run.policy, episodes, partial(self.objective, run.temperature))

    def objective(self, temperature: float, model: Policy, batch: Batch) -> Terms:
        scores = model.score(batch, temperature=temperature, entropy=True)
        logp = scores.token_logp  # [tokens]
        log_ratio = logp - (batch["old_logp"] if "old_logp" in batch.fields else logp.detach())
        advantages = batch["advantages"].repeat_interleave(batch.lengths)
        loss, clipped = clipped_surrogate(log_ratio, advantages, self.epsilon, self.epsilon_high or self.epsilon)
        if self.beta:
            # Weighted by the ratio, the estimate has the true KL's gradient.
            loss = loss + self.beta * kl_estimate(batch["reference_logp"] - logp) * log_ratio.exp()
        return {
            "loss": Loss(loss, tokens) if self.loss_type == "dapo" else Loss(batch.sum(loss) / batch.lengths, answers),
            "entropy": Term(scores.entropy, tokens),
            "clip_ratio/region_mean": Term(clipped, tokens),
        }
