"""Bootstrap intervals. All figures of a comparison see the same resamples, so their differences are paired."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from alignkit.evaluation.intervals import Estimate, Z

RESAMPLES = 1000
#: With fewer prompts, intervals are too narrow, and no difference is claimed.
FEWEST_PROMPTS = 20


@dataclass(frozen=True)
class MetricValue:
    value: float
    #: The same figure on each resample; NaN where a resample has nothing to measure.
    replicates: np.ndarray
    count: int
    #: What the interval includes at least.
    reach: float | None = None

    def __sub__(self, other: "MetricValue") -> "MetricValue":
        return MetricValue(self.value - other.value, self.replicates - other.replicates, min(self.count, other.count))

    def estimate(self) -> Estimate:
        measured = self.replicates[~np.isnan(self.replicates)]
        low, high = np.percentile(measured, [2.5, 97.5]).tolist() if measured.size else (self.value, self.value)
        if self.reach is not None:
            low, high = min(low, self.reach), max(high, self.reach)
        return Estimate(value=self.value, low=low, high=high, count=self.count)


class Bootstrap:
    def __init__(self, clusters: Sequence[int]) -> None:
        """Rows of one cluster, which is one prompt, are drawn together."""
        distinct, ranks = np.unique(clusters, return_inverse=True)
        random, size = np.random.RandomState(0), len(distinct)
        self.prompts = size
        draws = (np.bincount(random.randint(size, size=size), minlength=size) for _ in range(RESAMPLES))
        #: How often each resample holds each row. [resamples, rows]
        self.weights = np.stack([counts[ranks].astype(np.uint8) for counts in draws])

    def weighted(self, statistic: Callable[[np.ndarray], float], count: int) -> MetricValue:
        """Any function of the rows' weights. With a `count` of 0, it is NaN."""
        if not count:
            return MetricValue(np.nan, np.full(RESAMPLES, np.nan), 0)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            value = float(statistic(np.ones(self.weights.shape[1])))
            return MetricValue(value, np.array([statistic(weights.astype(float)) for weights in self.weights]), count)

    def of_totals(self, table: np.ndarray, reduce: Callable[[np.ndarray], float]) -> MetricValue:
        """A function of the columns' sums. A row with a NaN is left out. [rows, columns]"""
        present = ~np.isnan(table).any(1)
        filled = np.where(present[:, None], table, 0)
        return self.weighted(lambda weights: reduce(weights @ filled), int(present.sum()))

    def ratio(self, parts: np.ndarray, wholes: np.ndarray) -> MetricValue:
        return self.of_totals(np.column_stack([parts, wholes]), lambda totals: totals[0] / totals[1])

    def mean(self, values: np.ndarray) -> MetricValue:
        return self.ratio(values, np.ones(len(values)))

    def share(self, parts: np.ndarray, wholes: np.ndarray | None = None) -> MetricValue:
        """At 0 or 1 all resamples agree, so the interval reaches to Wilson's bound."""
        figure = self.mean(parts) if wholes is None else self.ratio(parts, wholes)
        bound = Z**2 / (min(figure.count, self.prompts) + Z**2)
        return replace(figure, reach=abs(figure.value - bound)) if figure.value in (0, 1) else figure
