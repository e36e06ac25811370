from transformers import PreTrainedTokenizerBase

from alignkit.config.fields import Location
from alignkit.config.schema import ComponentConfig, Recipe
from alignkit.core.batch import Batch
from alignkit.data.selection import RowNeeds
from alignkit.engine.component import Component, Setup
from alignkit.engine.method import Method, Updates
from alignkit.engine.run import Run
from alignkit.models.kinds import ModelKind
from alignkit.models.locate import ModelSource
from alignkit.research.gan.classification import classification
from alignkit.research.gan.components import DISCRIMINATOR_LEARNING_RATES, FrozenGenerator, gan_context
from alignkit.research.gan.kind import DiscriminatorModel
from alignkit.research.gan.methods.gan import HUMAN_ROWS


class Discriminator(Method):
    """A classifier of human against generated answers, or of answers with an attribute against those without."""

    learning_rates = DISCRIMINATOR_LEARNING_RATES
    trained_kind = DiscriminatorModel
    default_decoder = ComponentConfig.parse({"name": "sample", "max_new_tokens": 64})

    generator: Location | None = None
    """A model whose answers, written with `decoder`, are set against the rows' own. Without one, the rows need a
    `label`, or `chosen` and `rejected`."""
    prefixes: bool = True
    """Judge every prefix of an answer, which guiding a search needs, and not only the whole."""

    @property
    def rows(self) -> RowNeeds:
        return HUMAN_ROWS if self.generator else RowNeeds(("preference", "unpaired"), "all")

    def create_model_kind(self, recipe: Recipe, source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> ModelKind:
        return DiscriminatorModel(self.prefixes, self.generator)

    def create_components(self, setup: Setup) -> list[Component]:
        return [FrozenGenerator(setup)] if self.generator else []

    @property
    def generates(self) -> bool:
        return self.generator is not None

    def updates(self, batch: Batch, run: Run) -> Updates:
        if self.generator:
            gan = gan_context(run)
            batch = gan.as_text(gan.duels(batch, run.seed("duels")))
        yield classification(run.policy, batch, self.prefixes, run.seed("cuts"))
