"""The interface of judges that `alignkit eval` trains itself before it measures, and their registry."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar, Protocol

from alignkit.config.comparison import Comparison
from alignkit.core.registry import Registry
from alignkit.evaluation.candidates import Candidate
from alignkit.evaluation.context import EvaluationContext
from alignkit.models.locate import ModelSource


class TrainedJudges(Protocol):
    """Judges that are trained on completions of the models that are compared."""

    #: The metrics that they give. All are measured unless the user names some.
    metrics: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        options: Comparison,
        context: EvaluationContext,
        candidates: Sequence[Candidate],
        first_generator: ModelSource | None,
    ) -> None:
        """Check the options and the training rows. `first_generator` is the first model that can generate."""

    def train(
        self, metrics: Sequence[str], folder: Path, loaded: Callable[[Candidate], AbstractContextManager[None]]
    ) -> None:
        """Train the judges that `metrics` need, into `folder`. A model may generate only inside `loaded(candidate)`."""

    @property
    def note(self) -> str:
        """What the evaluation's result says about the judges."""


#: The trained judges, by the option of `alignkit eval` that asks for them.
TRAINED_JUDGES: Registry[type[TrainedJudges]] = Registry(
    "judge", {"base_judge": "alignkit.research.gan.base_judges:BaseJudges"}
)
