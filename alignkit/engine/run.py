"""What the engine offers a method."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from alignkit.core.batch import Batch
from alignkit.core.hashing import derive_seed
from alignkit.data.encoder import Encoder
from alignkit.decoding.decoder import Completion, Context
from alignkit.engine.arena import Arena
from alignkit.engine.means import Metrics
from alignkit.engine.player import Player
from alignkit.engine.reference import Reference
from alignkit.engine.rollouts import Rollouts, Writer, warn_of_runaway
from alignkit.evaluation.repetition import seq_rep
from alignkit.retrieval.index import Index


@dataclass
class Round:
    """The round under way, or a batch of an evaluation."""

    #: All its randomness derives from this.
    seed: int
    #: Rounds trained before it.
    step: int = 0
    training: bool = False
    #: From 0 in the first round to 1 in the last.
    progress: float = 1.0
    #: Logged beside the metrics of its updates.
    metrics: Metrics = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    #: Why the run ends with this round, if it does.
    stop_reason: str | None = None


@dataclass
class Run:
    """Every rank runs the method on the whole round, and gets the same answers from here."""

    policy: Player
    reference: Reference
    encoder: Encoder
    #: Tokens of prompt plus answer.
    max_length: int
    context: Context
    #: Only a method with a decoder has the first, and only an online one the second.
    writer: Writer | None = None
    rollouts: Rollouts | None = None
    #: Only a method that sets generated text against human text has it.
    arena: Arena | None = None
    #: Only a method that retrieves has it.
    index: Index | None = None
    #: A GAN's other players.
    rivals: dict[str, Player] = field(default_factory=dict)
    #: What is carried from round to round, as JSON values. It goes into the checkpoint.
    state: dict[str, Any] = field(default_factory=dict)
    round: Round = field(default_factory=lambda: Round(0))

    @property
    def players(self) -> dict[str, Player]:
        return {"policy": self.policy} | self.rivals

    @property
    def temperature(self) -> float:
        return self.rollouts.temperature if self.rollouts else 1.0

    @property
    def stop_tokens(self) -> frozenset[int]:
        return self.context.stop_tokens

    @property
    def max_new_tokens(self) -> int:
        assert self.writer is not None
        return self.writer.max_new_tokens

    def seed(self, *purpose: object) -> int:
        return derive_seed(self.round.seed, *purpose)

    def write(self, prompts: Batch) -> list[Completion]:
        """One answer to each prompt, without a reward."""
        assert self.writer is not None
        completions = self.writer(prompts, 1, self.seed("write"))
        repetition = [seq_rep(completion.tokens) for completion in completions]
        self.round.metrics |= {
            "completions/mean_length": fmean(len(completion.tokens) for completion in completions),
            "completions/stop_rate": fmean(completion.finished for completion in completions),
            "completions/repetition": fmean(repetition),
        }
        worst = repetition.index(max(repetition))
        prompt = self.context.tokenizer.decode(list(prompts.groups[worst].prompt))
        self.round.samples.append({"prompt": prompt, "completion": completions[worst].text})
        return completions

    def sample(self, prompts: Batch, count: int = 1) -> Batch:
        """`count` rewarded answers to each prompt, each in a group of its own: see `Rollout.batch`."""
        assert self.rollouts is not None
        rollout = self.rollouts(prompts, count, self.seed("sample"), self.round.step, self.state.get("reward_scales"))
        self.round.metrics |= rollout.metrics()
        self.round.samples += rollout.extremes()
        if self.round.training:
            warn_of_runaway(self.state, self.round.metrics)
        return rollout.batch

    def log(self, metrics: dict[str, Any]) -> None:
        self.round.metrics |= {name: float(value) for name, value in metrics.items()}

    def stop(self, reason: str) -> None:
        """End the run after this round, as a finished one."""
        self.round.stop_reason = reason
