"""Decide which embedding rows a run's adapter trains, and check the tokens that its recipe adds."""

import logging

from transformers import PreTrainedTokenizerBase

from alignkit.config.model import Model
from alignkit.core.errors import UserError
from alignkit.models.chat_templates import shipped_template
from alignkit.models.kinds import ModelKind
from alignkit.models.locate import ModelSource
from alignkit.models.tokenizer import token_names, untrained_tokens

logger = logging.getLogger(__name__)


def check_added_tokens(
    options: Model, saved: ModelSource, extended: ModelSource, tokenizer: PreTrainedTokenizerBase
) -> None:
    """Refuse new tokens for an adapter that is trained further, and report listed tokens that are not new.

    `saved` is the model that the recipe names, and `extended` is the same with the recipe's tokens.
    """
    new_tokens = [token for token in extended.added_tokens if token not in saved.added_tokens]
    if new_tokens and saved.adapter and options.lora:
        raise UserError(
            f"model.name: this adapter has no rows for {token_names(tokenizer, new_tokens)}, and cannot gain any. "
            "Run `alignkit merge` on it and name the merged model, or set model.lora=null to train all weights."
        )
    # A pipeline's later stage lists the tokens of the adapter that it continues, which is no mistake.
    existing = sorted(_listed_tokens(options, tokenizer) - set(extended.added_tokens))
    if existing:
        has_fixed_rows = saved.adapter and options.lora
        outcome = (
            "The continued adapter trains the rows that it did before" if has_fixed_rows else "Their rows are trained"
        )
        logger.warning(
            "model.add_tokens: the tokenizer has these already, so they are not added: %s. %s.",
            token_names(tokenizer, existing),
            outcome,
        )


def warn_of_unused_tokens(options: Model, tokenizer: PreTrainedTokenizerBase, used: set[int]) -> None:
    """Report the tokens of `model.add_tokens` that are not among those that the training rows use."""
    unused = sorted(_listed_tokens(options, tokenizer) - used)
    if unused:
        logger.warning(
            "model.add_tokens: no training row has %s, so the model gets no example of their use. Check the spelling.",
            token_names(tokenizer, unused),
        )


def rows_to_train(
    options: Model, source: ModelSource, tokenizer: PreTrainedTokenizerBase, kind: ModelKind, used: set[int]
) -> list[int]:
    """The added tokens, and the chat template's tokens among `used` that the model has not learnt.

    The list is empty unless a new adapter is trained. An added token is in it even if no row uses it, because only the
    adapter can tell PEFT what its row is.
    """
    if not options.lora:
        return []
    template_tokens = []
    if kind.generates:  # a model that only reads them can learn what they mean in its adapter
        is_shipped = shipped_template(options.chat_template) is not None
        untrained = untrained_tokens(source, tokenizer, with_tools=is_shipped)
        template_tokens = [token for token in untrained if token in used and token not in source.added_tokens]
    if source.adapter is None:
        return sorted({*template_tokens, *source.added_tokens, *_listed_tokens(options, tokenizer)})
    if template_tokens:
        raise UserError(
            f"model.chat_template uses {token_names(tokenizer, template_tokens)}, which neither the model nor the "
            "continued adapter was trained on. Keep the adapter's template, or set model.lora=null to train all "
            "weights."
        )
    return []


def _listed_tokens(options: Model, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    return set(tokenizer.convert_tokens_to_ids(options.add_tokens))
