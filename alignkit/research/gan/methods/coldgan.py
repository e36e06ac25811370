from dataclasses import replace
from random import Random

from pydantic import Field, PositiveFloat

from alignkit.config.fields import Decay, Share
from alignkit.config.schema import ComponentConfig
from alignkit.core.batch import Batch
from alignkit.core.groups import Answer
from alignkit.core.hashing import derive_seed
from alignkit.decoding.sample import Sample
from alignkit.engine.learner import Update
from alignkit.engine.run import Run
from alignkit.research.gan.classification import text_logits
from alignkit.research.gan.context import GANContext, generated
from alignkit.research.gan.methods.gan import GAN
from alignkit.research.gan.weighted import mixed, mixture_logp, reinforce, sampler, sampling_logp

#: Earlier rounds of which one duel each is remembered.
MEMORY = 100


class ColdGAN(GAN):
    """ColdGAN (Scialom et al., 2020): explore at a low temperature, and correct by importance weights."""

    paper = "2006.04643"
    default_decoder = ComponentConfig.parse({"name": "sample", "temperature": 0.2, "max_new_tokens": 64})

    nucleus_rate: Decay = 0.0
    """The share of answers that are drawn from the nucleus of the cooled distribution."""
    top_p: float = Field(0.95, gt=0, le=1)
    """That nucleus's share of the probability."""
    max_weight: PositiveFloat = 5.0
    """Importance weights are clipped here."""
    replay_rate: Share = 0.01
    """The share of the discriminator's duels that come from earlier rounds."""

    def nucleus(self, gan: GANContext) -> Sample:
        return sampler(gan).model_copy(update={"top_p": self.top_p if self.nucleus_rate else 1.0})

    def duels(self, batch: Batch, seed: int, gan: GANContext) -> Batch:
        cold = gan.duels(batch, seed)
        other = gan.duels(batch, seed, self.nucleus(gan)) if self.nucleus_rate else cold
        return mixed(cold, other, self.nucleus_rate, derive_seed(seed, "mixture"))

    def generator_update(self, duels: Batch, run: Run, gan: GANContext) -> Update:
        written = generated(duels)
        logp, cold, nucleus = sampling_logp(run.policy, written, Sample(), sampler(gan), self.nucleus(gan))
        weights = (logp - mixture_logp(cold, nucleus, self.nucleus_rate)).exp().clamp(max=self.max_weight)  # [answers]
        rewards = (text_logits(gan.discriminator, gan.as_text(written)) > 0).float()
        run.log({"reward": rewards.mean(), "importance_weight": weights.mean()})
        return reinforce(run.policy, written, (weights * rewards).repeat_interleave(written.lengths))

    def discriminator_update(self, duels: Batch, run: Run, gan: GANContext) -> Update:
        update = super().discriminator_update(duels, run, gan)
        if not (run.step.training and self.replay_rate):
            return update
        memory, groups = run.state.get("replay", []), list(update.batch.groups)
        newest = [list(groups[0].prompt), *(list(answer.tokens) for answer in groups[0].answers)]
        run.state["replay"] = [*memory, newest][-MEMORY:]
        random = Random(run.seed("replay", gan.discriminator.strategy.steps))
        for i, group in enumerate(groups if memory else ()):
            if random.random() < self.replay_rate:
                prompt, real, fake = map(tuple, random.choice(memory))
                groups[i] = replace(group, prompt=prompt, answers=(Answer(real), Answer(fake, score=0)))
        return replace(update, batch=Batch(groups))
