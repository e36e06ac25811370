import torch
from pydantic import NonNegativeFloat, PositiveFloat

from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Terms, answers, tokens
from alignkit.engine.run import Run
from alignkit.models.classifier import Classifier
from alignkit.research.gan.classification import text_logits
from alignkit.research.gan.context import GANContext, generated
from alignkit.research.gan.methods.relaxed import Relaxation, RelaxedGAN


class RebarGAN(RelaxedGAN):
    """REBAR (Tucker et al., 2017): REINFORCE on D, unbiased, with the relaxation as a control variate.

    For each token, the control is D of the hard prefix before it plus that token made soft.
    """

    paper = "1703.07370"

    initial_temperature: PositiveFloat = 2.0
    """Of the Gumbel-softmax, in the first round. Here it changes the gradient's variance, and not its mean."""
    final_temperature: PositiveFloat = 2.0
    """The same in the last round."""
    eta: NonNegativeFloat = 1.0
    """The weight of the control variate; at 0 this is REINFORCE."""

    @property
    def scores_prefixes(self) -> bool:
        return True

    def prepared(self, duels: Batch, run: Run, gan: GANContext) -> Batch:
        written = generated(duels)
        rewards = text_logits(gan.discriminator, gan.as_tokens(written)).sigmoid()
        return written.attach(tokens, reward=rewards.repeat_interleave(written.lengths))

    def generator_terms(self, discriminator: Classifier, relaxation: Relaxation, run: Run) -> Terms:
        batch = relaxation.batch
        prefixes = [g.prompt + a.tokens[:t] for g in batch.groups for a in g.answers for t in range(len(a.tokens))]
        soft = relaxation.soft(discriminator, torch.cat([relaxation.perturbed(), relaxation.given_tokens("again")]))
        states = discriminator.last_states([(*prefix, ~i) for i, prefix in enumerate(prefixes * 2)], soft)
        free, conditioned = (self.eta * discriminator.head(states)[:, 0].sigmoid()).chunk(2)  # [tokens]
        logp = relaxation.logp.gather(1, batch.targets[:, None])[:, 0]
        gain = (batch["reward"] - conditioned.detach()) * logp + free - conditioned
        return {"generator_loss": Loss(-gain, tokens, over=answers)}
