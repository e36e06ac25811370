"""Which of a run's evaluations is the best one, and when the run has stopped improving."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

from alignkit.config.training import Train
from alignkit.core.errors import UserError, suggest
from alignkit.evaluation.directions import HIGHER_IS_BETTER, LOWER_IS_BETTER, greater_is_better


class Score(TypedDict):
    """The value that `train.metric_for_best_model` had after a step."""

    step: int
    value: float


@dataclass(frozen=True)
class BestModelRule:
    """Ranks a run's evaluations by one metric. It has no state: the trainer keeps the scores in its checkpoints."""

    #: The metric's name, without the prefix `eval_`.
    metric: str
    greater_is_better: bool
    #: The number of evaluations without an improvement after which the run stops, if it stops early at all.
    patience: int | None
    #: Whether the recipe shows that evaluations report the metric. If not, only an evaluation can tell.
    is_reported: bool

    @classmethod
    def of(cls, options: Train, reported: Sequence[str], available: Sequence[str]) -> "BestModelRule | None":
        """The rule that the options ask for, if any.

        Args:
            options: The recipe's `train`.
            reported: The metrics that the run's evaluations are known to report. The first is the default.
            available: The metrics that `eval.metrics` may name.
        """
        if not options.tracks_best_model:
            return None
        metric = (options.metric_for_best_model or reported[0]).removeprefix("eval_")
        if metric in available and metric not in reported:
            raise UserError(f"train.metric_for_best_model: `{metric}` is not measured. Add it to eval.metrics.")

        direction = options.greater_is_better
        if direction is None:
            direction = greater_is_better(metric)
        if direction is None and metric in reported:
            raise UserError(f"train.greater_is_better: say whether a higher `{metric}` is better: true or false.")
        if direction is None:
            known = [name for name in (*LOWER_IS_BETTER, *HIGHER_IS_BETTER) if name not in available]
            raise UserError(
                f"train.metric_for_best_model: unknown metric `{metric}`. {suggest(metric, [*reported, *known])} "
                "For any other value that the run logs as eval_NAME, also set train.greater_is_better."
            )
        # A name such as `rouge` asks for several values, and is none of them.
        is_reported = metric in reported and greater_is_better(metric) is not None
        return cls(metric, direction, options.early_stopping_patience, is_reported)

    def value_in(self, metrics: Mapping[str, float]) -> float:
        """The metric's value among those that an evaluation logs. It raises if there is no such metric."""
        names = [name.removeprefix("eval_") for name in metrics]
        if self.metric not in names:
            raise UserError(
                f"train.metric_for_best_model: the evaluation has no `{self.metric}`. It has {', '.join(names)}."
            )
        return metrics[f"eval_{self.metric}"]

    def best(self, scores: Sequence[Score]) -> Score | None:
        """The best score, and among equal ones the earliest."""
        finite = [score for score in scores if math.isfinite(score["value"])]
        choose = max if self.greater_is_better else min
        return choose(finite, key=lambda score: score["value"], default=None)

    def stop_reason(self, scores: Sequence[Score], counting_after: int) -> str | None:
        """Why the run should stop now, if it should. Evaluations up to the step `counting_after` cost no patience."""
        best = self.best(scores)
        if self.patience is None or best is None:
            return None
        without_improvement = [score for score in scores if score["step"] > max(best["step"], counting_after)]
        if len(without_improvement) < self.patience:
            return None
        return f"early stopping: eval_{self.metric} has not improved since step {best['step']}"
