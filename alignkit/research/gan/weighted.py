"""One mechanism for the policy-gradient GANs and GCN: sample, weigh, and take the cross-entropy."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Terms, answers, tokens
from alignkit.decoding.sample import Sample
from alignkit.engine.learner import Learner, Update
from alignkit.models.policy import Policy
from alignkit.research.gan.context import GANContext


def reinforce(policy: Learner, written: Batch, weights: Tensor, temperature: float = 1.0) -> Update:
    """Minimise the mean over answers of -sum(weight * log p). [tokens]"""
    return Update(policy, written.attach(tokens, weight=weights), partial(_objective, temperature))


def sampler(gan: GANContext) -> Sample:
    """The recipe's decoder, for a method that has checked its kind."""
    assert isinstance(gan.decoder, Sample)
    return gan.decoder


def sampling_logp(policy: Learner, written: Batch, *samplers: Sample) -> Tensor:
    """How likely each sampler is to draw each answer. [samplers, answers]"""

    def completion_logp(model: Policy, batch: Batch) -> Tensor:
        logits = model.logits(batch)
        logp = (own.warped(logits).log_softmax(1).gather(1, batch.targets[:, None])[:, 0] for own in samplers)
        return torch.stack(list(map(batch.sum, logp)), 1)

    return policy.compute(written, completion_logp, per=answers).T


def mixed(usual: Batch, other: Batch, rate: float, seed: int) -> Batch:
    """Each group is the other batch's with this chance."""
    takes = (torch.rand(len(usual), generator=torch.Generator().manual_seed(seed)) < rate).tolist()
    return replace(usual, groups=[pair[taken] for *pair, taken in zip(usual.groups, other.groups, takes, strict=True)])


def mixture_logp(usual: Tensor, other: Tensor, rate: float) -> Tensor:
    return torch.logaddexp(usual + torch.tensor(1 - rate).log(), other + torch.tensor(rate).log())


def _objective(temperature: float, model: Policy, batch: Batch) -> Terms:
    logp = model.score(batch, temperature=temperature).token_logp
    return {"generator_loss": Loss(-batch["weight"] * logp, tokens, over=answers)}
