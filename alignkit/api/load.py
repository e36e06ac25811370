"""The function `alignkit.load`, which gives a trained model back as plain transformers and PEFT objects."""

import os
from typing import Any

from peft import PeftModel
from transformers import AutoModelForSequenceClassification

from alignkit.config.recipes import PathLike
from alignkit.core.connection import HUB
from alignkit.models.added_tokens import add_embedding_rows
from alignkit.models.loading import language_model_class
from alignkit.models.locate import locate
from alignkit.models.tokenizer import load_tokenizer, stop_tokens


@HUB.falling_back_to_cache()
def load(model: PathLike, *, trust_remote_code: bool = False, **settings: Any) -> tuple[Any, Any]:
    """Return the model and the tokenizer of a run, or of any other MODEL. An adapter comes as a `PeftModel`.

    `settings`, such as `dtype`, `device_map` or `quantization_config`, go to transformers' `from_pretrained`.
    """
    source = locate(os.path.expanduser(model), trust_remote_code=trust_remote_code)  # noqa: PTH111
    source.require_standard_model()
    tokenizer = load_tokenizer(source)

    auto_class = language_model_class(source)
    if source.has_head:
        source.require_head()
        auto_class = AutoModelForSequenceClassification
        # An adapter's head replaces any that the base model has.
        settings = {"num_labels": source.labels, "ignore_mismatched_sizes": True} | settings
    loaded = auto_class.from_pretrained(
        source.base, revision=source.revision, trust_remote_code=trust_remote_code, **settings
    )
    add_embedding_rows(loaded, source.added_tokens)
    if loaded.can_generate():
        loaded.generation_config.eos_token_id = sorted(stop_tokens(source, tokenizer))
    if source.adapter is not None:
        loaded = PeftModel.from_pretrained(loaded, str(source.adapter))
    return loaded, tokenizer
