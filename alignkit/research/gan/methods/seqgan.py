from collections.abc import Callable
from dataclasses import replace

import torch
from pydantic import PositiveInt
from torch import Tensor

from alignkit.config.fields import Decay
from alignkit.core.batch import Batch
from alignkit.engine.learner import Update
from alignkit.engine.method import Updates
from alignkit.engine.run import Run
from alignkit.research.gan.classification import text_logits
from alignkit.research.gan.components import ROLLOUT_POLICY, DiscriminatorSpec
from alignkit.research.gan.context import GANContext, generated
from alignkit.research.gan.methods.gan import GAN
from alignkit.research.gan.weighted import reinforce, sampler


class SeqGAN(GAN):
    """SeqGAN (Yu et al., 2017): a token's reward is the mean D of answers that go on from it."""

    paper = "1609.05473"

    num_rollouts: PositiveInt = 16
    """Completions of each prefix. A round writes this many answers for every generated token."""
    rollout_lag: Decay = 0.8
    """The share of its weights that the copy which writes them keeps each round; at 0 the generator writes them."""
    baseline: bool = True
    """Subtract the mean reward of the round's other answers. That lowers the variance, and adds no bias."""

    @property
    def discriminator_spec(self) -> DiscriminatorSpec:
        return replace(super().discriminator_spec, rollout_policy=self.rollout_lag > 0)

    def reward(self, duels: Batch, gan: GANContext) -> Callable[[Batch], Tensor]:
        """Of whole answers."""
        return lambda written: text_logits(gan.discriminator, gan.as_text(written)).sigmoid()

    def generator_update(self, duels: Batch, run: Run, gan: GANContext) -> Update:
        written, reward = generated(duels), self.reward(duels, gan)
        final, ends = reward(written), written.lengths.cumsum(0) - 1  # [answers]
        values = final.repeat_interleave(written.lengths)  # [tokens]
        starts = [(g, a.tokens[:t]) for g in written.groups for a in g.answers for t in range(1, len(a.tokens))]
        if starts:
            repeated = [start for start in starts for _ in range(self.num_rollouts)]
            rollouts = gan.completed(run.learners.get(ROLLOUT_POLICY, run.policy), repeated, run.seed("rollouts"))
            values[~torch.isin(torch.arange(len(values)), ends)] = reward(rollouts).view(len(starts), -1).mean(1)
        if self.baseline and len(final) > 1:
            values -= ((final.sum() - final) / (len(final) - 1)).repeat_interleave(written.lengths)
        run.log({"reward": final.mean()})
        return reinforce(run.policy, written, values, sampler(gan).temperature)

    def other_updates(self, duels: Batch, run: Run, gan: GANContext) -> Updates:
        if self.rollout_lag:
            run.learners[ROLLOUT_POLICY].follow(run.policy, 1 - self.rollout_lag)
        yield from ()
