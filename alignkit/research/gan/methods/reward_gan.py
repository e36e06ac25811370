from dataclasses import replace
from random import Random

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from alignkit.config.fields import Share
from alignkit.config.schema import ComponentConfig
from alignkit.core.batch import Batch
from alignkit.core.groups import Answer
from alignkit.core.terms import Loss, Terms, answers, rows
from alignkit.engine.component import Component, Setup
from alignkit.engine.learner import Update
from alignkit.engine.method import Updates
from alignkit.engine.run import Run
from alignkit.methods.rl.rewards import RewardsComponent
from alignkit.models.classifier import Classifier
from alignkit.research.gan.classification import text_logits, verdicts
from alignkit.research.gan.components import REWARD_NETWORK, DiscriminatorSpec
from alignkit.research.gan.context import GANContext, generated, sides
from alignkit.research.gan.methods.chunked_gan import ChunkWriter
from alignkit.research.gan.methods.relaxed import Relaxation


class RewardGAN(ChunkWriter):
    """One pass, a Wasserstein critic and a learnt reward: an adaptation of MolGAN (De Cao and Kipf, 2018)."""

    paper = "1805.11973"
    online = True
    default_decoder = ComponentConfig.parse({"name": "chunked", "chunk_size": None, "max_new_tokens": 64})

    lam: Share = 0.5
    """The critic's share of the generator's loss. The rest is the predicted `reward`, scaled to the critic's size."""
    gradient_penalty: NonNegativeFloat = 10.0
    """The weight of the term that keeps the critic's slope at 1, between the embeddings of a duel's answers."""

    @property
    def discriminator_spec(self) -> DiscriminatorSpec:
        return replace(super().discriminator_spec, reward_network=True)

    def create_components(self, setup: Setup) -> list[Component]:
        return [RewardsComponent(setup), *super().create_components(setup)]

    def prepared(self, duels: Batch, run: Run, gan: GANContext) -> Batch:
        written = generated(duels)
        critic, reward = (
            text_logits(learner, gan.as_tokens(written)).mean().abs().clamp(min=1e-3)
            for learner in (gan.discriminator, run.learners[REWARD_NETWORK])
        )
        return written.attach(rows, scale=(critic / reward).expand(len(written)))

    def generator_terms(self, discriminator: Classifier, relaxation: Relaxation, run: Run) -> Terms:
        def output(model: Classifier) -> Tensor:
            return model.head(model.features(relaxation.batch, relaxation.embeddings(model)))[:, 0]

        predicted = relaxation.batch["scale"] * run.learners[REWARD_NETWORK].network(output)
        return {
            "generator_loss": Loss(-output(discriminator), answers, weight=self.lam),
            "reward_loss": Loss(-predicted, answers, weight=1 - self.lam),
        }

    def discriminator_update(self, duels: Batch, run: Run, gan: GANContext) -> Update:
        shares = torch.tensor([Random(seed).random() for seed in duels["seed"].tolist()])
        return Update(gan.discriminator, gan.as_tokens(duels).attach(rows, share=shares), self.critic_objective)

    def critic_objective(self, model: Classifier, batch: Batch) -> Terms:
        logits = model.reward(batch)
        real, fake = sides(logits)
        return {
            "critic_loss": Loss(fake - real, rows),
            "gradient_penalty": Loss((self.slopes(model, batch) - 1).square(), rows, weight=self.gradient_penalty),
            **verdicts(batch, logits, relative=True),
        }

    def slopes(self, model: Classifier, batch: Batch) -> Tensor:
        """At a point between each duel's answers, of which the shorter repeats its last token. [rows]"""
        points, groups = [], []
        for group, share in zip(batch.groups, batch["share"], strict=True):
            size = max(len(answer.tokens) for answer in group.answers)
            real, fake = (a.tokens + a.tokens[-1:] * (size - len(a.tokens)) for a in group.answers)
            start, end = model.embed(torch.tensor([fake, real], device=batch.device)).float()
            points.append(torch.lerp(start, end, share))
            groups.append(replace(group, answers=(Answer(real),)))
        slopes = model.input_gradients(Batch(groups), torch.cat(points)).split(list(map(len, points)))
        return torch.stack([(own.square().sum() + 1e-12).sqrt() for own in slopes])

    def other_updates(self, duels: Batch, run: Run, gan: GANContext) -> Updates:
        """The reward net learns the `reward` of both sides."""
        assert run.rollouts is not None
        samples = [gan.sample(group, answer) for group in duels.groups for answer in group.answers]
        rewards = run.rollouts.rewards(samples, run.step.index, run.state.get("reward_scales")).total
        run.log({"reward": sides(rewards)[1].mean()})
        yield Update(
            run.learners[REWARD_NETWORK], gan.as_tokens(duels).attach(answers, reward=rewards), self.regression
        )

    def regression(self, model: Classifier, batch: Batch) -> Terms:
        return {"loss": Loss((model.reward(batch) - batch["reward"]).square(), answers)}
