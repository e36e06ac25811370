"""A reward model or a classifier as a scorer."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from alignkit.config.schema import Reward
from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.groups import Answer, Group, Tokens
from alignkit.core.terms import Term, Terms, answers
from alignkit.data.formats.parsing import parse_row
from alignkit.data.reading.files import Row
from alignkit.data.rendering.template import DATE_KEY
from alignkit.models.classifier import Classifier
from alignkit.models.locate import ModelSource, locate
from alignkit.models.runner import ModelRunner
from alignkit.models.tokenizer import classifier_renderer, context_length, load_tokenizer, scores_prefixes
from alignkit.rewards.scorer import RewardInput

logger = logging.getLogger(__name__)


class ClassifierScorer:
    """It is checked without weights. Whoever loads them sets `executor`."""

    runner: ModelRunner

    def __init__(self, options: Reward, files: ModelSource, tokenizer: PreTrainedTokenizerBase, label: int = 0) -> None:
        self.files, self.name = files, Path(options.source).name
        self.renderer = classifier_renderer(files, tokenizer, options.chat_template_kwargs, flatten=True)
        self.limit, self.prefixes = context_length(files, tokenizer), scores_prefixes(tokenizer)
        self._label, self._probability, self._warned = label, options.probability, False

    @classmethod
    def named(cls, options: Reward, trust_remote_code: bool, today: str | None = None) -> "ClassifierScorer":
        """`today` is the date for a chat template that writes one, unless the options set it."""
        if today is not None:
            options = options.model_copy(
                update={"chat_template_kwargs": {DATE_KEY: today} | options.chat_template_kwargs}
            )
        files = locate(options.source, trust_remote_code=trust_remote_code)
        files.require_head()
        return cls(
            options, files, load_tokenizer(files), files.label_index(options.label, "{source: ..., label: NAME}")
        )

    @property
    def fingerprint(self) -> str:
        return self.files.fingerprint

    def __call__(self, samples: Sequence[RewardInput], step: int) -> list[float | None]:
        values = self.runner.measure(Batch([self.group(sample) for sample in samples]), self._score)["score"].values
        for value, sample in zip(values, samples, strict=True):
            if not value.isfinite():
                raise UserError(f"The reward model {self.name} gave {value} for {sample}. Check its weights.")
        return list(values.tolist())

    def value(self, outputs: Tensor) -> Tensor:
        """[texts, labels] -> [texts]"""
        if self._probability:
            outputs = outputs.softmax(-1) if outputs.shape[1] > 1 else outputs.sigmoid()
        return outputs[:, self._label]

    def _score(self, model: Classifier, batch: Batch) -> Terms:
        return {"score": Term(self.value(model.outputs(batch)), answers)}

    def prompt(self, row: Row) -> Tokens:
        """What it reads before an answer to the row."""
        return self.renderer.prompt(parse_row(row, ["prompt"]))

    def group(self, sample: RewardInput) -> Group:
        """What it reads to score the sample."""
        try:
            asked = parse_row(dict(sample.row), ["prompt"])
            group, _ = self.renderer.group(replace(asked, format="prompt_completion", answers=[sample.completion]))
        except UserError as error:
            raise UserError(f"{sample.origin}, for the reward model {self.name}: {error}") from None
        if sample.partial and self.prefixes:
            group = self.renderer.left_open(group)
        (tokens,) = group.sequences
        if self.limit is None or len(tokens) <= self.limit:
            return group
        if not self._warned:
            self._warned = True
            logger.warning("%s reads %d tokens: longer texts lose their start.", self.name, self.limit)
        return Group(tokens[:1], (Answer(tokens[1 - self.limit :]),))  # the first is [CLS] or BOS
