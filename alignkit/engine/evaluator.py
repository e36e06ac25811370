"""Evaluation during a run: the method's own terms on held-out rows, and the metrics that the recipe names."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.groups import Group
from alignkit.core.hashing import derive_seed
from alignkit.core.terms import Metrics, answers
from alignkit.data.step_batches import StepBatches
from alignkit.engine.means import Means
from alignkit.engine.method import Method
from alignkit.engine.run import Run, Step
from alignkit.evaluation import preference, reward_model
from alignkit.evaluation.intervals import mean_estimate
from alignkit.models.classifier import Classifier

MetricValues = Mapping[str, Any]


@dataclass(frozen=True)
class Outcome:
    """What the metrics are computed from."""

    batches: StepBatches
    #: The method's terms over all held-out rows, in the order of `groups`.
    values: Mapping[str, np.ndarray]
    margin_term: str
    run: Run

    @property
    def groups(self) -> Iterator[Group]:
        return (group for batch in self.batches.one_epoch() for group in batch.groups)

    @property
    def margins(self) -> np.ndarray:
        if self.margin_term not in self.values:
            raise UserError(
                f"data.eval: the method's objective gives no `{self.margin_term}`. Add `pair_metrics` to it."
            )
        return self.values[self.margin_term]


def _preference_accuracy(outcome: Outcome) -> MetricValues:
    """The share of held-out pairs ranked right, beside the longer-answer baseline."""
    return preference.preference_accuracy(outcome.groups, outcome.margins)


def _calibration(outcome: Outcome) -> MetricValues:
    """A reward model's confidence, and how far it is from its accuracy."""
    return reward_model.calibration(outcome.margins)


def _reward_sensitivity(outcome: Outcome) -> MetricValues:
    """How a reward model's score moves with length, filler, repetition and an empty answer."""
    run = outcome.run

    def score(groups: Sequence[Group]) -> np.ndarray:
        return run.policy.compute(Batch(groups), Classifier.reward, per=answers).numpy()

    probes = reward_model.sensitivity(outcome.groups, run.renderer, run.max_length, score)
    return {**reward_model.length_correlation(outcome.groups, outcome.margins), **probes}


def _reward(outcome: Outcome) -> MetricValues:
    """The mean reward of one sampled answer to each held-out prompt."""
    return {"reward": mean_estimate(outcome.values["reward"])}


def _kl(outcome: Outcome) -> MetricValues:
    """The KL divergence of those answers from the starting model, in nats an answer."""
    return {"kl": mean_estimate(outcome.values["kl"])}


#: The metrics that come from a method's own terms.
OWN_METRICS: dict[str, Callable[[Outcome], MetricValues]] = {
    "preference_accuracy": _preference_accuracy,
    "calibration": _calibration,
    "reward_sensitivity": _reward_sensitivity,
    "reward": _reward,
    "kl": _kl,
}


@dataclass(frozen=True)
class Evaluator:
    batches: StepBatches
    metrics: Sequence[str]
    seed: int
    #: Measures the metrics that any model has.
    others: Callable[[Run], MetricValues] | None

    def __call__(self, method: Method, run: Run, step: int) -> dict[str, Any]:
        means, values = Means(), defaultdict(list)
        for index, batch in enumerate(self.batches.one_epoch()):
            run.step = Step(derive_seed(self.seed, "eval", index), step)  # the same noise at every evaluation
            about, result = method.evaluate(batch, run)
            means.add(about, result)
            for name, term in result.items() if self.metrics else ():
                values[name].append(term.values)
        outcome = Outcome(
            self.batches, {name: torch.cat(v).numpy() for name, v in values.items()}, method.margin_term, run
        )
        figures: dict[str, Any] = {name: mean for name, mean in means.metrics().items() if not np.isnan(mean)}
        for name in self.metrics:
            figures |= OWN_METRICS[name](outcome)
        return figures | dict(self.others(run) if self.others else {})


def flatten(figures: MetricValues) -> Metrics:
    """An evaluation as plain numbers, named as in `metrics.jsonl`."""
    return {f"eval_{name}": value["value"] if isinstance(value, dict) else value for name, value in figures.items()}
