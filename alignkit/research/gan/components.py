"""A GAN's discriminator, checked without weights."""

import logging

from torch import nn
from transformers import PreTrainedTokenizerBase

from alignkit.config.schema import Recipe, Reward
from alignkit.core.errors import UserError
from alignkit.data.rendering.template import DATE_KEY
from alignkit.engine.method import Rival
from alignkit.methods import METHODS
from alignkit.models.locate import DISCRIMINATOR, ModelSource, locate
from alignkit.models.meta import meta_model
from alignkit.models.tokenizer import context_length, load_tokenizer, mark_scorer, scores_prefixes
from alignkit.rewards.classifiers import ClassifierScorer

logger = logging.getLogger(__name__)


class Adversary:
    def __init__(
        self,
        rival: Rival,
        prefixes: bool,
        recipe: Recipe,
        policy: ModelSource,
        tokenizer: PreTrainedTokenizerBase,
        today: str,
    ) -> None:
        self.rival, model = rival, recipe.model
        self.files = files = locate(rival.start, trust_remote_code=model.trust_remote_code) if rival.start else policy
        self.tokenizer = load_tokenizer(files, None if rival.start else model.chat_template)
        if prefixes and files.has_head and not scores_prefixes(self.tokenizer):
            logger.warning(
                "method.discriminator: %s was trained on whole texts only, and will misjudge prefixes at first.", files
            )
        mark_scorer(self.tokenizer, prefixes)
        if rival.start:
            self._require_suitable(recipe, policy, tokenizer)
        lora = model.lora and model.lora.model_copy(update={"lora_dropout": 0.0, "modules_to_save": None})
        if lora and (files.config.model_type != policy.config.model_type or not isinstance(lora.target_modules, str)):
            lora = lora.model_copy(update={"target_modules": "all-linear"})
        #: Its counterparts of the recipe's sections.
        self.model = model.model_copy(update={"lora": lora})
        rate = rival.learning_rate or METHODS[DISCRIMINATOR].learning_rates[lora is None]
        self.train = recipe.train.model_copy(update={"learning_rate": rate})
        self._defaults = {DATE_KEY: today} | recipe.data.chat_template_kwargs

    def scorer(self) -> ClassifierScorer:
        return ClassifierScorer(
            Reward(source=DISCRIMINATOR, chat_template_kwargs=self._defaults), self.files, self.tokenizer
        )

    def meta_model(self) -> nn.Module:
        return meta_model(self.files, self.model.lora, is_classifier=True)

    def _require_suitable(self, recipe: Recipe, policy: ModelSource, generator: PreTrainedTokenizerBase) -> None:
        files, method = self.files, recipe.method.name
        problem, rows = None, [own.config.get_text_config().vocab_size for own in (files, policy)]
        if files.has_head and files.labels > 1:
            problem = "it has several labels, and a discriminator has one output"
        elif files.is_encoder and self.rival.reads != "text":
            problem = f"`{method}` reads a causal model's states, and this is an encoder"
        elif self.rival.reads == "tokens" and (
            self.tokenizer.get_vocab() != generator.get_vocab() or rows[0] < rows[1]
        ):
            problem = f"`{method}` passes it the generator's tokens, and the two have different vocabularies"
        elif (
            self.rival.reads == "tokens" and (context_length(files, self.tokenizer) or 1 << 30) < recipe.data.max_length
        ):
            problem = f"`{method}` passes it whole sequences, and its context is shorter than data.max_length"
        if problem:
            raise UserError(f"method.discriminator: {files} does not do: {problem}. Name another, or remove the key.")
