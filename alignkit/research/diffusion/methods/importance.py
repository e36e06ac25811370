"""Train more often at the times whose loss is large, and weigh them down to match (Nichol and Dhariwal, 2021)."""

from dataclasses import replace

import torch

from alignkit.core.batch import Batch
from alignkit.core.terms import Term, Terms, rows
from alignkit.engine.learner import Update
from alignkit.engine.method import Updates
from alignkit.engine.run import Run
from alignkit.research.diffusion.denoiser import Denoiser
from alignkit.research.diffusion.methods.base import DiffusionMethod

#: Equal spans of time, each with a running mean of its squared loss.
SPANS = 5
DECAY = 0.9
#: The share of the times that stay uniform.
FLOOR = 0.1


class LossAware(DiffusionMethod):
    def updates(self, batch: Batch, run: Run) -> Updates:
        squares = torch.tensor(run.state.get("squared_loss", [1.0] * SPANS), dtype=torch.float64)
        chances = FLOOR / SPANS + (1 - FLOOR) * squares.sqrt() / squares.sqrt().sum()
        result = yield Update(run.policy, resampled(self.prepared(batch, run), chances), self.weighted)
        seen = torch.tensor([result[f"squared_loss/{span}"] for span in range(SPANS)], dtype=torch.float64)
        run.state["squared_loss"] = seen.lerp(squares, DECAY).clamp(min=1e-12).tolist()

    def weighted(self, model: Denoiser, batch: Batch) -> Terms:
        terms, weights = self.objective(model, batch), batch["weight"].float()
        loss = batch.sum(sum(term.weight * term.values.detach() for term in terms.values())) / batch.lengths  # type: ignore[arg-type]
        squares = {f"squared_loss/{i}": Term(weights * loss**2 * (batch["span"] == i), rows) for i in range(SPANS)}
        return {name: replace(t, values=t.values * batch.spread(weights)) for name, t in terms.items()} | squares


def resampled(batch: Batch, chances: torch.Tensor) -> Batch:
    """The uniform times, moved so that each span has its chance; with the weights that undo it."""
    starts = chances.cumsum(0) - chances
    span = torch.searchsorted(starts, batch["time"], right=True) - 1
    time = (span + ((batch["time"] - starts[span]) / chances[span]).clamp(max=1 - 1e-9)) / len(chances)
    return batch.attach(rows, time=time, span=span, weight=1 / (len(chances) * chances[span]))
