"""The one training loop."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from statistics import fmean
from typing import Any

import torch

from alignkit.config.schema import Train
from alignkit.core.batch import Batch
from alignkit.core.hashing import derive_seed
from alignkit.core.terms import Metrics
from alignkit.core.user_code import no_silent_exit
from alignkit.data.step_batches import StepBatches
from alignkit.distributed.context import DistributedContext
from alignkit.engine.checkpoints import Checkpoints, Snapshot
from alignkit.engine.evaluator import Evaluator, flatten
from alignkit.engine.method import Method
from alignkit.engine.preemption import Preemption
from alignkit.engine.run import POLICY, Run, Step
from alignkit.engine.schedule import rate_factors, total_steps
from alignkit.engine.tracking import ProgressBar, Tracker
from alignkit.rollouts.collector import CALIBRATION_SAMPLES

logger = logging.getLogger(__name__)


@dataclass
class Progress:
    """Checkpoints fall between rounds, and all randomness derives from the round, so this is all there is to save."""

    step: int = 0
    num_tokens: int = 0
    train_seconds: float = 0.0
    #: Why the method ended the run before its last round.
    stop_reason: str | None = None
    eval_on_start: dict[str, Any] = field(default_factory=dict)
    #: The round's `metrics` and `samples`, from its last step until they are logged with its evaluation.
    unreported: dict[str, Any] | None = None


@dataclass
class Trainer:
    method: Method
    run: Run
    options: Train
    batches: StepBatches
    evaluator: Evaluator | None
    checkpoints: Checkpoints
    tracker: Tracker
    ranks: DistributedContext

    def __post_init__(self) -> None:
        self.total = total_steps(self.options, self.batches.per_epoch)
        self.progress = Progress()
        #: The newest evaluation.
        self.latest_evaluation: dict[str, Any] = {}
        self._preemption = Preemption(self.checkpoints, self.ranks)

    @no_silent_exit()
    def train(self) -> None:
        """Train from the newest checkpoint to the last round."""
        with self._timed():
            self._score_reference_ahead()
        if not self._resume():
            self._start()
        self.tracker.cut_back(self.progress.step - bool(self.progress.unreported))
        factor, self._saved_at = rate_factors(self.options, self.total), time.monotonic()
        bar = ProgressBar(self.progress.step, self.total, self.method.progress_metrics, self.ranks.is_main)

        def farewell() -> None:
            bar.close()
            self.tracker.interrupt()

        with bar.shown(), self._preemption.watching(farewell):
            if self.progress.unreported:
                self._report(self._snapshot())
            elif self._finished and self.evaluator:  # killed between the last checkpoint and the summary
                self.latest_evaluation = self._evaluate()
            while not self._finished:
                self._report(self._round(factor(self.progress.step), bar))
        if self.progress.stop_reason:
            logger.warning(
                "Stopped after round %d of %d: %s", self.progress.step, self.total, self.progress.stop_reason
            )

    def _round(self, factor: float, bar: ProgressBar) -> Snapshot:
        progress = self.progress
        seed, elapsed = derive_seed(self.options.seed, progress.step), progress.step / max(self.total - 1, 1)
        current = self.run.step = Step(seed, progress.step, training=True, progress=elapsed)
        torch.manual_seed(self.run.seed("dropout", self.ranks.rank))
        with self._timed():
            metrics, tokens = self._learn(self.batches[progress.step], factor)
        progress.step += 1
        progress.num_tokens += tokens
        progress.stop_reason = current.stop_reason
        metrics |= current.metrics | {
            "learning_rate": factor * self.run.policy.strategy.peak_learning_rate,
            "epoch": progress.step / self.batches.per_epoch,
            "num_tokens": progress.num_tokens,
        }
        progress.unreported = {"metrics": metrics, "samples": current.samples}
        with self._timed():
            self._preemption.keep(snapshot := self._snapshot())
        bar.advance(progress.step, tokens, metrics)
        return snapshot

    def _report(self, snapshot: Snapshot) -> None:
        """Evaluate, log and save the round that has just been learnt, as far as each is due."""
        progress, minutes = self.progress, self.options.save_minutes
        assert progress.unreported is not None
        metrics, samples = progress.unreported["metrics"], progress.unreported["samples"]
        saves = self._due(self.options.save_steps) or bool(
            minutes and self.ranks.on_main(lambda: time.monotonic() - self._saved_at >= 60 * minutes)
        )
        evaluates = self.evaluator and self._due(self.options.eval_steps)
        if evaluates:
            if saves:  # a judge may fail
                self._save(snapshot)
            self.latest_evaluation = self._evaluate()
            metrics |= flatten(self.latest_evaluation)
        self.tracker.write(progress.step, metrics, samples)
        progress.unreported = snapshot.state["progress"]["unreported"] = None
        if saves and not evaluates:
            self._save(snapshot)

    def _save(self, snapshot: Snapshot) -> None:
        with self._timed():
            self._preemption.save(snapshot)
        self._saved_at = time.monotonic()

    def _snapshot(self) -> Snapshot:
        return self.checkpoints.snapshot(self.progress.step, asdict(self.progress) | {"state": self.run.state})

    def _learn(self, batch: Batch, factor: float) -> tuple[Metrics, int]:
        """Make the method's updates. Returns their mean metrics, and the tokens that they read."""
        history: list[Metrics] = []
        tokens, prefixes = 0, {learner: f"{name}/" for name, learner in self.run.learners.items() if name != POLICY}
        updates = self.method.updates(batch, self.run)
        update = next(updates, None)
        if update is not None:
            self._warn_of_idle_ranks(len(update.batch))
        while update is not None:
            learner = update.player
            result = learner.learn(update, factor * learner.strategy.peak_learning_rate, self._preemption.before_step)
            history.append({prefixes.get(learner, "") + name: value for name, value in result.items()})
            tokens += sum(len(s) for part, _ in update.parts for group in part.groups for s in group.sequences)
            try:
                update = updates.send(result)
            except StopIteration:
                update = None
        names = dict.fromkeys(chain.from_iterable(history))
        return {name: fmean(metrics[name] for metrics in history if name in metrics) for name in names}, tokens

    def _warn_of_idle_ranks(self, rows: int) -> None:
        if rows < self.ranks.size and self.progress.step == 0:
            logger.warning(
                "An update has %d rows for %d processes, so some idle. Raise train.global_batch_size, or launch fewer.",
                *(rows, self.ranks.size),
            )

    def _score_reference_ahead(self) -> None:
        """Before a checkpoint is loaded, a model with all weights trained is still its own reference."""
        if self.run.reference.always_available:
            return
        held_out = self.evaluator.batches.one_epoch() if self.evaluator else ()
        for i, batch in enumerate(chain(map(self.batches.__getitem__, range(self.total)), held_out)):
            if not (needed := self.method.reference_batches(batch, self.run)):
                return
            if i % 100 == 0:
                logger.info("Scoring with the starting model, which is the reference: batch %d", i + 1)
            for part in needed:
                self.run.reference.logp(part)

    def _resume(self) -> bool:
        if (saved := self.checkpoints.restore()) is None:
            return False
        self.run.state.update(saved.pop("state"))
        saved["train_seconds"] += self.progress.train_seconds
        self.progress = Progress(**saved)
        logger.info("Resuming after round %d of %d.", self.progress.step, self.total)
        return True

    def _start(self) -> None:
        """What only the starting policy can do."""
        rollouts = self.run.rollouts
        if rollouts and rollouts.rewards.normalised:
            prompts = islice(
                (group for batch in self.batches.one_epoch() for group in batch.groups), CALIBRATION_SAMPLES
            )
            with self._timed():
                seed = derive_seed(self.options.seed, "calibration")
                self.run.state["reward_scales"] = rollouts.fit_scales(Batch(list(prompts)), seed)
        if self.options.eval_on_start:
            self.progress.eval_on_start = self._evaluate()
            self.tracker.forward(0, flatten(self.progress.eval_on_start))

    def _evaluate(self) -> dict[str, Any]:
        assert self.evaluator is not None
        figures = self.evaluator(self.method, self.run, self.progress.step)
        shown = (f"{key} {value:.4g}" for key, value in flatten(figures).items() if "/" not in key)
        logger.info("After round %d: %s", self.progress.step, ", ".join(shown))
        return figures

    @property
    def _finished(self) -> bool:
        return self.progress.step >= self.total or self.progress.stop_reason is not None

    def _due(self, interval: int | None) -> bool:
        return self._finished or (interval is not None and self.progress.step % interval == 0)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.progress.train_seconds += time.monotonic() - started
