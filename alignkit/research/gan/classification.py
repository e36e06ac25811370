"""The discriminator as a binary classifier. A completion's `score` is its label: 1 if it is real or wanted, else 0."""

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


def classification_update(learner: Learner, batch: Batch, prefixes: bool, seed: int) -> Update:
    """An optimizer step on the binary cross-entropy of the batch's labels.

    With `prefixes`, the classifier also learns to judge unfinished completions. A causal model judges all prefixes in
    one pass. An encoder cannot, so half of its rows are truncated at a random position.
    """
    assert isinstance(learner.network, Classifier)
    if not prefixes:
        return Update(learner, batch, _completion_objective)
    if learner.network.is_causal:
        return Update(learner, batch, _prefix_objective)

    random = Random(seed)
    groups = []
    for group in batch.groups:
        groups.append(_truncated(group, random) if random.random() < 0.5 else group)
    return Update(learner, replace(batch, groups=groups), _completion_objective)


def classification_metrics(batch: Batch, logits: Tensor, relative: bool = False) -> Terms:
    """The accuracy of `logits` [answers], and the mean D of the completions with label 1 and with label 0.

    `relative` logits mean something only within a real/fake pair, so each pair's mean is subtracted first.
    """
    if relative:
        pair_means = logits.view(-1, 2).mean(1)
        logits = logits - pair_means.repeat_interleave(2)
    labels = batch.scores
    probabilities = logits.sigmoid()
    margins = logits * (2 * labels - 1)  # positive where the classifier is right
    accuracy = (torch.sign(margins) + 1) / 2  # a logit of 0 counts as half right
    return {
        "accuracy": Term(accuracy, answers),
        "positive": Term(probabilities * labels, answers, over=partial(_count_label, 1)),
        "negative": Term(probabilities * (1 - labels), answers, over=partial(_count_label, 0)),
    }


def linear_probe_terms(model: Classifier, batch: Batch, features: Tensor) -> Terms:
    """Train the head to classify `features` [answers, hidden], without changing them.

    A method that trains only features adds these terms, so that its discriminator ends as an ordinary scorer.
    """
    logits = model.head(features.detach())[:, 0]
    return {
        "head_loss": Loss(discriminator_loss(logits, batch.scores), answers),
        **classification_metrics(batch, logits),
    }


def completion_logits(learner: Learner, batch: Batch) -> Tensor:
    """The classifier's logit for each whole completion, without gradients. [answers]"""
    return learner.compute(Batch(batch.groups), Classifier.reward, per=answers)


def completion_features(learner: Learner, batch: Batch) -> Tensor:
    """The hidden state that the classifier's head reads for each completion, without gradients. [answers, hidden]"""
    return learner.compute(Batch(batch.groups), Classifier.features, per=answers)


def prefix_logits(model: Classifier, batch: Batch, embeddings: Tensor | None = None) -> Tensor:
    """A causal classifier's logit after each completion token. [tokens]

    `embeddings` [tokens, hidden], if given, are read in place of the completions' tokens.
    """
    return model.head(model.prefix_features(batch, embeddings))[:, 0]


def _completion_objective(model: Classifier, batch: Batch) -> Terms:
    logits = model.reward(batch)  # [answers]
    return {"loss": Loss(discriminator_loss(logits, batch.scores), answers), **classification_metrics(batch, logits)}


def _prefix_objective(model: Classifier, batch: Batch) -> Terms:
    logits = prefix_logits(model, batch)  # [tokens]
    labels = batch.spread(batch.scores)  # [tokens]
    # Whole completions get half of the loss. As one prefix among many, the end token would be learnt last, because a
    # pretrained model forgets the text there.
    last_logits = logits[batch.lengths.cumsum(0) - 1]  # [answers]
    return {
        "prefix_loss": Loss(discriminator_loss(logits, labels), tokens, weight=0.5),
        "answer_loss": Loss(discriminator_loss(last_logits, batch.scores), answers, weight=0.5),
        **classification_metrics(batch, last_logits),
    }


def _truncated(group: Group, random: Random) -> Group:
    """Truncate all of the group's completions at one random length. Each keeps the token that closes it."""
    longest = max(len(completion.tokens) for completion in group.answers)
    length = random.randint(1, longest)
    completions = []
    for completion in group.answers:
        body = completion.tokens[:-1]
        closing_token = completion.tokens[-1:]
        completions.append(replace(completion, tokens=body[:length] + closing_token))
    return replace(group, answers=tuple(completions))


def _count_label(label: float, group: Group) -> int:
    return sum(completion.score == label for completion in group.answers)
