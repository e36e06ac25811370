"""What all systems of an evaluation share: the cases, their resamples, and the models that judge."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch

from alignkit.config.schema import Eval, Model, Reward, Rewards
from alignkit.core.errors import UserError
from alignkit.data.conversation import Message
from alignkit.evaluation.bootstrap import Bootstrap, MetricValue
from alignkit.evaluation.candidates import Candidate
from alignkit.evaluation.embeddings import Embeddings
from alignkit.evaluation.examples import EvalExample, Splitter, clusters
from alignkit.evaluation.fluency import Reader
from alignkit.evaluation.judges import ModelJudge, ScorerJudge
from alignkit.models.embedder import Embedder
from alignkit.models.loading import Loader
from alignkit.models.locate import ModelSource, locate
from alignkit.rewards import combined
from alignkit.rewards.functions import names_function

MetricValues = dict[str, MetricValue]


class EvaluationContext:
    """Asking for a judge or an embedder checks it. Its weights load when it is first used."""

    #: The system that the others play against.
    opponent: Candidate

    def __init__(
        self,
        cases: Sequence[EvalExample],
        split: Splitter,
        options: Eval,
        device: torch.device,
        trust_remote_code: bool,
    ) -> None:
        self.cases, self.split, self.options = cases, split, options
        self._trusted = trust_remote_code
        self._loader = Loader(Model(name="-"), device)
        #: Of the judges and embedders that have been asked for.
        self.models: list[ModelSource] = []
        #: The columns that the functions which have been asked for read.
        self.columns: set[str] = set()
        #: By their metric's name, once they are trained.
        self.trained_judges: dict[str, ScorerJudge] = {}
        self._functions: dict[str, ScorerJudge] = {}

    @cached_property
    def bootstrap(self) -> Bootstrap:
        return Bootstrap(clusters(self.cases))

    @cached_property
    def references(self) -> list[list[str]]:
        """For each case, the references of all rows with its prompt."""
        keys, pooled = clusters(self.cases), dict[int, list[str]]()
        for key, case in zip(keys, self.cases, strict=True):
            pooled.setdefault(key, []).extend(case.references)
        return [pooled[key] for key in keys]

    @cached_property
    def reward(self) -> ScorerJudge:
        return self.scorer(self.options.reward, "reward")

    @cached_property
    def judge(self) -> ScorerJudge | ModelJudge:
        sources = [option.source for option in self.options.judge or ()]
        if len(sources) == 1 and not names_function(sources[0]) and not (files := self._locate(sources[0])).has_head:
            return ModelJudge(files, self._loader)
        return self.scorer(self.options.judge, "judge")

    @cached_property
    def reader(self) -> Reader:
        return Reader(self._locate(self.options.fluency_model), self._loader)

    @cached_property
    def sentence_embedder(self) -> Embeddings:
        return Embeddings(Embedder(self._locate(self.options.coherence_model), self._loader, "mean"))

    @cached_property
    def mauve_embedder(self) -> Embeddings:
        return Embeddings(Embedder(self._locate(self.options.mauve_model), self._loader, "last"))

    def each(self, system: Candidate, measure: Callable[[str], float]) -> np.ndarray:
        """A number for each of the system's answers; NaN for a row that has no reference to stand as one."""
        return np.array([np.nan if text is None else measure(text) for text in system.texts], dtype=float)

    def spread(self, places: Sequence[int], values: Sequence[object] | np.ndarray) -> np.ndarray:
        """The values of some cases, as an array over all, with NaN for the others."""
        table = np.full((len(self.cases), *np.shape(values)[1:]), np.nan)  # type: ignore[arg-type]
        table[list(places)] = values
        return table

    def scorer(self, sources: Rewards | None, key: str) -> ScorerJudge:
        if not sources:
            raise UserError(f"`{key}` is not set. Name a reward model, a classifier, or file.py:function.")
        rewards = combined.Rewards(sources, self._trusted, key)
        rewards.refuse_normalised()
        rewards.require_columns({str(name) for case in self.cases for name in case.row}, "The evaluation's data")
        self.columns |= rewards.columns
        self.models += rewards.models.values()
        return ScorerJudge(rewards, self._loader, self.split)

    def function(self, name: str) -> ScorerJudge:
        """A user's own metric."""
        if name not in self._functions:
            self._functions[name] = self.scorer([Reward(source=name)], "metrics")
        return self._functions[name]

    def _locate(self, name: str) -> ModelSource:
        self.models.append(locate(name, trust_remote_code=self._trusted))
        return self.models[-1]


def answered(system: Candidate) -> dict[int, str]:
    """The system's answers, by their case's place."""
    return {place: text for place, text in enumerate(system.texts) if text is not None}


def answered_turns(system: Candidate) -> dict[int, Message]:
    """The system's answers with their reasoning and tool calls apart, by their case's index."""
    return {index: turn for index, turn in enumerate(system.turns) if turn is not None}
