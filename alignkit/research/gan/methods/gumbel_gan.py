import torch.nn.functional as F

from alignkit.core.terms import Loss, Terms, answers
from alignkit.engine.run import Run
from alignkit.models.classifier import Classifier
from alignkit.research.gan.methods.relaxed import Relaxation, RelaxedGAN


class GumbelGAN(RelaxedGAN):
    """A GAN through straight-through Gumbel-softmax samples (Kusner and Hernandez-Lobato, 2016)."""

    paper = "1611.04051"

    def generator_terms(self, discriminator: Classifier, relaxation: Relaxation, run: Run) -> Terms:
        features = discriminator.features(relaxation.batch, relaxation.embeddings(discriminator))
        return {"generator_loss": Loss(-F.logsigmoid(discriminator.head(features)[:, 0]), answers)}
