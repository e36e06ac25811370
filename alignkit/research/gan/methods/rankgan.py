from collections.abc import Callable

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.terms import Terms
from alignkit.engine.coupling import replayed, with_feature_gradients
from alignkit.engine.learner import Update
from alignkit.engine.run import Run
from alignkit.models.classifier import Classifier
from alignkit.research.gan.classification import probe, text_features
from alignkit.research.gan.context import GANContext, human, sides
from alignkit.research.gan.losses import rank_score
from alignkit.research.gan.methods.seqgan import SeqGAN


class RankGAN(SeqGAN):
    """RankGAN (Lin et al., 2017): SeqGAN, rewarded by an answer's rank among human ones in likeness to references."""

    paper = "1705.11001"
    reads = "features"

    gamma: NonNegativeFloat = 4.0
    """Multiplies the cosines; higher makes the ranking sharper."""
    num_references: PositiveInt = 4
    """Human answers of a round, up to half, that are the references. The others are ranked."""

    def split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Human answers' features into the references' and the ranked ones'."""
        count = min(self.num_references, len(features) // 2)
        return features[: count or 1], features[count:]

    def reward(self, duels: Batch, gan: GANContext) -> Callable[[Batch], Tensor]:
        def features(batch: Batch) -> Tensor:
            return text_features(gan.discriminator, gan.as_text(batch))

        references, ranked = self.split(features(human(duels)))
        return lambda written: rank_score(features(written), references, ranked, self.gamma)

    def discriminator_update(self, duels: Batch, run: Run, gan: GANContext) -> Update:
        read = gan.as_text(duels)
        read = with_feature_gradients(read, text_features(gan.discriminator, read), self.ranking_loss)
        return Update(gan.discriminator, read, self.ranker_objective)

    def ranking_loss(self, features: Tensor) -> Tensor:
        real, fake = sides(features)
        references, real = self.split(real)
        high, low = rank_score(real, references, fake, self.gamma), rank_score(fake, references, real, self.gamma)
        return -high.clamp(min=1e-30).log().mean() - (1 - low).clamp(min=1e-7).log().mean()

    def ranker_objective(self, model: Classifier, batch: Batch) -> Terms:
        features = model.features(batch)
        return {"ranking_loss": replayed(batch, features), **probe(model, batch, features)}
