"""Confidence intervals that have a closed form: Wilson's for a win rate, and the normal one for a mean."""

from statistics import NormalDist
from typing import TypedDict

import numpy as np

#: The normal quantile of a two-sided 95% interval.
Z = NormalDist().inv_cdf(0.975)
#: The outcome of a tied comparison. A win is 1, and a loss 0.
TIE = 0.5


class Estimate(TypedDict):
    """A measured value with its 95% interval and sample count."""

    value: float
    low: float
    high: float
    count: int


def outcomes_of(margins: np.ndarray) -> np.ndarray:
    """1 for a positive margin, 0 for a negative one, and 0.5 for a tie."""
    return (np.sign(margins) + 1) / 2


def win_rate(margins: np.ndarray, clusters: np.ndarray) -> Estimate:
    """The share of positive margins, a tie counting half, with Wilson's interval. Both arguments are [pairs].

    Pairs from one cluster (one prompt) are not independent, so the sample counts as smaller by the design effect.
    """
    wins = outcomes_of(margins).astype(float)
    rate = float(wins.mean())

    deviations = wins - rate
    independent_variance = np.sum(deviations**2)
    clustered_variance = np.sum(np.bincount(clusters, deviations) ** 2)
    if independent_variance:
        design_effect = max(clustered_variance / independent_variance, 1)
        n = len(wins) / design_effect
    else:
        n = len(np.unique(clusters))

    centre = (rate + Z**2 / (2 * n)) / (1 + Z**2 / n)
    radius = Z * np.sqrt(rate * (1 - rate) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    low = max(float(centre - radius), 0.0)
    high = min(float(centre + radius), 1.0)
    return Estimate(value=rate, low=low, high=high, count=len(wins))


def mean_estimate(values: np.ndarray) -> Estimate:
    """The mean of independent values, with the normal interval."""
    mean = float(values.mean(dtype=float))
    radius = 0.0
    if len(values) > 1:
        radius = Z * float(values.std(ddof=1, dtype=float)) / len(values) ** 0.5
    return Estimate(value=mean, low=mean - radius, high=mean + radius, count=len(values))
