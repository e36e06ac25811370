from dataclasses import replace

import torch
from pydantic import PositiveFloat

from alignkit.core.batch import Batch
from alignkit.core.groups import Group
from alignkit.core.terms import Loss, Term, Terms, answers, pairs
from alignkit.data.selection import RowNeeds
from alignkit.engine.learner import Update
from alignkit.engine.method import Method, Updates
from alignkit.engine.run import Run
from alignkit.losses.preference import kahneman_tversky
from alignkit.models.policy import Policy, answer_logp


class KTO(Method):
    """Kahneman-Tversky Optimization (Ethayarajh et al., 2024): learns from single answers marked good or bad."""

    paper = "2402.01306"
    learning_rates = (5e-5, 1e-6)
    metrics = ("preference_accuracy",)

    beta: PositiveFloat = 0.1
    """How strongly the policy is held to the reference."""
    desirable_weight: PositiveFloat = 1.0
    """The weight of good answers; raise it if they are the fewer."""
    undesirable_weight: PositiveFloat = 1.0
    """The weight of bad answers; raise it if they are the fewer."""

    @property
    def rows(self) -> RowNeeds:
        return RowNeeds(shapes=("unpaired", "preference"), answers="all")

    def reference_batches(self, batch: Batch, run: Run) -> list[Batch]:
        return [batch, _mismatched(batch, run.max_length)]

    def updates(self, batch: Batch, run: Run) -> Updates:
        # The baseline: how much more the policy likes any answer, even one to another prompt.
        kl = torch.zeros(len(batch.answers))
        if unrelated := _mismatched(batch, run.max_length):
            drift = run.policy.measure(unrelated, answer_logp)["logp"].values - run.reference.logp(unrelated)
            kl += drift.mean().clamp(min=0)
        yield Update(run.policy, batch.attach(answers, reference=run.reference.logp(batch), kl=kl), self.objective)

    def objective(self, model: Policy, batch: Batch) -> Terms:
        logp = model.score(batch).logp  # [answers]
        reward = self.beta * (logp - batch["reference"])
        good = batch.scores > 0
        weight = torch.where(good, self.desirable_weight, self.undesirable_weight)
        return {
            "loss": Loss(weight * kahneman_tversky(reward - self.beta * batch["kl"], good), answers),
            "kl": Term(batch["kl"], answers),
            "rewards/chosen": Term(reward * good, answers, over=_desirable),
            "rewards/rejected": Term(reward * ~good, answers, over=_undesirable),
            "rewards/margins": Term(batch.margins(reward), pairs),
            "logps/chosen": Term(logp * good, answers, over=_desirable),
            "logps/rejected": Term(logp * ~good, answers, over=_undesirable),
        }


def _mismatched(batch: Batch, max_length: int) -> Batch:
    """Each prompt with the answers of the nearest earlier row that has another prompt, if any has."""
    groups = batch.groups
    swapped = []
    for i, group in enumerate(groups):
        earlier = (groups[i - distance] for distance in range(1, len(groups)))
        foreign = next((other.answers for other in earlier if other.prompt_key != group.prompt_key), ())
        if fitting := tuple(cut for answer in foreign if (cut := answer.cut(max_length - len(group.prompt)))):
            swapped.append(replace(group, answers=fitting))
    return Batch(swapped)


def _desirable(group: Group) -> int:
    return sum(answer.score > 0 for answer in group.answers)


def _undesirable(group: Group) -> int:
    return answers(group) - _desirable(group)
