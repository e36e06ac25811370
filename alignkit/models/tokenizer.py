"""The tokenizer with the recipe's chat template, and the tokens that the template brings."""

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

#: A key of a scorer's tokenizer config, which travels with it through merging and the Hub.
_PREFIXES = "alignkit_scores_prefixes"
_EXCHANGE = [Message("user", "a"), Message("assistant", "b")]


def load_tokenizer(files: ModelSource, chat_template: str | None = None) -> PreTrainedTokenizerBase:
    """An adapter's own tokenizer comes before its base model's: it carries the template of its training."""
    own = files.adapter is not None and (files.adapter / "tokenizer_config.json").is_file()
    name, revision = (str(files.adapter), None) if own else (files.base, files.revision)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=files.trust_remote_code)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{name}: its tokenizer does not load ({first_line(error)}). Save one beside it.") from None
    if not tokenizer.is_fast or not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise UserError(f"{name}: there is no usable tokenizer.json. Save the tokenizer beside the model.")
    if chat_template is not None:
        tokenizer.chat_template = _read_template(chat_template, tokenizer)
        if Chat(tokenizer).control_tokens.end_of_turn is None:
            raise UserError(
                "model.chat_template: it ends the assistant's turn with no token that this tokenizer knows, so the "
                "model could not learn to stop. End the turn with {{ eos_token }}, or use a model that has the token."
            )
    return tokenizer


def context_length(files: ModelSource, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The most tokens that the model reads. Some encoders reserve positions, which only their tokenizer tells."""
    positions: int | None = getattr(files.config.get_text_config(), "max_position_embeddings", None)
    return min(positions, tokenizer.model_max_length) if positions and files.is_encoder else positions


def give_end_token(tokenizer: PreTrainedTokenizerBase) -> None:
    """A masked model's separator ends its answers."""
    if not (tokenizer.eos_token or tokenizer.sep_token):
        raise UserError("model.name: its tokenizer has no token that could end an answer. Choose another model.")
    tokenizer.eos_token = tokenizer.eos_token or tokenizer.sep_token


def classifier_renderer(
    files: ModelSource, tokenizer: PreTrainedTokenizerBase, template_defaults: Mapping[str, Any], flatten: bool = False
) -> ClassifierRenderer:
    """Text is rendered as in the model's training. Encoders have no chat templates, so theirs is always flattened."""
    trained_with = files.recipe["data"]["chat_template_kwargs"] if files.has_head and files.recipe else {}
    return ClassifierRenderer(
        tokenizer, {**trained_with, **template_defaults}, (), files.is_encoder, flatten or files.is_encoder
    )


def scores_prefixes(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether its model was trained on unfinished texts too."""
    return bool(tokenizer.init_kwargs.get(_PREFIXES))


def mark_scorer(tokenizer: PreTrainedTokenizerBase, prefixes: bool) -> None:
    tokenizer.init_kwargs.pop(_PREFIXES, None)
    tokenizer.init_kwargs |= {_PREFIXES: True} if prefixes else {}


def stop_tokens(files: ModelSource, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The tokens that end an answer."""
    return {*Chat(tokenizer).control_tokens.end_tokens, *_own_stop_tokens(files)}


def untrained_tokens(files: ModelSource, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The template's added tokens that the model cannot be assumed to have learnt.

    A model that does not stop at its template's end of turn was never trained on that template.
    """
    own = load_tokenizer(files)
    known = {own.bos_token_id, *_own_stop_tokens(files)}
    if files.adapter is not None or Chat(own).control_tokens.end_of_turn in known:
        known |= _template_tokens(own)
    return sorted(_template_tokens(tokenizer) - known)


def _template_tokens(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    if not tokenizer.chat_template:
        return set()
    written = tokenizer(Chat(tokenizer).finished(_EXCHANGE, {}), add_special_tokens=False)["input_ids"]
    return set(written) & set(tokenizer.added_tokens_decoder)


def generation_config(files: ModelSource) -> GenerationConfig:
    try:
        return GenerationConfig.from_pretrained(files.base, revision=files.revision)
    except OSError:  # the file is optional
        return GenerationConfig()


def write_generation_config(folder: Path, files: ModelSource, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write the model's generation config, with every token that ends a completion.

    A base model's own config lacks the chat template's end-of-turn token.
    """
    config = generation_config(files)
    config.eos_token_id = sorted(stop_tokens(files, tokenizer))
    config.to_json_file(folder / "generation_config.json")  # `save_pretrained` refuses some published configs


def _own_stop_tokens(files: ModelSource) -> set[int]:
    configs = generation_config(files), files.config.get_text_config()
    values = [getattr(config, "eos_token_id", None) for config in configs]
    return {token for value in values if value is not None for token in (value if isinstance(value, list) else [value])}


def _read_template(value: str, tokenizer: PreTrainedTokenizerBase) -> str:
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
