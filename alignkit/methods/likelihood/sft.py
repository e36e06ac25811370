from alignkit.config.source import DatasetFormat
from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Terms, tokens
from alignkit.data.selection import ANSWERED, RowNeeds
from alignkit.engine.learner import Update
from alignkit.engine.method import Method, Updates
from alignkit.engine.run import Run
from alignkit.models.policy import Policy

SHAPES: tuple[DatasetFormat, ...] = (*ANSWERED, "text")


class SFT(Method):
    """Supervised fine-tuning: cross-entropy on the answers."""

    learning_rates = (2e-4, 2e-5)

    assistant_only_loss: bool = True
    """In `messages` rows, train the assistant's turns only."""
    completion_only_loss: bool = True
    """In rows with a `prompt`, train the answer only."""

    @property
    def rows(self) -> RowNeeds:
        answer_only: dict[DatasetFormat, bool] = {
            "messages": self.assistant_only_loss,
            "prompt_completion": self.completion_only_loss,
        }
        return RowNeeds(
            shapes=SHAPES,
            answers="best",
            scored_whole=tuple(shape for shape, only in answer_only.items() if not only),
        )

    def updates(self, batch: Batch, run: Run) -> Updates:
        yield Update(run.policy, batch, self.objective)

    def objective(self, model: Policy, batch: Batch) -> Terms:
        return {"loss": Loss(-model.score(batch).token_logp, tokens)}
