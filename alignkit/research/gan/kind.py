"""The model kind of a discriminator that is trained on its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from alignkit.config.model import Model
from alignkit.config.source import DatasetFormat
from alignkit.data.rendering.renderer import Renderer
from alignkit.models.kinds import SequenceClassifier, TrainingStart
from alignkit.models.locate import ModelSource, locate
from alignkit.models.network import Network
from alignkit.models.tokenizer import classifier_renderer, load_tokenizer, mark_scorer


@dataclass(frozen=True)
class DiscriminatorModel(SequenceClassifier):
    """A classifier whose head starts at zero. Once it is saved, it is a `SequenceClassifier` like any other."""

    #: Whether it learns to judge unfinished completions too.
    scores_prefixes: bool
    #: The frozen model against whose completions it is trained, if there is one.
    generator: str | None

    def prepare_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        mark_scorer(tokenizer, self.scores_prefixes)

    def separate_generator(self, options: Model) -> tuple[ModelSource, PreTrainedTokenizerBase] | None:
        if not self.generator:
            return None
        source = locate(self.generator, trust_remote_code=options.trust_remote_code)
        source.require_language_model()
        tokenizer = load_tokenizer(source)
        if not tokenizer.chat_template:
            tokenizer = load_tokenizer(source, options.chat_template)
        return source, tokenizer

    def training_renderer(
        self,
        source: ModelSource,
        tokenizer: PreTrainedTokenizerBase,
        template_defaults: Mapping[str, Any],
        scored_whole: tuple[DatasetFormat, ...],
    ) -> Renderer:
        return classifier_renderer(source, tokenizer, template_defaults, flatten=self.generator is not None)

    def load_for_training(self, start: TrainingStart) -> Network:
        return start.loader.trained_classifier(start.source, head_std=0.0)
