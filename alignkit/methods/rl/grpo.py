"""Group Relative Policy Optimization (GRPO)."""

from functools import partial
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Term, Terms, answers, tokens
from alignkit.engine.learner import Update
from alignkit.engine.method import Updates
from alignkit.engine.run import Run
from alignkit.losses.policy import clipped_surrogate, is_clipped, kl_estimate
from alignkit.methods.rl.online import policy_logp
from alignkit.methods.rl.policy_gradient import KL_METRIC, PolicyGradientMethod, completion_kl
from alignkit.models.policy import Policy


class GRPO(PolicyGradientMethod):
    """Group Relative Policy Optimization (Shao et al., 2024): a prompt's other completions replace the critic.

    A completion's advantage is `(reward - mean) / std` within its group, the completions of the same prompt. Each of
    its tokens gets PPO's clipped loss with that advantage, plus `beta` times the KL from the reference model.
    """

    paper = "2402.03300"
    learning_rates = (1e-4, 1e-6)

    num_generations: int = Field(8, ge=2)
    """The group size: the number of completions that are sampled for each prompt."""
    beta: NonNegativeFloat = 0.0
    """The KL coefficient: the weight of each token's KL from the reference model in the loss."""
    num_iterations: PositiveInt = 1
    """The number of optimizer steps on each step's completions."""
    epsilon: PositiveFloat = 0.2
    """The clip range: the probability ratio is clipped to [1 - epsilon, 1 + epsilon]."""
    epsilon_high: PositiveFloat | None = None
    """The upper clip range, if it differs from `epsilon` (DAPO's clip-higher)."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divide the advantages by the standard deviation of the rewards in their group, by that in the step's whole
    batch, or by nothing."""
    loss_type: Literal["dapo", "grpo"] = "dapo"
    """`dapo` averages the loss over all tokens of the step. `grpo` averages it over each completion's tokens, and
    then over the completions."""

    @property
    def needs_reference(self) -> bool:
        """Only the KL term and the KL limit use the reference model."""
        return self.beta > 0 or self.max_kl is not None

    @property
    def _needs_old_logp_beforehand(self) -> bool:
        """Whether log pi_old takes a forward pass of its own. Otherwise the one optimizer step's pass gives it."""
        if self.num_iterations > 1 or self.max_kl is not None:
            return True
        # A subclass's estimator may put the KL into the advantages.
        has_own_estimator = type(self).compute_advantages is not GRPO.compute_advantages
        return self.needs_reference and has_own_estimator

    def updates(self, batch: Batch, run: Run) -> Updates:
        """Sample a group for each prompt, compute the advantages, and make `num_iterations` optimizer steps."""
        rollouts = run.sample(batch, self.num_generations)
        if self._needs_old_logp_beforehand:
            rollouts = rollouts.attach(tokens, old_logp=policy_logp(rollouts, run))
        if self.needs_reference:
            rollouts = self._compare_with_reference(rollouts, run)
        if run.step.stop_reason:
            return

        rewards = self._scores(rollouts)  # [completions]
        grouped_rewards = rewards.view(-1, self.num_generations)  # [prompts, num_generations]
        has_zero_std = (grouped_rewards == grouped_rewards[:, :1]).all(dim=1)  # [prompts]
        run.log({"frac_reward_zero_std": has_zero_std.float().mean()})

        advantages = self.compute_advantages(rewards, rollouts, run)  # [completions]
        self._require_same_shape("compute_advantages", advantages, rewards)
        rollouts = rollouts.attach(answers, advantages=advantages)

        for _ in range(self.num_iterations):
            yield Update(run.policy, rollouts, partial(self.objective, temperature=run.temperature))

    def compute_advantages(self, rewards: Tensor, batch: Batch, run: Run) -> Tensor:
        """Compute each completion's advantage relative to its group. Override this for another estimator.

        Args:
            rewards: The reward of each completion. Those of one prompt are adjacent. [completions]
            batch: All completions of the step.
            run: The run, for its `state` and its `log`.

        Returns:
            The advantage of each completion. [completions]
        """
        grouped_rewards = rewards.view(-1, self.num_generations)  # [prompts, num_generations]
        # A = (r - mean(r)) / (std(r) + 1e-4)
        advantages = grouped_rewards - grouped_rewards.mean(dim=1, keepdim=True)
        if self.scale_rewards == "group":
            advantages = advantages / (grouped_rewards.std(dim=1, keepdim=True) + 1e-4)
        elif self.scale_rewards == "batch":
            advantages = advantages / (grouped_rewards.std() + 1e-4)
        return advantages.flatten()

    def policy_loss(self, log_ratio: Tensor, advantages: Tensor, batch: Batch) -> Tensor:
        """Compute the clipped loss of each token. Override this for another policy loss.

        The KL term is added to the result, which is then averaged as `loss_type` says.

        Args:
            log_ratio: log(pi / pi_old) of each token, with its gradient. [tokens]
            advantages: The advantage of each token's completion. [tokens]
            batch: The micro-batch. Its field `old_logp` holds log pi_old.

        Returns:
            The loss of each token. [tokens]
        """
        return clipped_surrogate(log_ratio, advantages, self.epsilon, self.epsilon_high)

    def objective(self, model: Policy, batch: Batch, temperature: float) -> Terms:
        """Compute the policy loss plus the KL term on a micro-batch."""
        scores = model.score(batch, temperature=temperature, entropy=True)
        logp = scores.token_logp  # [tokens]
        kl_metric = {}
        if "old_logp" not in batch.fields:
            # There is one optimizer step, so this is still the policy that sampled.
            batch = batch.attach(tokens, old_logp=logp.detach())
            if self.needs_reference:
                kl_metric[KL_METRIC] = Term(completion_kl(batch), answers)
        log_ratio = logp - batch["old_logp"]  # [tokens]
        advantages = batch.spread(batch["advantages"])  # [tokens]

        token_loss = self.policy_loss(log_ratio, advantages, batch)  # [tokens]
        self._require_same_shape("policy_loss", token_loss, log_ratio)
        if self.beta > 0:
            kl = kl_estimate(batch["reference_logp"] - logp)  # [tokens]
            # Weighted by the probability ratio, the estimate has the gradient of the true KL.
            token_loss = token_loss + self.beta * kl * log_ratio.exp()

        if self.loss_type == "dapo":
            loss = Loss(token_loss, tokens)
        else:
            completion_loss = batch.sum(token_loss) / batch.lengths  # [completions]
            loss = Loss(completion_loss, answers)
        clipped = is_clipped(log_ratio, advantages, self.epsilon, self.epsilon_high)
        return {
            "loss": loss,
            "entropy": Term(scores.entropy, tokens),
            "clip_ratio/region_mean": Term(clipped, tokens),
            **kl_metric,
        }
