from alignkit.config.fields import Location
from alignkit.config.schema import ComponentConfig
from alignkit.core.batch import Batch
from alignkit.data.selection import RowNeeds
from alignkit.engine.method import Method, Updates
from alignkit.engine.run import Run
from alignkit.research.gan.classification import classification
from alignkit.research.gan.methods.gan import HUMAN_ROWS


class Discriminator(Method):
    """A classifier of human against generated answers, or of answers with an attribute against those without."""

    learning_rates = (5e-4, 2e-5)
    trains_classifier = True
    head_std = 0.0
    default_decoder = ComponentConfig.parse({"name": "sample", "max_new_tokens": 64})

    generator: Location | None = None
    """A model whose answers, written with `decoder`, are set against the rows' own. Without one, the rows need a
    `label`, or `chosen` and `rejected`."""
    prefixes: bool = True
    """Judge every prefix of an answer, which guiding a search needs, and not only the whole."""

    @property
    def rows(self) -> RowNeeds:
        return HUMAN_ROWS if self.generator else RowNeeds(("preference", "unpaired"), "all")

    @property
    def scores_prefixes(self) -> bool:
        return self.prefixes

    @property
    def other_writer(self) -> str | None:
        return self.generator

    @property
    def writes(self) -> bool:
        return self.generator is not None

    def updates(self, batch: Batch, run: Run) -> Updates:
        if run.gan:
            batch = run.gan.as_text(run.gan.duels(batch, run.seed("duels")))
        yield classification(run.policy, batch, self.prefixes, run.seed("cuts"))
