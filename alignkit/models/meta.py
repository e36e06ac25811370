"""The model that would be trained, without storage. Building it finds LoRA options that do not fit."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from alignkit.config.schema import Lora
from alignkit.core.errors import UserError
from alignkit.models import adapters
from alignkit.models.loading import language_model_kind
from alignkit.models.locate import ModelSource


def meta_model(files: ModelSource, lora: Lora | None, is_classifier: bool, new_tokens: Sequence[int] = ()) -> nn.Module:
    config, kind = (
        deepcopy(files.config),
        AutoModelForSequenceClassification if is_classifier else language_model_kind(files),
    )
    config.num_labels = 1
    if files.adapter and lora:  # the saved names may be of layers that only the other kind of model has
        lora = lora.model_copy(update={"modules_to_save": None})
    try:
        with torch.device("meta"):
            model: nn.Module = kind.from_config(config, trust_remote_code=files.trust_remote_code)
            heads: list[str] | None = [] if is_classifier else None
            return adapters.create(model, lora, 0, files.revision, new_tokens, heads) if lora else model
    except ValueError:
        raise UserError(f"{files.base}: transformers has no {kind.__name__} for this architecture.") from None
