"""For online methods: the policy's own answers to a round's prompts, with their rewards."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch

from alignkit.core.batch import Batch
from alignkit.core.groups import Answer
from alignkit.core.hashing import derive_seed
from alignkit.core.terms import Metrics, answers
from alignkit.data.formats.completion_columns import as_columns
from alignkit.decoding.decoder import Completion, Request
from alignkit.decoding.sampler import Sampler
from alignkit.evaluation.repetition import seq_rep
from alignkit.rewards.combined import Rewards, Scales
from alignkit.rewards.scorer import RewardInput

logger = logging.getLogger(__name__)

#: Answers of the starting policy on which a reward is normalised.
CALIBRATION_SAMPLES = 256
#: Rounds that are averaged at the start of a run and at its present, to tell a runaway from noise.
TREND_ROUNDS = 5


@dataclass(frozen=True)
class Rollout:
    #: One group an answer, a prompt's answers side by side. Its fields are `reward`, `finished`, `repetition`, and
    #: `rewards/NAME` for each source.
    batch: Batch
    samples: list[RewardInput]

    def metrics(self) -> Metrics:
        batch, rewards = self.batch, self.batch["reward"]
        figures = {
            "reward": rewards.mean(),
            "reward_std": rewards.std(correction=0),
            **{f"{name}/mean": batch[name].nanmean() for name in batch.fields if name.startswith("rewards/")},
            "completions/mean_length": batch.lengths.float().mean(),
            "completions/stop_rate": batch["finished"].mean(),
            "completions/repetition": batch["repetition"].mean(),
        }
        return {name: float(value) for name, value in figures.items() if not value.isnan()}

    def extremes(self) -> list[dict[str, Any]]:
        """The best and the worst answer, to be read by the user."""
        rewards = self.batch["reward"]
        return [
            {
                "prompt": self.samples[i].row["prompt"],
                **as_columns(self.samples[i].message),
                "reward": float(rewards[i]),
            }
            for i in dict.fromkeys([int(rewards.argmax()), int(rewards.argmin())])
        ]


@dataclass(frozen=True)
class CompletionGenerator:
    """Has the policy answer with the recipe's decoder."""

    sampler: Sampler
    max_new_tokens: int
    max_length: int

    def __call__(self, prompts: Batch, count: int, seed: int) -> list[Completion]:
        """A prompt's `count` answers stand side by side."""
        return self.sampler(
            [
                Request(group.prompt, derive_seed(seed, place, k), self.max_length, group.row, group.origin)
                for place, group in enumerate(prompts.groups)
                for k in range(count)
            ]
        )


@dataclass(frozen=True)
class Rollouts:
    write: CompletionGenerator
    rewards: Rewards
    #: Every log-probability of these answers must be taken at it.
    temperature: float

    def __call__(self, prompts: Batch, count: int, seed: int, step: int, scales: Scales | None) -> Rollout:
        completions, samples = self._sample(prompts, count, seed)
        rewarded = self.rewards(samples, step, scales)
        groups = [
            replace(prompts.groups[i // count], answers=(Answer(completion.tokens),))
            for i, completion in enumerate(completions)
        ]
        fields = {f"rewards/{name}": values for name, values in rewarded.parts.items()} | {
            "reward": rewarded.total,
            "finished": torch.tensor([float(completion.finished) for completion in completions]),
            "repetition": torch.tensor([seq_rep(completion.tokens) for completion in completions]),
        }
        return Rollout(Batch(groups).attach(answers, **fields), samples)

    def fit_scales(self, prompts: Batch, seed: int) -> Scales:
        count = max(CALIBRATION_SAMPLES // len(prompts), 1)
        return self.rewards.fit_scales(self._sample(prompts, count, seed)[1])

    def _sample(self, prompts: Batch, count: int, seed: int) -> tuple[list[Completion], list[RewardInput]]:
        completions = self.write(prompts, count, seed)
        groups = [group for group in prompts.groups for _ in range(count)]
        return completions, [
            RewardInput(g.row, c.message, c.tokens, g.origin) for g, c in zip(groups, completions, strict=True)
        ]


def warn_of_runaway(state: dict[str, Any], metrics: Metrics) -> None:
    """Say so, once for each symptom, when reward has risen together with length or repetition."""
    trend = state.setdefault("trend", {"start": [], "present": [], "warned": []})
    row = [metrics[name] for name in ("reward", "completions/mean_length", "completions/repetition")]
    trend["start"] = [*trend["start"], row][:TREND_ROUNDS]
    trend["present"] = [*trend["present"], row][-TREND_ROUNDS:]
    (reward0, length0, repetition0), (reward, length, repetition) = _means(trend["start"]), _means(trend["present"])
    symptoms = {
        "length": (length0, length, not length0 / 2 <= length <= length0 * 1.5),
        "repetition": (repetition0, repetition, repetition > repetition0 + 0.1),
    }
    for name, (before, now, runs_away) in symptoms.items():
        if runs_away and reward > reward0 and name not in trend["warned"]:
            trend["warned"].append(name)
            logger.warning(
                "Reward rose from %.3g to %.3g while the answers' %s went from %.3g to %.3g. The policy may be gaming "
                "the reward: read samples.jsonl, and raise the KL penalty or mend the reward.",
                *(reward0, reward, name, before, now),
            )


def _means(rows: Sequence[Sequence[float]]) -> list[float]:
    return [fmean(column) for column in zip(*rows, strict=True)]
