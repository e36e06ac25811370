from functools import partial
from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from alignkit.config.fields import Location, Share
from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Term, Terms, tokens
from alignkit.data.selection import ANSWERED, RowNeeds
from alignkit.engine.component import Component, Setup
from alignkit.engine.learner import Update
from alignkit.engine.method import Updates
from alignkit.engine.run import Run
from alignkit.losses import policy as losses
from alignkit.methods.rl.critic import SeparateCritic, ValueHeadCritic, state_values
from alignkit.methods.rl.online import OnlineMethod
from alignkit.models.policy import Policy


class PPO(OnlineMethod):
    """Proximal Policy Optimization (Schulman et al., 2017) with a KL penalty on each token (Ziegler et al., 2019)."""

    paper = "1909.08593"
    learning_rates = (3e-4, 3e-6)

    kl_coef: NonNegativeFloat = 0.15
    """The penalty for each nat of KL from the starting model; with `adap_kl_ctrl`, its first value."""
    adap_kl_ctrl: bool = False
    """Steer the penalty, so that an answer's KL tends to `target`."""
    target: PositiveFloat = 6.0
    """The KL that `adap_kl_ctrl` aims at, in nats an answer."""
    horizon: PositiveInt = 10_000
    """Episodes over which `adap_kl_ctrl` changes the penalty by a fifth at most."""
    num_generations: PositiveInt = 1
    """Answers sampled for each prompt."""
    num_ppo_epochs: PositiveInt = 2
    """Passes over each round's answers."""
    num_mini_batches: PositiveInt = 1
    """Optimizer steps in each pass."""
    target_kl: PositiveFloat | None = None
    """Skip a round's remaining steps once the policy is this many nats a token from the one that sampled.
    It costs a forward pass before each step."""
    cliprange: PositiveFloat = 0.2
    """How far the probability ratio may move from 1 with any gain."""
    cliprange_value: PositiveFloat = 0.2
    """The same for the critic's values."""
    vf_coef: NonNegativeFloat = 0.1
    """The weight of the critic's loss."""
    gamma: Share = 1.0
    """The discount for each token."""
    lam: Share = 0.95
    """GAE's lambda."""
    whiten_rewards: bool = False
    """Scale the tokens' rewards to unit variance, keeping their mean."""
    whiten_advantages: bool = True
    """Shift and scale the round's advantages to mean 0 and variance 1."""
    critic: Literal["head", "adapter"] | None = None
    """A head on the policy's hidden states (the default), or an adapter of its own on the same base weights."""
    value_model: Location | None = None
    """A reward model from which the critic starts, as an adapter of its own."""
    sft_coef: NonNegativeFloat = 0.0
    """The weight of cross-entropy on the rows' own answers, which the rows must then have."""

    @property
    def rows(self) -> RowNeeds:
        return RowNeeds(ANSWERED, "best", keep_row=True, prompted=True) if self.sft_coef else super().rows

    def create_components(self, setup: Setup) -> list[Component]:
        components = super().create_components(setup)
        if self.critic == "adapter" or self.value_model is not None:
            return [*components, SeparateCritic(setup, self.value_model)]
        return [*components, ValueHeadCritic()]

    def updates(self, batch: Batch, run: Run) -> Updates:
        episodes = run.sample(batch, self.num_generations)
        old = run.policy.measure(episodes, partial(self.estimates, run.temperature))
        episodes = self.with_reference(episodes, run, old["logp"].values)
        if run.step.stop_reason:
            return
        episodes = self.with_advantages(episodes, run, old["value"].values)
        run.log({"policy/entropy_avg": old["entropy"].values.mean()})

        for epoch in range(self.num_ppo_epochs):
            for indices in episodes.shuffled_parts(self.num_mini_batches, run.seed("minibatches", epoch)):
                part = episodes.select(indices)
                if self.target_kl and self.drift(part, run) > self.target_kl:
                    return
                demonstrations = batch.select([i // self.num_generations for i in indices])
                supervised = [(demonstrations, self.supervised)] if self.sft_coef else []
                yield Update(run.policy, part, partial(self.objective, run.temperature), supervised)

    def drift(self, episodes: Batch, run: Run) -> float:
        """The KL from the policy that sampled, in nats a token."""
        return float(losses.kl_estimate(self.current_logp(episodes, run) - episodes["old_logp"]).mean())

    def estimates(self, temperature: float, model: Policy, batch: Batch) -> Terms:
        scores = model.score(batch, temperature=temperature, entropy=True)
        values = {"logp": scores.token_logp, "value": state_values(model, scores), "entropy": scores.entropy}
        return {name: Term(value, tokens) for name, value in values.items()}

    def with_advantages(self, episodes: Batch, run: Run, values: Tensor) -> Batch:
        kl_coef = run.state.get("kl_coef", self.kl_coef)
        kl, scores = episodes["old_logp"] - episodes["reference_logp"], self.scores(episodes)
        rewards = (-kl_coef * kl).index_add(0, episodes.lengths.cumsum(0) - 1, scores)  # [tokens]
        run.log({"objective/scores": scores.mean(), "objective/rlhf_reward": episodes.sum(rewards).mean()})
        if self.whiten_rewards:
            rewards = losses.whiten(rewards, keep_mean=True)
        advantages = losses.generalized_advantages(rewards, values, episodes.lengths, self.gamma, self.lam)
        returns = advantages + values
        run.log({"objective/kl_coef": kl_coef, "val/explained_variance": losses.explained_variance(values, returns)})
        if self.whiten_advantages:
            advantages = losses.whiten(advantages)
        if self.adap_kl_ctrl:
            mean_kl, share = float(episodes.sum(kl).mean()), len(episodes) / self.horizon
            run.state["kl_coef"] = losses.adapted_kl_coefficient(kl_coef, mean_kl, self.target, share)
        return episodes.attach(tokens, advantages=advantages, returns=returns, old_values=values)

    def objective(self, temperature: float, model: Policy, batch: Batch) -> Terms:
        scores = model.score(batch, temperature=temperature)
        log_ratio = scores.token_logp - batch["old_logp"]  # [tokens]
        policy_loss, clipped = losses.clipped_surrogate(log_ratio, batch["advantages"], self.cliprange, self.cliprange)
        value_loss, value_clipped = losses.clipped_value_loss(
            state_values(model, scores), batch["old_values"], batch["returns"], self.cliprange_value
        )
        return {
            "loss/policy_avg": Loss(policy_loss, tokens),
            "loss/value_avg": Loss(value_loss, tokens, weight=self.vf_coef),
            "policy/clipfrac_avg": Term(clipped, tokens),
            "policy/approxkl_avg": Term(losses.kl_estimate(log_ratio), tokens),
            "val/clipfrac_avg": Term(value_clipped, tokens),
            "val/ratio": Term(log_ratio.exp(), tokens),
        }

    def supervised(self, model: Policy, batch: Batch) -> Terms:
        return {"loss/sft_avg": Loss(-model.score(batch).token_logp, tokens, weight=self.sft_coef)}

    @model_validator(mode="after")
    def _options_take_effect(self) -> Self:
        if not self.adap_kl_ctrl and any(
            getattr(self, k) != PPO.model_fields[k].default for k in ("target", "horizon")
        ):
            raise ValueError("`target` and `horizon` steer an adaptive penalty. Set adap_kl_ctrl, or remove them.")
        if self.critic == "head" and self.value_model:
            raise ValueError("a `value_model` becomes an adapter of its own. Remove `critic: head`.")
        return self
