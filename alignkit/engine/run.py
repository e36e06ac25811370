"""What the engine offers a method."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from alignkit.core.batch import Batch
from alignkit.core.hashing import derive_seed
from alignkit.data.rendering.renderer import Renderer
from alignkit.decoding.decoder import Completion, Context
from alignkit.engine.learner import Learner
from alignkit.engine.means import Metrics
from alignkit.engine.reference import Reference
from alignkit.evaluation.repetition import seq_rep
from alignkit.research.gan.context import GANContext
from alignkit.research.retrieval.index import Index
from alignkit.rollouts.collector import CompletionGenerator, Rollouts, warn_of_runaway


@dataclass
class Step:
    """The round under way, or a batch of an evaluation."""

    #: All its randomness derives from this.
    seed: int
    #: Rounds trained before it.
    index: int = 0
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

    policy: Learner
    reference: Reference
    renderer: Renderer
    #: Tokens of prompt plus answer.
    max_length: int
    context: Context
    #: Only a method with a decoder has the first, and only an online one the second.
    generator: CompletionGenerator | None = None
    rollouts: Rollouts | None = None
    #: Only a method that sets generated text against human text has it.
    gan: GANContext | None = None
    #: Only a method that retrieves has it.
    index: Index | None = None
    #: A GAN's other players.
    rivals: dict[str, Learner] = field(default_factory=dict)
    #: What is carried from round to round, as JSON values. It goes into the checkpoint.
    state: dict[str, Any] = field(default_factory=dict)
    step: Step = field(default_factory=lambda: Step(0))

    @property
    def learners(self) -> dict[str, Learner]:
        return {"policy": self.policy} | self.rivals

    @property
    def temperature(self) -> float:
        return self.rollouts.temperature if self.rollouts else 1.0

    @property
    def stop_tokens(self) -> frozenset[int]:
        return self.context.stop_tokens

    @property
    def max_new_tokens(self) -> int:
        assert self.generator is not None
        return self.generator.max_new_tokens

    def seed(self, *purpose: object) -> int:
        return derive_seed(self.step.seed, *purpose)

    def generate(self, prompts: Batch) -> list[Completion]:
        """One answer to each prompt, without a reward."""
        assert self.generator is not None
        completions = self.generator(prompts, 1, self.seed("write"))
        repetition = [seq_rep(completion.tokens) for completion in completions]
        self.step.metrics |= {
            "completions/mean_length": fmean(len(completion.tokens) for completion in completions),
            "completions/stop_rate": fmean(completion.finished for completion in completions),
            "completions/repetition": fmean(repetition),
        }
        worst = repetition.index(max(repetition))
        prompt = self.context.tokenizer.decode(list(prompts.groups[worst].prompt))
        self.step.samples.append({"prompt": prompt, "completion": completions[worst].text})
        return completions

    def sample(self, prompts: Batch, count: int = 1) -> Batch:
        """`count` rewarded answers to each prompt, each in a group of its own: see `Rollout.batch`."""
        assert self.rollouts is not None
        rollout = self.rollouts(prompts, count, self.seed("sample"), self.step.index, self.state.get("reward_scales"))
        self.step.metrics |= rollout.metrics()
        self.step.samples += rollout.extremes()
        if self.step.training:
            warn_of_runaway(self.state, self.step.metrics)
        return rollout.batch

    def log(self, metrics: dict[str, Any]) -> None:
        self.step.metrics |= {name: float(value) for name, value in metrics.items()}

    def stop(self, reason: str) -> None:
        """End the run after this round, as a finished one."""
        self.step.stop_reason = reason
