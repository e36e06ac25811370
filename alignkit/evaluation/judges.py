"""Who says which of two answers is better: a scorer, or a language model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group
from alignkit.data.conversation import Message
from alignkit.data.formats.parsing import Example
from alignkit.data.rendering.renderer import Renderer
from alignkit.evaluation.examples import EvalExample, Splitter
from alignkit.models.loading import Loader
from alignkit.models.locate import ModelSource
from alignkit.models.policy import answer_logp
from alignkit.models.runner import ModelRunner
from alignkit.models.tokenizer import context_length, load_tokenizer
from alignkit.rewards.combined import Rewards
from alignkit.rewards.scorer import RewardInput

QUESTION = (
    "Here are a request and two answers to it.\n\n[Request]\n{}\n\n[Answer A]\n{}\n\n[Answer B]\n{}\n\n"
    "Which answer is more helpful, correct and clear? Ignore their order and length. Reply with A or B alone."
)
#: Tokens for the question's own words and its chat template.
RESERVE = 160

#: A case, and the two answers to it.
Match = tuple[EvalExample, Message, Message]


@dataclass(frozen=True)
class ScorerJudge:
    """It scores each answer alone, so their order cannot matter."""

    rewards: Rewards
    loader: Loader
    split: Splitter

    def scores(self, answers: Sequence[tuple[EvalExample, Message]]) -> np.ndarray:
        """NaN where no source applies."""
        self.rewards.load(self.loader)
        samples = [RewardInput(case.row, turn, self.split.ids(turn.text), case.origin) for case, turn in answers]
        rewarded = self.rewards(samples)
        return np.where(rewarded.applies.numpy(), rewarded.total.numpy(), np.nan)

    def __call__(self, matches: Sequence[Match]) -> np.ndarray:
        """The first answers' results: 1, 0, or 0.5 for a tie."""
        first, second = self.scores([(case, turn) for case, *turns in matches for turn in turns]).reshape(-1, 2).T
        return np.divide(np.sign(first - second) + 1, 2)


class ModelJudge:
    """It is asked in both orders, and its likelier letter is its verdict. If the two differ, that is a tie."""

    def __init__(self, files: ModelSource, loader: Loader) -> None:
        files.require_language_model()
        self._files, self._loader, self._tokenizer = files, loader, load_tokenizer(files)
        self._renderer = Renderer(self._tokenizer)
        self._room = (context_length(files, self._tokenizer) or 1 << 20) - RESERVE

    def __call__(self, matches: Sequence[Match]) -> np.ndarray:
        groups = []
        for case, first, second in matches:
            groups.append(self._ask(case.prompt_text, first.text, second.text))
            groups.append(self._ask(case.prompt_text, second.text, first.text))
        logp = self._runner.measure(Batch(groups), answer_logp)["logp"].values.numpy().reshape(-1, 2, 2)
        forward, backward = np.sign(logp[..., 0] - logp[..., 1]).T
        return np.where(forward == -backward, (forward + 1) / 2, 0.5)

    @cached_property
    def _runner(self) -> ModelRunner:
        return self._loader.alone(self._loader.policy(self._files))

    def _ask(self, *texts: str) -> Group:
        ends = [[0, *(end for _, end in Splitter(self._tokenizer).with_ends(text))] for text in texts]
        if sum(map(len, ends)) > self._room:  # each gets a third: the request's end, and the answers' starts
            third = max(self._room // 3, 1)
            texts = (texts[0][ends[0][-third:][0] :], *(texts[i][: ends[i][:third][-1]] for i in (1, 2)))
        question, is_chat = QUESTION.format(*texts), bool(self._tokenizer.chat_template)
        asked = Example("prompt", [Message("user", question)] if is_chat else f"{question}\nReply:", [])
        letters = self._tokenizer(["A", "B"] if is_chat else [" A", " B"], add_special_tokens=False)["input_ids"]
        return Group(self._renderer.prompt(asked), tuple(Answer(tuple(letter)) for letter in letters))


def length_controlled(results: np.ndarray, extra_length: np.ndarray, weights: np.ndarray) -> float:
    """The win rate at equal length, from a logistic fit on tanh(extra length / its spread) (Dubois et al., 2024)."""
    spread = np.sqrt(np.mean(extra_length**2)) or 1.0
    features = np.column_stack([np.ones(len(results)), np.tanh(extra_length / spread)])
    # A weak prior keeps the fit finite where one side always wins. Where length could explain that too, it does.
    prior, fit = np.diag([0.05, 0.01]), np.zeros(2)
    for _ in range(50):
        chance = 1 / (1 + np.exp(-features @ fit))
        curvature = features.T * (weights * chance * (1 - chance)) @ features + prior
        step = np.linalg.solve(curvature, features.T @ (weights * (results - chance)) - prior @ fit)
        fit += step
        if np.abs(step).max() < 1e-6:
            break
    return float(1 / (1 + np.exp(-fit[0])))
