"""What the engine asks of a method."""

from abc import abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import ClassVar, Literal

from alignkit.config.options import Options
from alignkit.config.schema import ComponentConfig
from alignkit.core.batch import Batch
from alignkit.core.terms import Terms
from alignkit.data.selection import RowNeeds
from alignkit.decoding.decoder import Decoder
from alignkit.engine.learner import Update
from alignkit.engine.means import Metrics
from alignkit.engine.run import Run
from alignkit.models.locate import ModelSource

#: A round's updates, yielded one by one. Each `yield` returns that update's metrics.
Updates = Generator[Update, Metrics, None]


@dataclass(frozen=True)
class Critic:
    """A value function that is trained with the policy."""

    #: A model of its own on the policy's base weights, or else a head on the policy.
    separate: bool
    #: The reward model that it starts from.
    start: str | None = None


@dataclass(frozen=True)
class Rival:
    """A discriminator that is trained against the policy."""

    #: The model that it starts from, if not the policy's.
    start: str | None
    learning_rate: float | None
    #: What the method needs of it: a verdict on text, a causal model's last state, or to read the policy's tokens.
    reads: Literal["text", "features", "tokens"] = "text"
    #: Whether `run.rivals` also has `rollout`, a copy of the policy; and `reward_net`, one of the discriminator.
    rollout: bool = False
    reward_net: bool = False


class Method(Options):
    """A method's fields are its options in the recipe. It knows nothing of devices, ranks or files."""

    #: The default learning rate with LoRA, and with all weights trained.
    learning_rates: ClassVar[tuple[float, float]] = (5e-5, 1e-6)
    #: The arXiv number of the paper that a model card cites.
    paper: ClassVar[str | None] = None
    #: Whether it learns from rewards on the policy's own samples, and so takes `reward`.
    online: ClassVar[bool] = False
    #: If it has the policy write, and so takes `decoder`: the defaults for that, and the names allowed, if not all.
    default_decoder: ClassVar[ComponentConfig | None] = None
    decoders: ClassVar[tuple[str, ...]] = ()
    #: Whether the policy has the companion `projection`, which is exported with it.
    trains_projection: ClassVar[bool] = False
    #: Whether it trains a model that scores text, instead of one that writes.
    trains_classifier: ClassVar[bool] = False
    #: The spread of such a model's new head; None for 1 / sqrt(hidden + 1).
    head_std: ClassVar[float | None] = None
    #: Whether it trains a diffusion model.
    denoises: ClassVar[bool] = False
    #: Whether it trains a masked model for its states alone, on texts of any length.
    trains_encoder: ClassVar[bool] = False
    #: The evaluation metrics that come from its own terms. They are reported by default.
    metrics: ClassVar[tuple[str, ...]] = ()
    #: The term whose sign says whether a pair is ranked right.
    margin_term: ClassVar[str] = "rewards/margins"

    @property
    @abstractmethod
    def rows(self) -> RowNeeds:
        """The rows that it trains on."""

    @property
    def needed_critic(self) -> Critic | None:
        return None

    @property
    def needed_rival(self) -> Rival | None:
        return None

    @property
    def scores_prefixes(self) -> bool:
        """Whether the classifier or discriminator that it trains learns to judge unfinished texts too."""
        return False

    @property
    def other_writer(self) -> str | None:
        """A frozen model that writes in the place of the one that is trained."""
        return None

    @property
    def writes(self) -> bool:
        """Whether it takes `decoder`."""
        return self.default_decoder is not None

    def check_backbone(self, files: ModelSource, limit: int | None) -> None:
        """Refuse a model that it cannot train, before weights load. `limit` is its context."""
        files.require_no_diffusion() if self.trains_classifier else files.require_language_model()

    def check(self, decoder: Decoder) -> None:
        """Refuse a decoder's options under which it would be wrong."""

    @property
    def needs_reference(self) -> bool:
        """Whether it asks the starting model about text that is written during the run."""
        return False

    @abstractmethod
    def updates(self, batch: Batch, run: Run) -> Updates:
        """The optimizer steps to make for one round's batch."""

    def evaluate(self, batch: Batch, run: Run) -> tuple[Batch, Terms]:
        """Terms for held-out rows, with the batch that they are about. By default, the first update's."""
        update = next(self.updates(batch, run))
        return update.batch, update.player.measure(update.batch, update.objective)

    def reference_batches(self, batch: Batch, run: Run) -> list[Batch]:
        """All that `updates` will ask `run.reference.logp` about, for runs that must ask before they train."""
        return []
