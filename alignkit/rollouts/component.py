"""What an online method needs beside the policy, checked without weights: a decoder, rewards, and perhaps a critic."""

import logging

from transformers import PreTrainedTokenizerBase

from alignkit.config.schema import Recipe
from alignkit.core.errors import UserError
from alignkit.decoding.decoder import Decoder
from alignkit.decoding.sample import Sample
from alignkit.engine.method import Method
from alignkit.models.locate import ModelSource, locate
from alignkit.models.tokenizer import load_tokenizer
from alignkit.rewards.combined import Rewards

logger = logging.getLogger(__name__)


class Online:
    def __init__(
        self, recipe: Recipe, method: Method, decoder: Decoder, tokenizer: PreTrainedTokenizerBase, today: str
    ) -> None:
        name = recipe.method.name
        if not recipe.reward:
            raise UserError(f"reward: `{name}` needs one. Name a reward model, a classifier, or file.py:function.")
        assert isinstance(decoder, Sample), "the method has checked it"
        self.decoder = decoder
        self.rewards = Rewards(recipe.reward, recipe.model.trust_remote_code, today=today)
        self.critic = method.needed_critic
        self.critic_start: ModelSource | None = None
        if self.critic and self.critic.start:
            self.critic_start = _critic_start(self.critic.start, recipe, tokenizer)
        if recipe.model.lora and recipe.model.lora.lora_dropout:
            logger.warning("model.lora.lora_dropout is ignored: `%s` must train the policy that sampled.", name)


def _critic_start(name: str, recipe: Recipe, tokenizer: PreTrainedTokenizerBase) -> ModelSource:
    files = locate(name, trust_remote_code=recipe.model.trust_remote_code)
    files.require_head()
    if files.is_encoder or files.labels != 1 or load_tokenizer(files).get_vocab() != tokenizer.get_vocab():
        raise UserError(
            f"method.value_model: a critic reads the policy's tokens one by one, so {name} must be a causal model "
            "with one output and the policy's vocabulary. Remove the key to start the critic from nothing."
        )
    return files
