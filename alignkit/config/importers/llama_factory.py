"""Configs of LLaMA-Factory."""

import json
from pathlib import Path
from typing import Any

from alignkit.config.importers.common import read_adapter, read_batch_size, read_prompt_loss
from alignkit.config.importers.sources import set_sources, turns_column
from alignkit.config.importers.translation import Translation

STAGES = {"rm": "reward_model", "pt": "sft"}
DEFAULTS = {"train.num_train_epochs": 3, "train.learning_rate": 5e-5, "data.max_length": 2048}
METHOD_KEYS = {
    "dpo_label_smoothing": "label_smoothing",
    "ppo_epochs": "num_ppo_epochs",
    "kto_chosen_weight": "desirable_weight",
    "kto_rejected_weight": "undesirable_weight",
}
CATALOG = "dataset_info.json"


def read_llama_factory(translation: Translation) -> None:
    """Move the keys of a LLaMA-Factory config into `translation`'s recipe settings."""
    stage = translation.take("stage", "sft")
    _read_method(translation, stage)
    read_batch_size(translation)
    translation.defaults |= DEFAULTS
    translation.move({"reward_model": "reward", "adapter_name_or_path": "model.name"})
    _read_lora(translation)

    folder = translation.take("dataset_dir", "data")
    max_rows = translation.take("max_samples")
    for recipe_key, key in (("data.train", "dataset"), ("data.eval", "eval_dataset")):
        names = _listed(translation.take(key, []))
        sources = [_look_up(translation, folder, name, stage) | {"max_rows": max_rows} for name in names]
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
        if sft_weight := translation.take("pref_ftx"):
            translation.set("method.loss_type", [loss, "sft"], "pref_loss")
            translation.set("method.loss_weights", [1, sft_weight], "pref_ftx")
        else:
            translation.set("method.loss_type", loss, "pref_loss")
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
    return {"path": path, "name": entry.get("subset"), "split": entry.get("split"), "rename": rename}


def _listed(names: Any) -> list[str]:
    if isinstance(names, str):
        return [name.strip() for name in names.split(",")]
    return list(names)
