"""Bootstrap confidence intervals. All metrics of a comparison use the same resamples, so differences are paired."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from alignkit.evaluation.intervals import Estimate, Z

RESAMPLES = 1000
#: With fewer prompts, intervals are too narrow, and no difference is claimed.
MIN_PROMPTS = 20


@dataclass(frozen=True)
class MetricValue:
    """A metric's value on the examples, and on each bootstrap resample of them."""

    value: float
    #: The value on each resample, or NaN where a resample has nothing to measure. [resamples]
    replicates: np.ndarray
    #: The number of examples or pairs that were measured.
    count: int
    #: A value that the interval is widened to include.
    must_include: float | None = None

    def __sub__(self, other: "MetricValue") -> "MetricValue":
        return MetricValue(self.value - other.value, self.replicates - other.replicates, min(self.count, other.count))

    def estimate(self) -> Estimate:
        """The value with its 95% percentile interval."""
        measured = self.replicates[~np.isnan(self.replicates)]
        if measured.size:
            low, high = np.percentile(measured, [2.5, 97.5]).tolist()
        else:
            low = high = self.value
        if self.must_include is not None:
            low = min(low, self.must_include)
            high = max(high, self.must_include)
        return Estimate(value=self.value, low=low, high=high, count=self.count)


class Difference(Estimate):
    """The paired difference of a metric between two candidates."""

    within_noise: bool


def paired_differences(
    values: Mapping[str, MetricValue], baseline: Mapping[str, MetricValue], prompt_count: int
) -> dict[str, Difference]:
    """Each metric's paired difference from the baseline, and whether it is within noise."""
    differences = {}
    for name, value in values.items():
        # Values over different rows, as where only some have a reference, cannot be paired.
        if name not in baseline or value.count != baseline[name].count:
            continue
        difference = (value - baseline[name]).estimate()
        includes_zero = difference["low"] <= 0 <= difference["high"]
        has_few_prompts = min(prompt_count, difference["count"]) < MIN_PROMPTS
        differences[name] = Difference(**difference, within_noise=includes_zero or has_few_prompts)
    return differences


class Bootstrap:
    """Fixed resamples of the examples. Examples of one cluster, which share a prompt, are drawn together."""

    def __init__(self, clusters: Sequence[int]) -> None:
        distinct, cluster_of_example = np.unique(clusters, return_inverse=True)
        self.prompt_count = len(distinct)
        random = np.random.RandomState(0)
        resamples = []
        for _ in range(RESAMPLES):
            drawn = random.randint(self.prompt_count, size=self.prompt_count)
            times_drawn = np.bincount(drawn, minlength=self.prompt_count)
            resamples.append(times_drawn[cluster_of_example].astype(np.uint8))
        #: How often each resample holds each example. [resamples, examples]
        self.weights = np.stack(resamples)

    def weighted(self, statistic: Callable[[np.ndarray], float], count: int) -> MetricValue:
        """Bootstrap any function of the examples' weights. With a `count` of 0, the value is NaN."""
        if not count:
            return MetricValue(np.nan, np.full(RESAMPLES, np.nan), 0)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            value = float(statistic(np.ones(self.weights.shape[1])))
            replicates = np.array([statistic(weights.astype(float)) for weights in self.weights])
        return MetricValue(value, replicates, count)

    def of_totals(self, table: np.ndarray, reduce: Callable[[np.ndarray], float]) -> MetricValue:
        """Bootstrap a function of the column sums of `table` [examples, columns]. A row with a NaN is left out."""
        is_measured = ~np.isnan(table).any(1)
        filled = np.where(is_measured[:, None], table, 0)
        return self.weighted(lambda weights: reduce(weights @ filled), int(is_measured.sum()))

    def ratio(self, numerators: np.ndarray, denominators: np.ndarray) -> MetricValue:
        """Bootstrap the ratio of two sums over the examples."""
        return self.of_totals(np.column_stack([numerators, denominators]), lambda totals: totals[0] / totals[1])

    def mean(self, values: np.ndarray) -> MetricValue:
        """Bootstrap the mean of `values` [examples], leaving out NaN."""
        return self.ratio(values, np.ones(len(values)))

    def share(self, successes: np.ndarray, trials: np.ndarray | None = None) -> MetricValue:
        """Bootstrap a proportion. At 0 or 1 all resamples agree, so the interval is widened to Wilson's bound."""
        share = self.mean(successes) if trials is None else self.ratio(successes, trials)
        if share.value not in (0, 1):
            return share
        sample_size = min(share.count, self.prompt_count)
        wilson_width = Z**2 / (sample_size + Z**2)
        return replace(share, must_include=abs(share.value - wilson_width))
