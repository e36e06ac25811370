"""How a discriminator learns to tell wanted answers, with a score of 1, from others, with 0."""

from dataclasses import replace
from functools import partial
from random import Random

import torch
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.groups import Group
from alignkit.core.terms import Loss, Term, Terms, answers, tokens
from alignkit.engine.learner import Learner, Update
from alignkit.models.classifier import Classifier
from alignkit.research.gan.losses import discriminator_loss


def classification(learner: Learner, batch: Batch, prefixes: bool, seed: int) -> Update:
    """A causal model judges all prefixes in one pass. For an encoder, half of the rows are cut at a random place."""
    assert isinstance(learner.network, Classifier)
    if prefixes and not learner.network.is_causal:
        random = Random(seed)
        batch = replace(batch, groups=[_cut(g, random) if random.random() < 0.5 else g for g in batch.groups])
    return Update(learner, batch, partial(_objective, prefixes and learner.network.is_causal))


def verdicts(batch: Batch, logits: Tensor, relative: bool = False) -> Terms:
    """What is logged of the answers' logits. `relative` ones mean something only within a duel."""
    if relative:
        logits = logits - logits.view(-1, 2).mean(1).repeat_interleave(2)
    wanted, p = batch.scores, logits.sigmoid()
    return {
        "accuracy": Term((torch.sign(logits * (2 * wanted - 1)) + 1) / 2, answers),
        "positive": Term(p * wanted, answers, over=partial(_count, 1)),
        "negative": Term(p * (1 - wanted), answers, over=partial(_count, 0)),
    }


def probe(model: Classifier, batch: Batch, features: Tensor) -> Terms:
    """For a method that learns features: the head learns to read them, so that the result is an ordinary scorer."""
    logits = model.head(features.detach())[:, 0]
    return {"head_loss": Loss(discriminator_loss(logits, batch.scores), answers), **verdicts(batch, logits)}


def text_logits(learner: Learner, batch: Batch) -> Tensor:
    """[answers]"""
    return learner.compute(Batch(batch.groups), Classifier.reward, per=answers)


def text_features(learner: Learner, batch: Batch) -> Tensor:
    """[answers, hidden]"""
    return learner.compute(Batch(batch.groups), Classifier.features, per=answers)


def prefix_logits(model: Classifier, batch: Batch, soft: Tensor | None = None) -> Tensor:
    """[tokens]"""
    return model.head(model.prefix_features(batch, soft))[:, 0]


def _objective(prefixes: bool, model: Classifier, batch: Batch) -> Terms:
    if not prefixes:
        logits = model.reward(batch)
        return {"loss": Loss(discriminator_loss(logits, batch.scores), answers), **verdicts(batch, logits)}
    logits, wanted = prefix_logits(model, batch), batch.scores.repeat_interleave(batch.lengths)
    # As one prefix among many, the end token is learnt last: a pretrained model forgets the text there.
    last = logits[batch.lengths.cumsum(0) - 1]
    return {
        "prefix_loss": Loss(discriminator_loss(logits, wanted), tokens, weight=0.5),
        "answer_loss": Loss(discriminator_loss(last, batch.scores), answers, weight=0.5),
        **verdicts(batch, last),
    }


def _cut(group: Group, random: Random) -> Group:
    """At one place for all answers. Each keeps the token that closes it."""
    size = random.randint(1, max(len(answer.tokens) for answer in group.answers))
    return replace(group, answers=tuple(replace(a, tokens=a.tokens[:-1][:size] + a.tokens[-1:]) for a in group.answers))


def _count(score: float, group: Group) -> int:
    return sum(answer.score == score for answer in group.answers)
