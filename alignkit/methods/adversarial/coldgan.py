from dataclasses import replace
from random import Random

from pydantic import Field, PositiveFloat

from alignkit.config.fields import Decay, Share
from alignkit.config.schema import Named
from alignkit.core.batch import Batch
from alignkit.core.groups import Answer
from alignkit.core.hashing import derive_seed
from alignkit.decoding.sample import Sample
from alignkit.engine.arena import Arena, generated
from alignkit.engine.player import Update
from alignkit.engine.run import Run
from alignkit.methods.adversarial.gan import GAN
from alignkit.methods.adversarial.verdicts import text_logits
from alignkit.methods.adversarial.weighted import mixed, mixture_logp, reinforce, sampler, sampling_logp

#: Earlier rounds of which one duel each is remembered.
MEMORY = 100


class ColdGAN(GAN):
    """ColdGAN (Scialom et al., 2020): explore at a low temperature, and correct by importance weights."""

    paper = "2006.04643"
    default_decoder = Named.parse({"name": "sample", "temperature": 0.2, "max_new_tokens": 64})

    nucleus_rate: Decay = 0.0
    """The share of answers that are drawn from the nucleus of the cooled distribution."""
    top_p: float = Field(0.95, gt=0, le=1)
    """That nucleus's share of the probability."""
    max_weight: PositiveFloat = 5.0
    """Importance weights are clipped here."""
    replay_rate: Share = 0.01
    """The share of the discriminator's duels that come from earlier rounds."""

    def nucleus(self, arena: Arena) -> Sample:
        return sampler(arena).model_copy(update={"top_p": self.top_p if self.nucleus_rate else 1.0})

    def duels(self, batch: Batch, seed: int, arena: Arena) -> Batch:
        cold = arena.duels(batch, seed)
        other = arena.duels(batch, seed, self.nucleus(arena)) if self.nucleus_rate else cold
        return mixed(cold, other, self.nucleus_rate, derive_seed(seed, "mixture"))

    def generator_update(self, duels: Batch, run: Run, arena: Arena) -> Update:
        written = generated(duels)
        logp, cold, nucleus = sampling_logp(run.policy, written, Sample(), sampler(arena), self.nucleus(arena))
        weights = (logp - mixture_logp(cold, nucleus, self.nucleus_rate)).exp().clamp(max=self.max_weight)  # [answers]
        rewards = (text_logits(arena.discriminator, arena.as_text(written)) > 0).float()
        run.log({"reward": rewards.mean(), "importance_weight": weights.mean()})
        return reinforce(run.policy, written, (weights * rewards).repeat_interleave(written.lengths))

    def discriminator_update(self, duels: Batch, run: Run, arena: Arena) -> Update:
        update = super().discriminator_update(duels, run, arena)
        if not (run.round.training and self.replay_rate):
            return update
        memory, groups = run.state.get("replay", []), list(update.batch.groups)
        newest = [list(groups[0].prompt), *(list(answer.tokens) for answer in groups[0].answers)]
        run.state["replay"] = [*memory, newest][-MEMORY:]
        random = Random(run.seed("replay", arena.discriminator.backend.steps))
        for i, group in enumerate(groups if memory else ()):
            if random.random() < self.replay_rate:
                prompt, real, fake = map(tuple, random.choice(memory))
                groups[i] = replace(group, prompt=prompt, answers=(Answer(real), Answer(fake, score=0)))
        return replace(update, batch=Batch(groups))
