"""Reduce unreduced terms to the numbers that are logged."""

import torch

from alignkit.core.batch import Batch
from alignkit.core.terms import Metrics, Terms


class Means:
    """Averages terms over any number of batches, each by its own count."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._counts: dict[str, int] = {}
        self._weights: dict[str, float] = {}

    def add(self, batch: Batch, terms: Terms) -> None:
        """Add the terms that an objective gave for `batch`. Their values may be summed already."""
        for name, term in terms.items():
            self._sums[name] = self._sums.get(name, 0.0) + float(term.values.sum(dtype=torch.float64))
            self._counts[name] = self._counts.get(name, 0) + batch.count(term.denominator)
            self._weights[name] = term.weight

    def metrics(self) -> Metrics:
        """Each term's mean, and their weighted sum as `loss`. A term that counted nothing is left out."""
        means = {name: self._sums[name] / count for name, count in self._counts.items() if count}
        losses = [self._weights[name] * mean for name, mean in means.items() if self._weights[name]]
        if not losses:
            return means
        means.pop("loss", None)  # a term of that name gives way to the total
        return {"loss": sum(losses)} | means
