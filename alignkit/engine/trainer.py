"""The training loop, which is the same for every method.

A *step* takes `train.global_batch_size` rows and gives them to the method. The method yields one or more *updates*,
each of which is one optimizer step: DPO yields one, and PPO one for each of its epochs and mini-batches. After the
step, the trainer evaluates, logs and saves a checkpoint, as far as each is due.
"""

import json
import logging
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from statistics import fmean
from typing import Any

import torch

from alignkit.config.training import Train
from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.hashing import derive_seed
from alignkit.core.terms import Metrics
from alignkit.core.user_code import no_silent_exit
from alignkit.data.step_batches import StepBatches
from alignkit.distributed.context import DistributedContext
from alignkit.engine.checkpoints import Checkpoints, Snapshot
from alignkit.engine.evaluator import Evaluator, flatten
from alignkit.engine.learner import Update
from alignkit.engine.method import Method
from alignkit.engine.preemption import Preemption
from alignkit.engine.progress_bar import ProgressBar
from alignkit.engine.run import POLICY, Run, Step
from alignkit.engine.schedule import learning_rate_factors, total_steps
from alignkit.engine.tracking import Tracker
from alignkit.rollouts.collector import CALIBRATION_SAMPLES

logger = logging.getLogger(__name__)


@dataclass
class Progress:
    """How far a run has come. A checkpoint stores these fields under their names.

    Checkpoints fall between steps, and all randomness derives from the step's number, so no random state is saved.
    """

    #: The number of steps that have been trained.
    step: int = 0
    num_tokens: int = 0
    train_seconds: float = 0.0
    #: Why the method ended the run before its last step.
    stop_reason: str | None = None
    eval_on_start: dict[str, Any] = field(default_factory=dict)
    #: The `metrics` and `samples` of a step that has been trained and is not yet logged. A run that is stopped
    #: during that step's evaluation logs them when it resumes.
    unreported: dict[str, Any] | None = None


@dataclass
class Trainer:
    """Runs a method over the training batches, with evaluation, logging and checkpoints. Every rank has one."""

    method: Method
    run: Run
    options: Train
    batches: StepBatches
    evaluator: Evaluator | None
    checkpoints: Checkpoints
    tracker: Tracker
    ranks: DistributedContext

    def __post_init__(self) -> None:
        self.total_steps = total_steps(self.options, self.batches.per_epoch)
        self.progress = Progress()
        self.latest_evaluation: dict[str, Any] = {}
        self._has_had_gradient = False
        self._preemption = Preemption(self.checkpoints, self.ranks)

    @no_silent_exit()
    def train(self) -> None:
        """Train from the newest checkpoint, or from the start, to the last step."""
        with self._timed():
            self._precompute_reference()
        is_resumed = self._resume()
        if not is_resumed:
            self._before_first_step()
        progress = self.progress
        last_logged_step = progress.step - 1 if progress.unreported else progress.step
        self.tracker.forget_after(last_logged_step)

        learning_rate_factor = learning_rate_factors(self.options, self.total_steps)
        self._last_save_time = time.monotonic()
        bar = ProgressBar(progress.step, self.total_steps, self.method.progress_metrics, visible=self.ranks.is_main)

        def before_exit() -> None:
            bar.close()
            self.tracker.interrupt()

        with bar.shown(), self._preemption.watching(before_exit):
            if progress.unreported:
                self._finish_step(self._snapshot())
            elif self._finished and self.evaluator:  # it was killed between the last checkpoint and the summary
                self.latest_evaluation = self._evaluate()
            while not self._finished:
                snapshot = self._train_step(learning_rate_factor(progress.step), bar)
                self._finish_step(snapshot)
        if progress.stop_reason:
            logger.warning("Stopped after step %d of %d: %s", progress.step, self.total_steps, progress.stop_reason)
        elif not is_resumed and not self._has_had_gradient:
            logger.warning("No step had a gradient, so the model has learnt nothing. Look at metrics.jsonl.")

    def _train_step(self, learning_rate_factor: float, bar: ProgressBar) -> Snapshot:
        """Train on the next batch. Returns the state after it, from which a checkpoint can be written."""
        progress = self.progress
        step = Step(
            seed=derive_seed(self.options.seed, progress.step),
            index=progress.step,
            training=True,
            progress=progress.step / max(self.total_steps - 1, 1),
        )
        self.run.step = step
        torch.manual_seed(self.run.seed("dropout", self.ranks.rank))
        with self._timed():
            batch = self.batches[progress.step]
            metrics, num_tokens = self._apply_updates(batch, learning_rate_factor)

        progress.step += 1
        progress.num_tokens += num_tokens
        progress.stop_reason = step.stop_reason
        metrics |= step.metrics
        metrics["learning_rate"] = learning_rate_factor * self.run.policy.strategy.peak_learning_rate
        metrics["epoch"] = progress.step / self.batches.per_epoch
        metrics["num_tokens"] = progress.num_tokens
        progress.unreported = {"metrics": metrics, "samples": step.samples}

        with self._timed():
            snapshot = self._snapshot()
            self._preemption.step_completed(snapshot)
        bar.advance(progress.step, num_tokens, metrics)
        return snapshot

    def _apply_updates(self, batch: Batch, learning_rate_factor: float) -> tuple[Metrics, int]:
        """Make each optimizer step that the method yields. Returns their mean metrics and the tokens they read."""
        prefixes = {learner: "" if name == POLICY else f"{name}/" for name, learner in self.run.learners.items()}
        values_by_metric: dict[str, list[float]] = defaultdict(list)
        num_tokens = 0

        updates = self.method.updates(batch, self.run)
        if not isinstance(updates, Generator):
            raise UserError(f"`{type(self.method).__name__}.updates` should `yield` each Update, and not return it.")
        update = next(updates, None)
        if update is not None and self.progress.step == 0:
            self._warn_of_idle_ranks(update)
        while update is not None:
            learner = update.player
            learning_rate = learning_rate_factor * learner.strategy.peak_learning_rate
            update_metrics = learner.learn(update, learning_rate, self._preemption.before_optimizer_step)
            for name, value in update_metrics.items():
                values_by_metric[prefixes[learner] + name].append(value)
            num_tokens += update.num_tokens
            if update_metrics["grad_norm"] > 0:
                self._has_had_gradient = True
            try:
                update = updates.send(update_metrics)  # the method's `yield` returns these metrics
            except StopIteration:
                update = None
        return {name: fmean(values) for name, values in values_by_metric.items()}, num_tokens

    def _finish_step(self, snapshot: Snapshot) -> None:
        """Evaluate, log and save the step that has just been trained, as far as each is due."""
        progress = self.progress
        assert progress.unreported is not None
        metrics = progress.unreported["metrics"]
        samples = progress.unreported["samples"]
        should_save = self._is_due(self.options.save_steps) or self._save_minutes_have_passed()
        should_evaluate = self.evaluator is not None and self._is_due(self.options.eval_steps)

        if should_evaluate:
            if should_save:  # first, because a judge may fail
                self._save(snapshot)
            self.latest_evaluation = self._evaluate()
            metrics |= flatten(self.latest_evaluation)
        self.tracker.write(progress.step, metrics, samples)
        progress.unreported = None
        snapshot.state["progress"]["unreported"] = None
        if should_save and not should_evaluate:
            self._save(snapshot)

    def _precompute_reference(self) -> None:
        """Cache the reference model's log-probabilities for the whole run, if it cannot be asked later.

        With all weights trained and no frozen copy, the policy is its own reference only until its first optimizer
        step, or until a checkpoint is loaded into it.
        """
        if self.run.reference.always_available:
            return
        training_batches = (self.batches[index] for index in range(self.total_steps))
        held_out_batches = self.evaluator.batches.one_epoch() if self.evaluator else ()
        for index, batch in enumerate(chain(training_batches, held_out_batches)):
            needed = self.method.reference_batches(batch, self.run)
            if not needed:
                return
            if index % 100 == 0:
                logger.info("Computing the reference model's log-probabilities: batch %d", index + 1)
            for reference_batch in needed:
                self.run.reference.logp(reference_batch)

    def _resume(self) -> bool:
        """Load the newest checkpoint. Returns whether there was one."""
        saved = self.checkpoints.restore()
        if saved is None:
            return False
        self.run.state.update(saved.pop("state"))
        saved["train_seconds"] += self.progress.train_seconds
        self.progress = Progress(**saved)
        logger.info("Resuming after step %d of %d.", self.progress.step, self.total_steps)
        return True

    def _before_first_step(self) -> None:
        """Do what needs the untrained policy: fit the scales of normalised rewards, and evaluate if asked to."""
        rollouts = self.run.rollouts
        if rollouts and rollouts.rewards.normalised:
            all_prompts = chain.from_iterable(batch.groups for batch in self.batches.one_epoch())
            with self._timed():
                prompts = Batch(list(islice(all_prompts, CALIBRATION_SAMPLES)))
                seed = derive_seed(self.options.seed, "calibration")
                self.run.state["reward_scales"] = rollouts.fit_scales(prompts, seed)
        if self.options.eval_on_start:
            self.progress.eval_on_start = self._evaluate()
            self.tracker.forward(0, flatten(self.progress.eval_on_start))

    def _evaluate(self) -> dict[str, Any]:
        assert self.evaluator is not None
        training_state = self.run.state
        self.run.state = deepcopy(training_state)  # held-out rows must leave no trace in what the method has learnt
        try:
            evaluation = self.evaluator(self.method, self.run, self.progress.step)
        finally:
            self.run.state = training_state
        headline = [f"{name} {value:.4g}" for name, value in flatten(evaluation).items() if "/" not in name]
        logger.info("After step %d: %s", self.progress.step, ", ".join(headline))
        return evaluation

    def _snapshot(self) -> Snapshot:
        _require_json(self.run.state)
        return self.checkpoints.snapshot(self.progress.step, asdict(self.progress) | {"state": self.run.state})

    def _save(self, snapshot: Snapshot) -> None:
        with self._timed():
            self._preemption.save(snapshot)
        self._last_save_time = time.monotonic()

    def _warn_of_idle_ranks(self, update: Update) -> None:
        if len(update.batch) < self.ranks.size:
            logger.warning(
                "An update has %d rows for %d processes, so some idle. Raise train.global_batch_size, or launch fewer.",
                len(update.batch),
                self.ranks.size,
            )

    @property
    def _finished(self) -> bool:
        return self.progress.step >= self.total_steps or self.progress.stop_reason is not None

    def _is_due(self, interval: int | None) -> bool:
        """Whether something that happens every `interval` steps, and after the last, happens now."""
        return self._finished or (interval is not None and self.progress.step % interval == 0)

    def _save_minutes_have_passed(self) -> bool:
        """The main rank's clock decides for all."""
        minutes = self.options.save_minutes
        if not minutes:
            return False
        return self.ranks.on_main(lambda: time.monotonic() - self._last_save_time >= 60 * minutes)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """Count the time inside as training time."""
        started = time.monotonic()
        yield
        self.progress.train_seconds += time.monotonic() - started


def _require_json(state: dict[str, Any]) -> None:
    """Refuse a method's state that no checkpoint could store, without waiting for the first checkpoint."""
    for key, value in state.items():
        try:
            json.dumps(value)
        except TypeError as error:
            raise UserError(f"run.state[{key!r}] is no JSON value ({error}). Use .item() or .tolist().") from None
