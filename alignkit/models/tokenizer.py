"""Load a model's tokenizer with the recipe's chat template, and find its stop tokens and its untrained tokens."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase
from trl.chat_template_utils import get_training_chat_template

from alignkit.core.errors import UserError, first_line
from alignkit.data.conversation import Message
from alignkit.data.rendering.chat import Chat
from alignkit.data.rendering.classifier_renderer import ClassifierRenderer
from alignkit.models.locate import ModelSource, locate

#: Marks a classifier that was trained on unfinished texts too. The key is in the tokenizer's config, which stays with
#: the model when it is merged or pushed to the Hub.
_SCORES_PREFIXES_KEY = "alignkit_scores_prefixes"
#: Rendered to see which tokens a chat template adds.
_SAMPLE_CONVERSATION = [Message("user", "a"), Message("assistant", "b")]


def load_tokenizer(source: ModelSource, chat_template: str | None = None) -> PreTrainedTokenizerBase:
    """Load a model's tokenizer, and apply the recipe's `model.chat_template` if one is given.

    An adapter's tokenizer is preferred to its base model's, since it has the template that the adapter was trained on.
    """
    if source.adapter is not None and (source.adapter / "tokenizer_config.json").is_file():
        name = str(source.adapter)
        revision = None
    else:
        name = source.base
        revision = source.revision
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=source.trust_remote_code)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{name}: its tokenizer does not load ({first_line(error)}). Save one beside it.") from None
    if not tokenizer.is_fast or not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise UserError(f"{name}: there is no usable tokenizer.json. Save the tokenizer beside the model.")

    if chat_template is not None:
        tokenizer.chat_template = _resolve_chat_template(chat_template, tokenizer)
        if Chat(tokenizer).control_tokens.end_of_turn is None:
            raise UserError(
                "model.chat_template: it ends the assistant's turn with no token that this tokenizer knows, so the "
                "model could not learn to stop. End the turn with {{ eos_token }}, or use a model that has the token."
            )
    return tokenizer


def context_length(source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The most tokens that the model can read, or None if its config states no limit."""
    positions: int | None = getattr(source.config.get_text_config(), "max_position_embeddings", None)
    if positions and source.is_encoder:
        # Some encoders reserve positions, which only their tokenizer tells.
        positions = min(positions, tokenizer.model_max_length)
    return positions


def give_end_token(tokenizer: PreTrainedTokenizerBase) -> None:
    """Make a masked language model's separator its end token, unless it has one."""
    end_token = tokenizer.eos_token or tokenizer.sep_token
    if not end_token:
        raise UserError("model.name: its tokenizer has no token that could end a completion. Choose another model.")
    tokenizer.eos_token = end_token


def classifier_renderer(
    source: ModelSource, tokenizer: PreTrainedTokenizerBase, template_defaults: Mapping[str, Any], flatten: bool = False
) -> ClassifierRenderer:
    """Create the renderer for a classifier's inputs.

    It uses the chat template arguments that the classifier was trained with, and `template_defaults` override them.
    Encoders have no chat templates, so their conversations are always flattened to plain text.
    """
    template_arguments: dict[str, Any] = {}
    if source.has_head and source.recipe:
        template_arguments.update(source.recipe["data"]["chat_template_kwargs"])
    template_arguments.update(template_defaults)
    return ClassifierRenderer(tokenizer, template_arguments, (), source.is_encoder, flatten or source.is_encoder)


def scores_prefixes(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the tokenizer's classifier was trained to score unfinished texts too."""
    return bool(tokenizer.init_kwargs.get(_SCORES_PREFIXES_KEY))


def mark_scorer(tokenizer: PreTrainedTokenizerBase, prefixes: bool) -> None:
    """Record in the tokenizer's config whether its classifier is trained to score unfinished texts too."""
    tokenizer.init_kwargs.pop(_SCORES_PREFIXES_KEY, None)
    if prefixes:
        tokenizer.init_kwargs[_SCORES_PREFIXES_KEY] = True


def stop_tokens(source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The ids of the tokens that end a completion, by the chat template or by the model's configs."""
    return {*Chat(tokenizer).control_tokens.end_tokens, *_configured_stop_tokens(source)}


def untrained_tokens(source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The added tokens in the tokenizer's chat template that the model cannot be assumed to have learnt.

    A model that does not stop at its own template's end of turn was never trained on that template.
    """
    original_tokenizer = load_tokenizer(source)
    trained = {original_tokenizer.bos_token_id, *_configured_stop_tokens(source)}
    if source.adapter is not None or Chat(original_tokenizer).control_tokens.end_of_turn in trained:
        trained |= _template_tokens(original_tokenizer)
    return sorted(_template_tokens(tokenizer) - trained)


def generation_config(source: ModelSource) -> GenerationConfig:
    """Load the base model's generation config, or the default one if it has none."""
    try:
        return GenerationConfig.from_pretrained(source.base, revision=source.revision)
    except OSError:
        return GenerationConfig()


def write_generation_config(folder: Path, source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write the model's generation config, with every token that ends a completion.

    A base model's own config lacks the chat template's end-of-turn token.
    """
    config = generation_config(source)
    config.eos_token_id = sorted(stop_tokens(source, tokenizer))
    config.to_json_file(folder / "generation_config.json")  # `save_pretrained` refuses some published configs


def _template_tokens(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The ids of the added tokens that the tokenizer's chat template uses."""
    if not tokenizer.chat_template:
        return set()
    text = Chat(tokenizer).finished(_SAMPLE_CONVERSATION, {})
    token_ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    return set(token_ids) & set(tokenizer.added_tokens_decoder)


def _configured_stop_tokens(source: ModelSource) -> set[int]:
    """The `eos_token_id`s of the model's generation config and of its config."""
    token_ids: set[int] = set()
    for config in (generation_config(source), source.config.get_text_config()):
        eos_token_id = getattr(config, "eos_token_id", None)
        if isinstance(eos_token_id, list):
            token_ids.update(eos_token_id)
        elif eos_token_id is not None:
            token_ids.add(eos_token_id)
    return token_ids


def _resolve_chat_template(value: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """The Jinja text for `model.chat_template`, which is such text, "training", a file, or another model's name."""
    if "{{" in value or "{%" in value:
        return value
    if value == "training":
        try:
            return str(get_training_chat_template(tokenizer) or tokenizer.chat_template)
        except (ValueError, TypeError):
            raise UserError("model.chat_template: TRL has no training variant of this model's. Give a file.") from None
    if os.path.isfile(value):  # noqa: PTH113 (pathlib raises on a name that is too long)
        try:
            return Path(value).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"model.chat_template: {value} is not UTF-8 text. Save it as UTF-8.") from None
    if value.endswith((".jinja", ".j2")):
        raise UserError(f"model.chat_template: {value}: no such file. Check the path.")
    template = load_tokenizer(locate(value)).chat_template
    if not template:
        raise UserError(f"model.chat_template: {value} has no chat template. Name a model that has one.")
    return str(template["default"] if isinstance(template, dict) else template)
