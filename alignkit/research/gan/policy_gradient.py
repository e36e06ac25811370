"""What the policy-gradient GANs and GCN share: REINFORCE with a weight for each token, and importance sampling."""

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


def reinforce(policy: Learner, fakes: Batch, weights: Tensor, temperature: float = 1.0) -> Update:
    """An optimizer step on -sum_t weight_t * log p(y_t), averaged over the completions.

    `weights` [tokens] are constants. p is the policy at the `temperature` that the completions were sampled with.
    """
    return Update(policy, fakes.attach(tokens, weight=weights), partial(_reinforce_objective, temperature))


def sampling_decoder(gan: GANContext) -> Sample:
    """The recipe's decoder, for a method whose `check_decoder` has made sure that it samples."""
    assert isinstance(gan.decoder, Sample)
    return gan.decoder


def sampling_logp(policy: Learner, fakes: Batch, *decoders: Sample) -> Tensor:
    """The log-probability with which each of the `decoders` would sample each completion. [decoders, answers]"""

    def completion_logp(model: Policy, batch: Batch) -> Tensor:
        logits = model.logits(batch)  # [tokens, vocabulary]
        columns = []
        for decoder in decoders:
            token_logp = decoder.warped(logits).log_softmax(1).gather(1, batch.targets[:, None])[:, 0]
            columns.append(batch.sum(token_logp))
        return torch.stack(columns, 1)

    return policy.compute(fakes, completion_logp, per=answers).T


def sample_mixture(main: Batch, other: Batch, other_rate: float, seed: int) -> Batch:
    """`main`, with each group replaced by that of `other` with the probability `other_rate`."""
    uniform = torch.rand(len(main), generator=torch.Generator().manual_seed(seed))
    takes_other = (uniform < other_rate).tolist()
    groups = []
    for main_group, other_group, take_other in zip(main.groups, other.groups, takes_other, strict=True):
        groups.append(other_group if take_other else main_group)
    return replace(main, groups=groups)


def mixture_logp(main_logp: Tensor, other_logp: Tensor, other_rate: float) -> Tensor:
    """The log-probability of completions under `sample_mixture`, given that under each of its parts. [answers]"""
    # log((1 - rate) * p_main + rate * p_other)
    main_term = main_logp + torch.tensor(1 - other_rate).log()
    other_term = other_logp + torch.tensor(other_rate).log()
    return torch.logaddexp(main_term, other_term)


def _reinforce_objective(temperature: float, model: Policy, batch: Batch) -> Terms:
    logp = model.score(batch, temperature=temperature).token_logp  # [tokens]
    return {"generator_loss": Loss(-batch["weight"] * logp, tokens, over=answers)}
