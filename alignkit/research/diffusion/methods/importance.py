"""Importance sampling of the diffusion time by its loss (Nichol and Dhariwal, 2021)."""

from dataclasses import replace

import torch

from alignkit.core.batch import Batch
from alignkit.core.terms import Term, Terms, rows
from alignkit.engine.learner import Update
from alignkit.engine.method import Updates
from alignkit.engine.run import Run
from alignkit.research.diffusion.denoiser import Denoiser
from alignkit.research.diffusion.methods.base import DiffusionMethod

#: Time is divided into this many equal spans, each with a running mean of its squared loss.
SPANS = 5
#: The decay of those running means.
DECAY = 0.9
#: The share of the times that are still drawn uniformly.
UNIFORM_SHARE = 0.1


class LossAware(DiffusionMethod):
    """A mixin that trains more often at the times whose loss is large, and weights them down to match.

    A span of time is drawn with probability p, proportional to sqrt(E[loss^2]), and its loss is divided by SPANS * p.
    """

    def updates(self, batch: Batch, run: Run) -> Updates:
        squared_losses = torch.tensor(run.state.get("squared_loss", [1.0] * SPANS), dtype=torch.float64)
        roots = squared_losses.sqrt()
        probabilities = UNIFORM_SHARE / SPANS + (1 - UNIFORM_SHARE) * roots / roots.sum()
        batch = _resample_times(self.prepare_batch(batch, run), probabilities)
        metrics = yield Update(run.policy, batch, self.weighted_objective)
        observed = torch.tensor([metrics[f"squared_loss/{span}"] for span in range(SPANS)], dtype=torch.float64)
        run.state["squared_loss"] = observed.lerp(squared_losses, DECAY).clamp(min=1e-12).tolist()

    def weighted_objective(self, model: Denoiser, batch: Batch) -> Terms:
        """The objective's terms times their importance weights, and each span's squared loss."""
        terms = self.objective(model, batch)
        weights = batch["weight"].float()
        weighted = {name: replace(term, values=term.values * batch.spread(weights)) for name, term in terms.items()}

        token_losses = sum(term.weight * term.values.detach() for term in terms.values())
        row_losses = batch.sum(token_losses) / batch.lengths  # type: ignore[arg-type]
        squared_losses = weights * row_losses**2
        for span in range(SPANS):
            weighted[f"squared_loss/{span}"] = Term(squared_losses.where(batch["span"] == span, 0), rows)
        return weighted


def _resample_times(batch: Batch, probabilities: torch.Tensor) -> Batch:
    """Move the uniform times so that each span has its probability. Attach each row's `span` and its `weight`."""
    starts = probabilities.cumsum(0) - probabilities
    span = torch.searchsorted(starts, batch["time"], right=True) - 1
    within_span = ((batch["time"] - starts[span]) / probabilities[span]).clamp(max=1 - 1e-9)
    time = (span + within_span) / len(probabilities)
    weight = 1 / (len(probabilities) * probabilities[span])
    return batch.attach(rows, time=time, span=span, weight=weight)
