from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.terms import Terms
from alignkit.engine.coupling import replayed, with_feature_gradients
from alignkit.engine.learner import Update
from alignkit.engine.run import Run
from alignkit.models.classifier import Classifier
from alignkit.research.gan.classification import probe, text_features
from alignkit.research.gan.context import GANContext, generated, sides
from alignkit.research.gan.losses import feature_movers_distance
from alignkit.research.gan.methods.relaxed import Relaxation, RelaxedGAN


class FMGAN(RelaxedGAN):
    """FM-GAN (Chen et al., 2018): the players contest the cost of moving generated features onto human ones."""

    paper = "1809.06297"

    initial_temperature: PositiveFloat = 1.0
    """Of the Gumbel-softmax, in the first round."""
    transport_iterations: PositiveInt = 50
    """Rounds of IPOT, which finds the cheapest matching."""

    def distance(self, real: Tensor, fake: Tensor) -> Tensor:
        return feature_movers_distance(fake, real, self.transport_iterations)

    def prepared(self, duels: Batch, run: Run, gan: GANContext) -> Batch:
        real, fake = sides(text_features(gan.discriminator, gan.as_tokens(duels)))
        return with_feature_gradients(generated(duels), fake, lambda features: self.distance(real, features))

    def generator_terms(self, discriminator: Classifier, relaxation: Relaxation, run: Run) -> Terms:
        features = discriminator.features(relaxation.batch, relaxation.embeddings(discriminator))
        return {"generator_loss": replayed(relaxation.batch, features)}

    def discriminator_update(self, duels: Batch, run: Run, gan: GANContext) -> Update:
        read = gan.as_tokens(duels)
        read = with_feature_gradients(
            read, text_features(gan.discriminator, read), lambda features: -self.distance(*sides(features))
        )
        return Update(gan.discriminator, read, self.discriminator_objective)

    def discriminator_objective(self, model: Classifier, batch: Batch) -> Terms:
        features = model.features(batch)
        return {"transport_loss": replayed(batch, features), **probe(model, batch, features)}
