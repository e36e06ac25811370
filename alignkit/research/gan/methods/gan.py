"""What all GANs share: each round, the generator learns from the discriminator, and that from the duels."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from alignkit.config.fields import Location
from alignkit.config.schema import ComponentConfig
from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Terms, tokens
from alignkit.data.selection import ANSWERED, RowNeeds
from alignkit.decoding.decoder import Decoder
from alignkit.decoding.sample import require_on_policy
from alignkit.engine.component import Component, Setup
from alignkit.engine.learner import Update
from alignkit.engine.method import Method, Updates
from alignkit.engine.run import Run
from alignkit.models.policy import Policy
from alignkit.research.gan import health
from alignkit.research.gan.classification import classification
from alignkit.research.gan.components import DiscriminatorSpec, TrainedDiscriminator, gan_context
from alignkit.research.gan.context import GANContext, human

HUMAN_ROWS = RowNeeds((*ANSWERED, "text"), "best", keep_row=True, prompted=True)
ON_POLICY = "the method's gradient is right only for answers drawn from the generator's own distribution"


class GAN(Method):
    learning_rates = (1e-4, 1e-5)
    default_decoder = ComponentConfig.parse({"name": "sample", "max_new_tokens": 64})
    progress_metrics = (*Method.progress_metrics, "discriminator/accuracy")
    reads: ClassVar[Literal["text", "features", "tokens"]] = "text"

    discriminator: Location | None = None
    """The model that the discriminator starts from, such as a run of `discriminator`; by default, the generator."""
    discriminator_learning_rate: PositiveFloat | None = None
    """Its peak rate; by default, that of the method `discriminator`."""
    discriminator_steps: PositiveInt = 1
    """Its steps in a round, each on new answers to the round's prompts."""
    discriminator_warmup_steps: NonNegativeInt = 0
    """First rounds in which the generator learns nothing from the discriminator."""
    sft_coef: NonNegativeFloat = 0.0
    """The weight of cross-entropy on the rows' own answers, in the generator's loss."""

    @property
    def rows(self) -> RowNeeds:
        return HUMAN_ROWS

    @property
    def scores_prefixes(self) -> bool:
        """Whether its discriminator learns to judge unfinished completions too."""
        return False

    @property
    def discriminator_spec(self) -> DiscriminatorSpec:
        """What it needs of its discriminator."""
        return DiscriminatorSpec(self.discriminator, self.discriminator_learning_rate, self.reads, self.scores_prefixes)

    def create_components(self, setup: Setup) -> list[Component]:
        return [*super().create_components(setup), TrainedDiscriminator(setup, self.discriminator_spec)]

    def check_decoder(self, decoder: Decoder) -> None:
        require_on_policy(decoder, ON_POLICY)

    @abstractmethod
    def generator_update(self, duels: Batch, run: Run, gan: GANContext) -> Update: ...

    def discriminator_update(self, duels: Batch, run: Run, gan: GANContext) -> Update:
        return classification(gan.discriminator, self.as_read(duels, gan), self.scores_prefixes, run.seed("cuts"))

    def duels(self, batch: Batch, seed: int, gan: GANContext) -> Batch:
        return gan.duels(batch, seed)

    def as_read(self, batch: Batch, gan: GANContext) -> Batch:
        return gan.as_tokens(batch) if self.reads == "tokens" else gan.as_text(batch)

    def updates(self, batch: Batch, run: Run) -> Updates:
        gan = gan_context(run)
        duels = self.duels(batch, run.seed("duels"), gan)
        health.log_answers(duels, run, gan)
        supervised = [(human(duels), partial(self.supervised, gan))] if self.sft_coef else []
        if run.step.index >= self.discriminator_warmup_steps:
            yield replace(self.generator_update(duels, run, gan), plus=supervised)
        elif supervised:
            yield Update(run.policy, *supervised[0])
        results = []
        for step in range(self.discriminator_steps):
            fresh = self.duels(batch, run.seed("duels", step), gan) if step else duels
            results.append((yield self.discriminator_update(fresh, run, gan)))
        run.step.metrics.setdefault("reward", results[0]["negative"])
        health.watch(run, fmean(result["accuracy"] for result in results))
        yield from self.other_updates(duels, run, gan)

    def other_updates(self, duels: Batch, run: Run, gan: GANContext) -> Updates:
        """For a third player."""
        yield from ()

    def evaluate(self, batch: Batch, run: Run) -> tuple[Batch, Terms]:
        """The discriminator's verdicts on held-out rows."""
        gan = gan_context(run)
        update = self.discriminator_update(self.duels(batch, run.seed("duels"), gan), run, gan)
        result = update.player.measure(update.batch, update.objective)
        return update.batch, {f"discriminator/{name}": replace(term, weight=0.0) for name, term in result.items()}

    def supervised(self, gan: GANContext, model: Policy, batch: Batch) -> Terms:
        return {"sft_loss": Loss(-self.token_logp(gan, model, batch), tokens, weight=self.sft_coef)}

    def token_logp(self, gan: GANContext, model: Policy, batch: Batch) -> Tensor:
        """[tokens]"""
        return model.score(batch).token_logp
