import math
from dataclasses import replace
from random import Random
from typing import Literal, Self

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.groups import Answer
from alignkit.core.terms import Loss, Terms, answers, tokens
from alignkit.data.selection import RowNeeds
from alignkit.engine.learner import Update
from alignkit.engine.method import Method, Updates
from alignkit.engine.run import Run
from alignkit.evaluation.overlap import require_rouge, sentence_score
from alignkit.methods.likelihood.sft import SHAPES
from alignkit.models.policy import Policy
from alignkit.research.raml.edits import edited


class RAML(Method):
    """Reward Augmented Maximum Likelihood (Norouzi et al., 2016): cross-entropy on edited copies of the answers."""

    paper = "1609.00150"
    learning_rates = (2e-4, 2e-5)

    temperature: PositiveFloat = 0.85
    """A copy is drawn in proportion to exp(-edits / temperature). Near 0, it is SFT."""
    scale_by_vocabulary: bool = True
    """Divide the temperature by 1 + ln(vocabulary), without which nearly every token would be edited."""
    distance: Literal["edit", "hamming"] = "edit"
    """Substitutions, deletions and insertions, or substitutions alone."""
    num_samples: PositiveInt = 1
    """Copies of each answer."""
    metric: Literal["bleu", "chrf", "rouge_l"] | None = None
    """Weight a row's copies by importance, as if each had length x (1 - metric) edits."""

    @property
    def rows(self) -> RowNeeds:
        return RowNeeds(SHAPES, answers="best")

    def updates(self, batch: Batch, run: Run) -> Updates:
        vocabulary = run.context.plain_tokens
        cost = (1 + math.log(len(vocabulary)) if self.scale_by_vocabulary else 1) / self.temperature  # nats an edit
        groups, weights = [], []
        for i, group in enumerate(batch.groups):
            random, copies = Random(run.seed("edits", i)), list[Answer]()
            for answer in group.answers:
                places = answer.content(run.stop_tokens)
                drawn = [
                    edited(answer, places, vocabulary, cost, self.distance == "hamming", random)
                    for _ in range(self.num_samples)
                ]
                copies += [copy.cut(run.max_length - len(group.prompt)) or answer for copy, _ in drawn]
                weights.append(self.importance(answer, drawn, cost, run))
            groups.append(replace(group, answers=tuple(copies)))
        yield Update(run.policy, Batch(groups).attach(answers, weight=torch.cat(weights)), self.objective)

    def importance(self, answer: Answer, drawn: list[tuple[Answer, int]], cost: float, run: Run) -> Tensor:
        """The wanted distribution over the one that was drawn from, scaled to a mean of 1. [samples]"""
        if self.metric is None:
            return torch.ones(len(drawn))
        length = len(answer.content(run.stop_tokens))
        reference, *texts = (
            run.context.tokenizer.decode([a.tokens[i] for i in a.content(run.stop_tokens)])
            for a in (answer, *(copy for copy, _ in drawn))
        )
        wanted = torch.tensor([length * (1 - sentence_score(self.metric, text, [reference])) for text in texts])
        return len(drawn) * (cost * (torch.tensor([edits for _, edits in drawn]) - wanted)).softmax(0)

    def objective(self, model: Policy, batch: Batch) -> Terms:
        return {"loss": Loss(-model.score(batch).token_logp * batch["weight"].repeat_interleave(batch.lengths), tokens)}

    def evaluate(self, batch: Batch, run: Run) -> tuple[Batch, Terms]:
        """Cross-entropy on the answers as they are."""
        return batch, run.policy.measure(batch.attach(answers, weight=torch.ones(len(batch.answers))), self.objective)

    @model_validator(mode="after")
    def _metric_can_weigh(self) -> Self:
        if self.metric and self.num_samples < 2:
            raise ValueError("`metric` weighs a row's copies against each other. Set num_samples to 2 or more.")
        if self.metric == "rouge_l":
            require_rouge()
        return self
