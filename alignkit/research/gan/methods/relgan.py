import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Terms, answers, rows
from alignkit.engine.learner import Update
from alignkit.engine.run import Run
from alignkit.losses.preference import bradley_terry
from alignkit.models.classifier import Classifier
from alignkit.research.gan.classification import verdicts
from alignkit.research.gan.context import GANContext, generated, human, sides
from alignkit.research.gan.methods.relaxed import Relaxation, RelaxedGAN


class RelGAN(RelaxedGAN):
    """RelGAN (Nie et al., 2019): a relativistic loss on each of many representations, and a sharpening relaxation."""

    initial_temperature: PositiveFloat = 1.0
    """Of the Gumbel-softmax, in the first round."""
    final_temperature: PositiveFloat = 0.01
    """The same in the last round: one over the paper's largest inverse temperature."""
    num_representations: PositiveInt = 64
    """Slices of the discriminator's last state, each with a verdict of its own. Their mean is its output."""

    def slice_logits(self, model: Classifier, batch: Batch, soft: Tensor | None = None) -> Tensor:
        """[answers, representations]"""
        features = model.features(batch, soft)
        width = features.shape[1]
        count = min(self.num_representations, width)
        masks = F.one_hot(torch.arange(width, device=features.device) * count // width).T  # [representations, hidden]
        return count * model.head(features[:, None] * masks)[..., 0]

    def prepared(self, duels: Batch, run: Run, gan: GANContext) -> Batch:
        real = gan.discriminator.compute(gan.as_tokens(human(duels)), self.slice_logits, per=rows)
        return generated(duels).attach(rows, real=real)

    def generator_terms(self, discriminator: Classifier, relaxation: Relaxation, run: Run) -> Terms:
        fake = self.slice_logits(discriminator, relaxation.batch, relaxation.embeddings(discriminator))
        return {"generator_loss": Loss(bradley_terry(fake - relaxation.batch["real"]).mean(1), answers)}

    def discriminator_update(self, duels: Batch, run: Run, gan: GANContext) -> Update:
        return Update(gan.discriminator, gan.as_tokens(duels), self.discriminator_objective)

    def discriminator_objective(self, model: Classifier, batch: Batch) -> Terms:
        logits = self.slice_logits(model, batch)
        real, fake = sides(logits)
        return {
            "loss": Loss(bradley_terry(real - fake).mean(1), rows),
            **verdicts(batch, logits.mean(1), relative=True),
        }
