"""Configs of LLaMA-Factory."""

import json
from pathlib import Path
from typing import Any

from alignkit.config.importers.common import add_sft_loss, read_adapter, read_batch_size, read_prompt_loss
from alignkit.config.importers.sources import count_rows, resampled, set_sources, turns_column
from alignkit.config.importers.translation import Translation

STAGES = {"rm": "reward_model", "pt": "sft"}
DEFAULTS = {"train.num_train_epochs": 3, "train.learning_rate": 5e-5, "data.max_length": 2048}
METHOD_KEYS = {
    "dpo_label_smoothing": "label_smoothing",
    "ppo_epochs": "num_ppo_epochs",
    "kto_chosen_weight": "desirable_weight",
    "kto_rejected_weight": "undesirable_weight",
}
#: The keys that list new tokens. The last is the earlier name of the second.
TOKEN_KEYS = ("add_tokens", "add_special_tokens", "new_special_tokens")
#: An interleaved epoch ends when the first data set has run out, or when the last one has.
EPOCH_ENDS = {"interleave_under": min, "interleave_over": max}
CATALOG = "dataset_info.json"


def read_llama_factory(translation: Translation) -> None:
    """Move the keys of a LLaMA-Factory config into `translation`'s recipe settings."""
    stage = translation.take("stage", "sft")
    _read_method(translation, stage)
    read_batch_size(translation)
    translation.defaults |= DEFAULTS
    translation.move({"reward_model": "reward", "adapter_name_or_path": "model.name"})
    translation.move({"early_stopping_steps": "train.early_stopping_patience"})
    _read_lora(translation)
    _read_tokens(translation)

    folder = translation.take("dataset_dir", "data")
    max_rows = translation.take("max_samples")
    for recipe_key, key in (("data.train", "dataset"), ("data.eval", "eval_dataset")):
        names = _listed(translation.take(key, []))
        sources = [_look_up(translation, folder, name, stage) | {"max_rows": max_rows} for name in names]
        for name, source in zip(names, sources, strict=True):
            _apply_num_samples(translation, source, name, may_repeat=key == "dataset")
        if key == "dataset":
            _interleave(translation, sources)
        set_sources(translation, recipe_key, sources, key)
    translation.hold_out("val_size")


def _read_method(translation: Translation, stage: str) -> None:
    loss = translation.take("pref_loss", "sigmoid")
    if translation.method is None:
        is_own_method = stage == "dpo" and loss in ("orpo", "simpo")
        translation.method = loss if is_own_method else STAGES.get(stage, stage)
    if translation.method in ("dpo", "orpo", "simpo", "kto"):
        translation.set("method.beta", translation.take("pref_beta", 0.1), "pref_beta")
    if translation.method == "dpo":
        translation.set("method.loss_type", loss, "pref_loss")
        add_sft_loss(translation, "pref_ftx")
        if translation.unread.get("ld_alpha") is not None:
            translation.differences["ld_alpha"] = "it acts on the reference model too here, as in TRL"
    translation.move(METHOD_KEYS, "method.")
    read_prompt_loss(translation, "train_on_prompt")


def _read_lora(translation: Translation) -> None:
    unread = translation.unread
    kind = translation.take("finetuning_type", "lora")
    if kind not in ("lora", "full"):
        translation.differences["finetuning_type"] = "all weights are trained here"
    if kind == "lora":
        rank = unread.setdefault("lora_rank", 8)
        unread.setdefault("lora_alpha", 2 * rank)
    if unread.get("additional_target"):
        unread["additional_target"] = _listed(unread["additional_target"])
    if bits := translation.take("quantization_bit"):
        unread[f"load_in_{bits}bit"] = True
    targets = translation.take("lora_target", "all")
    read_adapter(translation, kind == "lora", "all-linear" if targets == "all" else _listed(targets))


def _read_tokens(translation: Translation) -> None:
    tokens: list[str] = []
    keys = []
    for key in TOKEN_KEYS:
        if listed := translation.take(key):
            tokens += _listed(listed)
            keys.append(key)
    if tokens:
        translation.set("model.add_tokens", list(dict.fromkeys(tokens)), ", ".join(keys))
        translation.take("resize_vocab")  # new tokens always get their rows


def _apply_num_samples(translation: Translation, source: dict[str, Any], name: str, may_repeat: bool) -> None:
    """Turn a data set's `num_samples`, to which it is cut or upsampled before `max_samples`, into a source's keys."""
    num_samples = source.pop("num_samples", None)
    if not num_samples:
        return
    num_samples = min(num_samples, source["max_rows"] or num_samples)
    num_rows = count_rows(translation, source | {"max_rows": None})
    if not num_rows:
        reason = "its rows cannot be counted here. Set the source's `weight` to num_samples divided by its rows"
        translation.differences[f"num_samples of {name}"] = reason
    elif may_repeat or num_samples <= num_rows:
        source |= {"max_rows": None, **resampled(num_samples / num_rows)}


def _interleave(translation: Translation, sources: list[dict[str, Any]]) -> None:
    """Weigh the training sources so that each has its share of `interleave_probs` in an epoch."""
    strategy = translation.unread.get("mix_strategy") or "concat"
    if strategy != "concat" and strategy not in EPOCH_ENDS:
        return
    translation.take("mix_strategy")
    probabilities = translation.take("interleave_probs")
    if strategy == "concat" or len(sources) < 2:
        return

    shares = [float(share) for share in _listed(probabilities or [1 / len(sources)] * len(sources))]
    counts = [count_rows(translation, source) or 0 for source in sources]
    if not all(counts) or not all(shares):
        reason = "the data sets are concatenated here. Set each source's `weight`: how often an epoch sees its rows"
        translation.differences["mix_strategy"] = reason
        return
    sizes = [count * source.get("weight", 1) for count, source in zip(counts, sources, strict=True)]
    epoch_size = EPOCH_ENDS[strategy](size / share for size, share in zip(sizes, shares, strict=True))
    for source, count, share in zip(sources, counts, shares, strict=True):
        source["weight"] = float(f"{share * epoch_size / count:.6g}")


def _look_up(translation: Translation, folder: str, name: str, stage: str) -> dict[str, Any]:
    """The source for a data set's entry in `dataset_info.json`."""
    # `folder` is relative to where LLaMA-Factory ran: here, or somewhere above the config.
    places = [Path(folder), *(above / folder for above in translation.path.resolve().parents)]
    found = next((place for place in places if (place / CATALOG).is_file()), None)
    entry = None
    if found:
        entry = json.loads((found / CATALOG).read_text(encoding="utf-8-sig")).get(name)
    if not (found and entry):
        translation.notes.append(f"There is no {folder}/{CATALOG} with `{name}`. Check that data set's path.")
        return {"path": name if Path(name).suffix else f"{folder}/{name}.json"}

    role_key = entry.get("tags", {}).get("role_tag", "from")
    new_names = {
        "prompt": "text" if stage == "pt" else "instruction",
        "query": "input",
        "response": "output",
        "kto_tag": "label",
        "messages": turns_column(role_key, entry.get("ranking")),
    }
    rename = {}
    for role, column in entry.get("columns", {}).items():
        new_name = new_names.get(role, role)
        if column != new_name:
            rename[column] = new_name
    path = entry.get("hf_hub_url") or str(found / entry["file_name"])
    source = {"path": path, "name": entry.get("subset"), "split": entry.get("split"), "rename": rename}
    return source | {"num_samples": entry.get("num_samples")}


def _listed(names: Any) -> list[str]:
    if isinstance(names, str):
        return [name.strip() for name in names.split(",")]
    return list(names)
