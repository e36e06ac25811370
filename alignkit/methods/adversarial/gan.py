"""What all GANs share: each round, the generator learns from the discriminator, and that from the duels."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from alignkit.config.fields import Location
from alignkit.config.schema import Named
from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Terms, tokens
from alignkit.data.selection import ANSWERED, RowNeeds
from alignkit.decoding.decoder import Decoder
from alignkit.decoding.sample import require_on_policy
from alignkit.engine.arena import Arena, human
from alignkit.engine.method import Method, Rival, Updates
from alignkit.engine.player import Update
from alignkit.engine.run import Run
from alignkit.methods.adversarial import health
from alignkit.methods.adversarial.verdicts import classification
from alignkit.models.policy import Policy

HUMAN_ROWS = RowNeeds((*ANSWERED, "text"), "best", keep_row=True, prompted=True)
ON_POLICY = "the method's gradient is right only for answers drawn from the generator's own distribution"


class GAN(Method):
    learning_rates = (1e-4, 1e-5)
    default_decoder = Named.parse({"name": "sample", "max_new_tokens": 64})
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
    def needed_rival(self) -> Rival:
        return Rival(self.discriminator, self.discriminator_learning_rate, self.reads)

    def check(self, decoder: Decoder) -> None:
        require_on_policy(decoder, ON_POLICY)

    @abstractmethod
    def generator_update(self, duels: Batch, run: Run, arena: Arena) -> Update: ...

    def discriminator_update(self, duels: Batch, run: Run, arena: Arena) -> Update:
        return classification(arena.discriminator, self.as_read(duels, arena), self.scores_prefixes, run.seed("cuts"))

    def duels(self, batch: Batch, seed: int, arena: Arena) -> Batch:
        return arena.duels(batch, seed)

    def as_read(self, batch: Batch, arena: Arena) -> Batch:
        return arena.as_tokens(batch) if self.reads == "tokens" else arena.as_text(batch)

    def updates(self, batch: Batch, run: Run) -> Updates:
        arena = run.arena
        assert arena is not None
        duels = self.duels(batch, run.seed("duels"), arena)
        health.log_answers(duels, run, arena)
        supervised = [(human(duels), partial(self.supervised, arena))] if self.sft_coef else []
        if run.round.step >= self.discriminator_warmup_steps:
            yield replace(self.generator_update(duels, run, arena), plus=supervised)
        elif supervised:
            yield Update(run.policy, *supervised[0])
        results = []
        for step in range(self.discriminator_steps):
            fresh = self.duels(batch, run.seed("duels", step), arena) if step else duels
            results.append((yield self.discriminator_update(fresh, run, arena)))
        run.round.metrics.setdefault("reward", results[0]["negative"])
        health.watch(run, fmean(result["accuracy"] for result in results))
        yield from self.other_updates(duels, run, arena)

    def other_updates(self, duels: Batch, run: Run, arena: Arena) -> Updates:
        """For a third player."""
        yield from ()

    def evaluate(self, batch: Batch, run: Run) -> tuple[Batch, Terms]:
        """The discriminator's verdicts on held-out rows."""
        arena = run.arena
        assert arena is not None
        update = self.discriminator_update(self.duels(batch, run.seed("duels"), arena), run, arena)
        result = update.player.measure(update.batch, update.objective)
        return update.batch, {f"discriminator/{name}": replace(term, weight=0.0) for name, term in result.items()}

    def supervised(self, arena: Arena, model: Policy, batch: Batch) -> Terms:
        return {"sft_loss": Loss(-self.token_logp(arena, model, batch), tokens, weight=self.sft_coef)}

    def token_logp(self, arena: Arena, model: Policy, batch: Batch) -> Tensor:
        """[tokens]"""
        return model.score(batch).token_logp
