"""One mechanism for the relaxed GANs: the discriminator reads soft tokens, and its gradient reaches the generator.

Answers are sampled first, with the cache. One pass over them then draws the Gumbel noise that would have given those
tokens, which has the same distribution as drawing it first. Later tokens condition on hard ones.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

import torch
from pydantic import PositiveFloat
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.noise import Noise
from alignkit.core.terms import Terms
from alignkit.engine.learner import Update
from alignkit.engine.run import Run
from alignkit.models.classifier import Classifier
from alignkit.models.network import Network
from alignkit.models.policy import Policy
from alignkit.research.gan.context import GANContext, generated
from alignkit.research.gan.losses import gumbels_given, straight_through
from alignkit.research.gan.methods.gan import GAN
from alignkit.research.gan.weighted import sampler


@dataclass(frozen=True)
class Relaxation:
    """Of a micro-batch of generated answers."""

    #: As the discriminator reads it.
    batch: Batch
    #: The distributions that its tokens were drawn from. [tokens, vocabulary]
    logp: Tensor
    temperature: float

    def given_tokens(self, purpose: str) -> Tensor:
        """log p plus Gumbel noise under which the tokens win, as a function of log p. [tokens, vocabulary]"""
        return gumbels_given(self.logp, self.batch.targets, Noise(self.batch).uniform(purpose, self.logp.shape[1]))

    def perturbed(self) -> Tensor:
        """The same with the noise held fixed."""
        with torch.no_grad():
            value = self.given_tokens("noise")
        return straight_through(value, self.logp)

    def soft(self, reader: Network, perturbed: Tensor) -> Tensor:
        """The Gumbel-softmax sample, in the reader's embeddings. [tokens, hidden]"""
        return reader.embed_soft((perturbed / self.temperature).softmax(1))

    def embeddings(self, reader: Network) -> Tensor:
        """Straight-through: the hard tokens' values, and the soft ones' gradient. [tokens, hidden]"""
        return straight_through(reader.embed(self.batch.targets), self.soft(reader, self.perturbed()))


class RelaxedGAN(GAN):
    reads = "tokens"

    initial_temperature: PositiveFloat = 5.0
    """Of the Gumbel-softmax, in the first round."""
    final_temperature: PositiveFloat = 1.0
    """The same in the last round; between them it changes geometrically."""

    @abstractmethod
    def generator_terms(self, discriminator: Classifier, relaxation: Relaxation, run: Run) -> Terms:
        """It runs inside the generator's forward pass. The other players' weights are frozen there."""

    def prepared(self, duels: Batch, run: Run, gan: GANContext) -> Batch:
        """The generated answers, with the fields that `generator_terms` needs."""
        return generated(duels)

    def logits(self, gan: GANContext, model: Policy, batch: Batch, temperature: float) -> Tensor:
        """[tokens, vocabulary]"""
        return model.logits(batch, temperature)

    def generator_update(self, duels: Batch, run: Run, gan: GANContext) -> Update:
        temperature = self.initial_temperature ** (1 - run.step.progress) * self.final_temperature**run.step.progress
        run.log({"gumbel_temperature": temperature})
        return Update(run.policy, self.prepared(duels, run, gan), partial(self._objective, run, gan, temperature))

    def _objective(self, run: Run, gan: GANContext, temperature: float, model: Policy, batch: Batch) -> Terms:
        logp = self.logits(gan, model, batch, sampler(gan).temperature).log_softmax(1)
        relaxation = Relaxation(gan.as_tokens(batch), logp, temperature)
        terms: Terms = gan.discriminator.network(self.generator_terms, relaxation, run)
        return terms
