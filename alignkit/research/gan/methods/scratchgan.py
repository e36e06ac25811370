import torch

from alignkit.config.fields import Decay, Share
from alignkit.core.batch import Batch
from alignkit.core.terms import tokens
from alignkit.engine.learner import Update
from alignkit.engine.run import Run
from alignkit.losses.policy import generalized_advantages
from alignkit.research.gan.classification import prefix_logits
from alignkit.research.gan.context import GANContext, generated
from alignkit.research.gan.methods.gan import GAN
from alignkit.research.gan.weighted import reinforce, sampler


class ScratchGAN(GAN):
    """ScratchGAN (de Masson d'Autume et al., 2019): a reward for every prefix, and so no rollouts and no warm-up."""

    paper = "1905.09922"
    reads = "tokens"

    gamma: Share = 0.23
    """The discount for each token."""
    baseline_decay: Decay = 0.08
    """The share of itself that the running mean of returns keeps each round."""

    @property
    def scores_prefixes(self) -> bool:
        return True

    def generator_update(self, duels: Batch, run: Run, gan: GANContext) -> Update:
        written = generated(duels)
        logits = gan.discriminator.compute(gan.as_tokens(written), prefix_logits, per=tokens)
        rewards = 2 * logits.sigmoid() - 1  # [tokens]
        returns = generalized_advantages(rewards, torch.zeros_like(rewards), written.lengths, self.gamma, lam=1)
        baseline = run.state.get("baseline", 0.0)
        run.state["baseline"] = self.baseline_decay * baseline + (1 - self.baseline_decay) * float(returns.mean())
        run.log({"reward": rewards.mean()})
        return reinforce(run.policy, written, returns - baseline, sampler(gan).temperature)
