from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.terms import Terms
from alignkit.engine.arena import Arena, generated, sides
from alignkit.engine.coupling import replayed, with_slopes
from alignkit.engine.player import Update
from alignkit.engine.run import Run
from alignkit.losses.adversarial import feature_movers_distance
from alignkit.methods.adversarial.relaxed import Relaxation, RelaxedGAN
from alignkit.methods.adversarial.verdicts import probe, text_features
from alignkit.models.classifier import Classifier


class FMGAN(RelaxedGAN):
    """FM-GAN (Chen et al., 2018): the players contest the cost of moving generated features onto human ones."""

    paper = "1809.06297"

    initial_temperature: PositiveFloat = 1.0
    """Of the Gumbel-softmax, in the first round."""
    transport_iterations: PositiveInt = 50
    """Rounds of IPOT, which finds the cheapest matching."""

    def distance(self, real: Tensor, fake: Tensor) -> Tensor:
        return feature_movers_distance(fake, real, self.transport_iterations)

    def prepared(self, duels: Batch, run: Run, arena: Arena) -> Batch:
        real, fake = sides(text_features(arena.discriminator, arena.as_tokens(duels)))
        return with_slopes(generated(duels), fake, lambda features: self.distance(real, features))

    def generator_terms(self, discriminator: Classifier, relaxation: Relaxation, run: Run) -> Terms:
        features = discriminator.features(relaxation.batch, relaxation.embeddings(discriminator))
        return {"generator_loss": replayed(relaxation.batch, features)}

    def discriminator_update(self, duels: Batch, run: Run, arena: Arena) -> Update:
        read = arena.as_tokens(duels)
        read = with_slopes(
            read, text_features(arena.discriminator, read), lambda features: -self.distance(*sides(features))
        )
        return Update(arena.discriminator, read, self.discriminator_objective)

    def discriminator_objective(self, model: Classifier, batch: Batch) -> Terms:
        features = model.features(batch)
        return {"transport_loss": replayed(batch, features), **probe(model, batch, features)}
