"""What all diffusion methods share: answers of one length, and a time and a seed for each."""

from abc import abstractmethod
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from random import Random
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from alignkit.config.schema import Eval, Recipe
from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group
from alignkit.core.terms import Terms, rows
from alignkit.data.selection import ANSWERED, RowNeeds
from alignkit.engine.component import Component, Setup
from alignkit.engine.learner import Update
from alignkit.engine.method import Method, Updates
from alignkit.engine.run import Run
from alignkit.models.kinds import ModelKind
from alignkit.models.locate import ModelSource
from alignkit.research.diffusion.config import new_config
from alignkit.research.diffusion.decoder import Sampling
from alignkit.research.diffusion.denoiser import Denoiser
from alignkit.research.diffusion.kind import DiffusionModel
from alignkit.research.diffusion.report_sample import DenoisingSample

#: The decoder's options that shape a distribution over tokens.
WARPING = ("temperature", "top_k", "top_p", "min_p")


class DiffusionMethod(Method):
    learning_rates = (1e-3, 1e-4)
    trained_kind = DiffusionModel
    #: The default of `decoder.num_steps`.
    sampling_steps: ClassVar[int] = 64

    @property
    def rows(self) -> RowNeeds:
        return RowNeeds((*ANSWERED, "text"), "best", prompted=True)

    @property
    @abstractmethod
    def sampling_options(self) -> tuple[str, ...]:
        """The decoder's options that its sampler heeds, beside the common ones; and `suffix`, if it can fill a gap."""

    @property
    def has_bound(self) -> bool:
        return False

    @property
    def masks(self) -> bool:
        """Whether its noise hides tokens, so that a causal backbone does best to keep predicting the next one."""
        return False

    def create_model_kind(self, recipe: Recipe, source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> ModelKind:
        return DiffusionModel(new_config(self, recipe, source, tokenizer))

    def create_components(self, setup: Setup) -> list[Component]:
        return [DenoisingSample()]

    def evaluation_options(self, recipe: Recipe) -> Eval:
        if recipe.eval.metrics is None and recipe.data.eval and self.has_bound:
            return recipe.eval.model_copy(update={"metrics": ["perplexity_bound"]})
        return recipe.eval

    @classmethod
    def usage_example(cls, name: str, trust_remote_code: bool) -> str:
        overrides = ', ["model.trust_remote_code=true"]' if trust_remote_code else ""
        return (
            "# A diffusion model: transformers' `generate` would run it from left to right, and write nonsense.\n"
            "import alignkit\n\n"
            f'name = "{name}"\n'
            f'print(alignkit.generate(name, ["A prompt"]{overrides})[0]["completion"])'
        )

    @abstractmethod
    def parts(self, model: Denoiser, rows: Iterable[Group]) -> dict[str, nn.Module]:
        """The modules that it adds. `rows` are the training rows, or none if saved values will be loaded."""

    @abstractmethod
    def objective(self, model: Denoiser, batch: Batch) -> Terms:
        """The batch has each row's `seed`, and its `time`, which is uniform from 0 to 1."""

    @abstractmethod
    def denoise(self, model: Denoiser, sampling: Sampling) -> Iterator[Tensor]:
        """The answers after each step. [tokens]"""

    def bound(self, model: Denoiser, batch: Batch) -> Tensor:
        """An answer's sum is, on average over `time` and `seed`, at least its negative log-likelihood. [tokens]"""
        raise NotImplementedError("only a method that `has_bound` is asked")

    def filled(self, group: Group, length: int, stop_tokens: Container[int]) -> Group:
        """Its answer, with its end token repeated up to `length`. One that was cut has that length already."""
        answer = group.answers[-1]
        own = answer.tokens[: max(answer.content(stop_tokens), default=-1) + 2]
        return replace(group, answers=(Answer(own + own[-1:] * (length - len(group.prompt) - len(own))),))

    def example(self, group: Group, random: Random, run: Run) -> Group:
        """What a row is trained as."""
        return self.filled(group, run.max_length, run.stop_tokens)

    def prepared(self, batch: Batch, run: Run) -> Batch:
        """The times are stratified: each row has a share of the range to itself."""
        random, count = Random(run.seed("times")), len(batch)
        groups = [self.example(group, Random(run.seed("example", i)), run) for i, group in enumerate(batch.groups)]
        times = [(share + random.random()) / count for share in random.sample(range(count), count)]
        seeds = [run.seed("noise", i) for i in range(count)]
        return Batch(groups).attach(rows, time=torch.tensor(times, dtype=torch.float64), seed=torch.tensor(seeds))

    def updates(self, batch: Batch, run: Run) -> Updates:
        yield Update(run.policy, self.prepared(batch, run), self.objective)
