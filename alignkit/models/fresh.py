"""A model with random weights, written to the cache so that it loads like any other."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from filelock import FileLock
from transformers import AutoConfig, AutoModelForCausalLM

from alignkit.core.errors import UserError, first_line, suggest
from alignkit.core.files import atomic, cache_folder
from alignkit.core.hashing import fingerprint
from alignkit.data.sources import DatasetReader
from alignkit.models.locate import ModelSource, locate
from alignkit.models.tokenizer import load_tokenizer, stop_tokens

#: Part of the folder's name: raise it whenever the same settings would give other files.
FORMAT_VERSION = 1
#: Every byte, and room for the special tokens.
SMALLEST_VOCABULARY = 300


def fresh_model(
    like: ModelSource, changes: Mapping[str, Any], seed: int, sources: Sequence[DatasetReader]
) -> ModelSource:
    """`like` with a changed config. Another `vocab_size` trains its tokenizer anew on the `sources`."""
    like.require_language_model()
    settings = like.config.to_dict()
    for key in changes:
        if key not in settings and key not in like.config.attribute_map:
            raise UserError(f"model.from_config.{key}: this architecture has no such key. {suggest(key, settings)}")
    size = changes.get("vocab_size", like.config.vocab_size)
    retrains = size != like.config.vocab_size
    if retrains and not (isinstance(size, int) and size >= SMALLEST_VOCABULARY):
        raise UserError(
            f"model.from_config.vocab_size: should be a whole number from {SMALLEST_VOCABULARY}, not {size}."
        )
    data = [source.fingerprint for source in sources if retrains]
    folder = cache_folder("models") / fingerprint(FORMAT_VERSION, like.fingerprint, changes, seed, data)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            tokenizer = old = load_tokenizer(like)
            settings |= {like.config.attribute_map.get(key, key): value for key, value in changes.items()}
            settings["eos_token_id"] = sorted(stop_tokens(like, old))
            if retrains:
                tokenizer = old.train_new_from_iterator(
                    _texts(row for s in sources for _, row in s), size, show_progress=False
                )
                for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
                    if settings.get(key) is not None:
                        settings[key] = tokenizer.convert_tokens_to_ids(old.convert_ids_to_tokens(settings[key]))
                settings["vocab_size"] = len(tokenizer)
            with atomic(folder) as scratch:
                _draw(settings, changes, seed).save_pretrained(scratch)
                tokenizer.save_pretrained(scratch)
    return locate(str(folder))


def _texts(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, Mapping | list):
            yield from _texts(value.values() if isinstance(value, Mapping) else value)


def _draw(settings: dict[str, Any], changes: Mapping[str, Any], seed: int) -> Any:
    derived = {"head_dim": "hidden_size", "layer_types": "num_hidden_layers"}  # the config works them out again
    settings = {key: value for key, value in settings.items() if key in changes or derived.get(key) not in changes}
    try:
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.float32)
        with torch.no_grad():
            model(torch.zeros(1, 2, dtype=torch.long))
    except Exception as error:  # configs and layers raise unrelated types for sizes that do not fit
        raise UserError(f"model.from_config: these settings make no model ({first_line(error)}). Mend them.") from None
    return model
