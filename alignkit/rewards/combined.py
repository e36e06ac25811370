"""A recipe's `reward`: the weighted sum of its sources."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from alignkit.config.schema import Reward
from alignkit.core.errors import UserError
from alignkit.core.hashing import fingerprint
from alignkit.core.ranks import Ranks
from alignkit.models.loading import Loader
from alignkit.models.locate import ModelSource
from alignkit.models.runner import ModelRunner
from alignkit.rewards.classifiers import ClassifierScorer
from alignkit.rewards.functions import FunctionScorer, names_function
from alignkit.rewards.scorer import RewardInput, Scorer

logger = logging.getLogger(__name__)

#: For each normalised source, the mean and standard deviation of its values on the starting policy's samples.
Scales = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Rewarded:
    #: [samples]
    total: Tensor
    #: Each source's own values, NaN where it does not apply. [samples]
    parts: dict[str, Tensor]

    @property
    def applies(self) -> Tensor:
        """Whether any source scored the sample. [samples]"""
        return ~torch.stack(list(self.parts.values())).isnan().all(0)


class Rewards:
    """Creating it checks every source. No weights load before `connect`."""

    def __init__(
        self, options: Sequence[Reward], trust_remote_code: bool = False, key: str = "reward", today: str | None = None
    ) -> None:
        """`key` is what messages call the sources. `today` is the date for chat templates that write one."""
        self._key, self._connected = key, False
        self.scorers: dict[str, Scorer] = {}
        self.options: dict[str, Reward] = {}
        modules: dict[str, Any] = {}
        for option in options:
            is_function = names_function(option.source)
            scorer = (
                FunctionScorer(option.source, modules, key)
                if is_function
                else ClassifierScorer.named(option, trust_remote_code, today)
            )
            if is_function and (option.label or option.probability):
                raise UserError(f"{key}: `label` and `probability` are for models, and {scorer.name} is a function.")
            name = option.name or scorer.name
            if name in self.scorers:
                raise UserError(f"{key}: two sources are called `{name}`. Give one a `name` of its own.")
            self.scorers[name], self.options[name] = scorer, option
        self._warned = False

    @classmethod
    def of(cls, scorer: ClassifierScorer) -> "Rewards":
        """One model that is loaded already."""
        rewards = cls([])
        rewards.scorers[scorer.name], rewards.options[scorer.name] = scorer, Reward(source=scorer.name)
        return rewards

    @property
    def fingerprint(self) -> str:
        settings = [
            option.model_dump(exclude={"source", "name"}, exclude_defaults=True) for option in self.options.values()
        ]
        return fingerprint([scorer.fingerprint for scorer in self.scorers.values()], settings)

    @property
    def code(self) -> str:
        """Stands for the functions' text, which may change only while the work is unfinished."""
        return fingerprint([function.code for function in self._functions])

    @property
    def models(self) -> dict[str, ModelSource]:
        return {name: scorer.files for name, scorer in self.scorers.items() if isinstance(scorer, ClassifierScorer)}

    @property
    def columns(self) -> set[str]:
        """The columns that the functions name as parameters."""
        return {parameter.name for function in self._functions for parameter in function.named_columns}

    def require_columns(self, columns: Collection[str], where: str) -> None:
        """Refuse the rows called `where`, which have `columns`, if a function needs another one."""
        for function in self._functions:
            function.require_columns(columns, where)

    @property
    def _functions(self) -> list[FunctionScorer]:
        return [scorer for scorer in self.scorers.values() if isinstance(scorer, FunctionScorer)]

    @property
    def normalised(self) -> list[str]:
        return [name for name, option in self.options.items() if option.normalize]

    def refuse_normalised(self) -> None:
        if self.normalised:
            raise UserError(f"{self._key}: `normalize` needs a run's starting policy. Set each source's `weight`.")

    def load(self, loader: Loader, budget: int | str = "auto") -> None:
        """Load the models, once, for inference on this process alone."""
        if not self._connected:
            self.connect(lambda name: loader.alone(loader.classifier(self.models[name]), budget), Ranks())

    def unload(self) -> None:
        for scorer in self.scorers.values():
            vars(scorer).pop("runner", None)
        self._connected = False

    def connect(self, executor_of: Callable[[str], ModelRunner], ranks: Ranks) -> None:
        """`executor_of` gives the loaded network for each name in `models`."""
        for name, scorer in self.scorers.items():
            if isinstance(scorer, ClassifierScorer):
                scorer.runner = executor_of(name)
            elif isinstance(scorer, FunctionScorer):
                scorer.ranks = ranks
        self._connected = True

    def __call__(self, samples: Sequence[RewardInput], step: int = 0, scales: Scales | None = None) -> Rewarded:
        parts, total = {}, torch.zeros(len(samples))
        for name, scorer in self.scorers.items():
            parts[name] = torch.tensor([torch.nan if value is None else value for value in scorer(samples, step)])
            mean, deviation = (scales or {}).get(name, (0.0, 1.0))
            total += self.options[name].weight * ((parts[name] - mean) / deviation).nan_to_num(nan=0.0)
        rewarded = Rewarded(total, parts)
        if not rewarded.applies.all() and not self._warned:
            self._warned = True
            logger.warning(
                "No reward applies to %s. Such answers get 0, or no vote.",
                samples[int(rewarded.applies.int().argmin())],
            )
        return rewarded

    def fit_scales(self, samples: Sequence[RewardInput]) -> dict[str, list[float]]:
        """What makes these samples score mean 0 and standard deviation 1 under each normalised source."""
        scales = {}
        for name in self.normalised:
            values = torch.tensor([value for value in self.scorers[name](samples, 0) if value is not None] or [0.0])
            deviation = float(values.std(correction=0))
            scales[name] = [float(values.mean()), deviation if deviation > 1e-6 else 1.0]
        return scales
