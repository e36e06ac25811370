"""The options of `alignkit eval`."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, model_validator

from alignkit.config.fields import Location, OneOrMore, TokenBudget
from alignkit.config.options import Options
from alignkit.config.schema import Eval, Rewards
from alignkit.config.source import Source


class Contender(Options):
    name: Location
    """A model, or a file of ready generations."""
    decoder: dict[str, Any] | str = Field(default_factory=dict)
    """Its own decoder options, over the common ones."""
    reward: Rewards | None = None
    """What guides its decoder, in place of the common `reward`."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | Contender) else {"name": value}


class BaseJudge(Options):
    data: Source
    """Rows with answers, on which the judges are trained. Those that the evaluation has too are left out."""
    model: Location | None = None
    """The model that they start from; by default, the first system's base model."""
    train: dict[str, Any] = Field(default_factory=dict)
    """A recipe's `train` keys, for their runs of `discriminator`."""

    @model_validator(mode="before")
    @classmethod
    def _from_data(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | BaseJudge) else {"data": value}


class Comparison(Eval):
    models: dict[str, Contender] = Field(min_length=1)
    """More systems, as `models.NAME=MODEL` or `models.NAME={name: MODEL, decoder: {...}}`."""
    data: Source
    model: dict[str, Any] = Field(default_factory=dict)
    """A recipe's `model` keys, such as `dtype`, for all models."""
    decoders: Annotated[list[dict[str, Any] | str], OneOrMore] = Field(default_factory=list)
    """Run each model that has no decoder of its own with each of these: names, or mappings over the common options."""
    starting_model: Location | None = None
    """For `kl` and `preference_accuracy`. By default a run's own, an adapter's base, or else the first model."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """Tokens of prompt plus answer, if fewer than a model's context. A row whose prompt fills them is left out."""
    base_judge: BaseJudge | None = None
    """Training rows for the judges of `base` and `base_plus`, or a mapping with the keys below. It asks for both,
    unless `metrics` names one."""
    temperatures: Annotated[list[PositiveFloat], OneOrMore] = Field(default_factory=list)
    """Sample each model at each of these, and plot BLEU against Self-BLEU."""
    seed: int = 0
    """With a row's place, decides its sample. All models draw with the same noise."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to the chat templates."""
    micro_batch_tokens: TokenBudget = "auto"
    """Tokens a forward pass. It changes speed and memory only."""

    def with_each_decoder(self, is_file: Callable[[str], bool]) -> Self:
        """With a system of its own for each model and each of `decoders`."""
        models = {}
        for name, model in self.models.items():
            if not self.decoders or model.decoder or is_file(model.name):
                models[name] = model
                continue
            for decoder in self.decoders:
                options = {"name": decoder} if isinstance(decoder, str) else decoder
                label = " ".join(str(value) if key == "name" else f"{key}={value}" for key, value in options.items())
                models[f"{name}, {label}"] = model.model_copy(update={"decoder": decoder})
        return self.model_copy(update={"models": models})


def by_short_names(models: Any) -> dict[str, Any]:
    """Each under the last part of its path, or as much more as tells it from the others."""
    if isinstance(models, Mapping):
        return dict(models)
    listed: Sequence[Any] = [models] if isinstance(models, str | os.PathLike) else models
    paths = [PurePath(model) for model in listed]
    named = {}
    for model, path in zip(listed, paths, strict=True):
        endings = (path.parts[-size:] for size in range(1, len(path.parts)))
        telling = (e for e in endings if all(other == path or other.parts[-len(e) :] != e for other in paths))
        name = str(PurePath(*next(telling, path.parts)))
        named[next(n for i in count(1) if (n := name if i == 1 else f"{name} ({i})") not in named)] = model
    return named
