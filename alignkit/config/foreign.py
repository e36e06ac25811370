"""Translate a config of TRL or alignment-handbook, LLaMA-Factory or axolotl into the keys of a recipe."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alignkit.core.errors import UserError

#: `TrainingArguments`' keys that mean the same under `train`.
SAME = (
    *("learning_rate", "num_train_epochs", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("lr_scheduler_type", "eval_steps", "eval_on_start", "save_steps", "save_total_limit", "report_to", "seed"),
)
COMMON = {
    **{key: f"train.{key}" for key in SAME},
    **dict.fromkeys(["warmup_ratio", "warmup_steps"], "train.warmup_steps"),
    **dict.fromkeys(["gradient_checkpointing", "activation_checkpointing"], "train.activation_checkpointing"),
    **dict.fromkeys(["model_name_or_path", "base_model"], "model.name"),
    **dict.fromkeys(["model_revision", "revision_of_model"], "model.revision"),
    **dict.fromkeys(["max_seq_length", "max_length", "cutoff_len", "sequence_len"], "data.max_length"),
    **dict.fromkeys(["dataset_num_proc", "preprocessing_num_workers", "dataset_processes"], "data.num_proc"),
    **dict.fromkeys(["max_completion_length", "response_length", "max_new_tokens"], "decoder.max_new_tokens"),
    "temperature": "decoder.temperature",
    "trust_remote_code": "model.trust_remote_code",
    "output_dir": "output_dir",
}
TRAINERS = {name: name for name in ("sft", "dpo", "orpo", "simpo", "kto", "ppo", "grpo", "rloo")}
TRAINERS |= {"reward": "reward_model", "rm": "reward_model"}
SUFFIXES = (".json", ".jsonl", ".csv", ".parquet")
SOURCE_KEYS = ("path", "name", "split", "revision", "data_files", "fraction")
LORA = {
    **dict.fromkeys(["lora_r", "lora_rank"], "r"),
    **dict.fromkeys(["lora_modules_to_save", "additional_target"], "modules_to_save"),
    **{key: key for key in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")},
    **{f"peft_{key}": key for key in ("use_rslora", "use_dora")},
}


@dataclass
class Translation:
    #: The other toolkit's keys that have not been read yet.
    left: dict[str, Any]
    folder: Path
    method: str | None
    #: Dotted keys of the recipe, each with its value and the key that it came from.
    values: dict[str, tuple[Any, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: Rows of an optimizer step: on one process, unless it `is_global`.
    batch: int = 1
    is_global: bool = False

    def take(self, key: str, default: Any = None) -> Any:
        return default if (value := self.left.pop(key, None)) is None else value

    def set(self, ours: str, value: Any, theirs: str) -> None:
        if value is not None:
            self.values[ours] = value, theirs

    def move(self, names: Mapping[str, str], prefix: str = "") -> None:
        for theirs, ours in names.items():
            if (value := self.take(theirs)) or prefix + ours not in self.values:  # 0 often stands for "not set"
                self.set(prefix + ours, value, theirs)

    def default(self, ours: str, value: Any) -> None:
        """Theirs, where it differs from alignkit's."""
        self.values.setdefault(ours, (value, ours))


def translate(config: Mapping[str, Any], path: Path, method: str | None) -> tuple[str, Translation]:
    """The toolkit's name, and what its config says."""
    reader: Callable[[Translation, Path], None]
    if "base_model" in config:
        toolkit, reader = "axolotl", _axolotl
    elif {"stage", "finetuning_type", "cutoff_len"} & set(config):
        toolkit, reader = "LLaMA-Factory", _llama_factory
    elif "model_name_or_path" in config:
        toolkit, reader = "TRL", _trl
    else:
        raise UserError(f"{path} has neither `model_name_or_path` nor `base_model`, so it is no config that is known.")
    own = Translation(dict(config), path.parent, method)
    try:
        own.notes += [f"{key}: null is not carried over." for key in ("max_length",) if config.get(key, 0) is None]
        own.move(COMMON)
        reader(own, path)
        _finish(own)
    except (TypeError, AttributeError, LookupError, ValueError) as error:  # any value may be of any kind
        raise UserError(f"{path} is not laid out as a config of {toolkit} is ({error!r:.80}). Mend it.") from None
    return toolkit, own


def _trl(own: Translation, path: Path) -> None:
    clues = {"grpo": "num_generations", "ppo": "kl_coef", "kto": "desirable_weight", "simpo": "simpo_gamma"}
    clues |= {"reward_model": "center_rewards_coefficient", "sft": "packing"}
    places = (path.stem, path.parent.name, str(own.values.get("output_dir", [""])[0]))
    words = (word for place in places for word in re.findall("[a-z]+", place.lower()))
    guess = "simpo" if own.left.get("loss_type") == "simpo" and own.take("loss_type") else None
    guess = guess or next((TRAINERS[word] for word in words if word in TRAINERS), None)
    guess = guess or next((name for name, key in (clues | {"dpo": "beta"}).items() if key in own.left), None)
    if not (own.method or guess):
        raise UserError(f"{path} does not say which trainer it is for. Name it, as in --method sft.")
    own.notes += [] if own.method else [f"The file does not name its trainer, so `{guess}` is a guess: see --method."]
    own.method = own.method or guess
    own.batch = own.take("per_device_train_batch_size", 8) * own.take("gradient_accumulation_steps", 1)
    own.default("train.num_train_epochs", 3)
    own.default("train.learning_rate", {"sft": 2e-5, "reward_model": 1e-4, "ppo": 3e-6}.get(str(own.method), 1e-6))
    own.move({"reward_model_name_or_path": "reward", "reward_model_path": "reward"})
    own.move({"chat_template_path": "model.chat_template", "chat_template": "model.chat_template"})
    own.default("decoder.max_new_tokens", 512) if own.method in ("grpo", "rloo") else None
    if (uses_lora := own.take("use_peft")) and "lora_target_modules" not in own.left:
        own.notes.append("LoRA goes on all linear layers, where TRL leaves the choice to PEFT.")
    if uses_lora and "lora_dropout" not in own.left:
        own.notes.append("LoRA has no dropout, where TRL's default is 0.05: it would tie the result to the hardware.")
    _adapter(own, uses_lora, own.take("lora_target_modules"))
    _trl_data(own)
    if (pushes := own.take("push_to_hub")) and not own.left.get("hub_model_id"):
        own.notes.append("Nothing is pushed until `hub.repo_id` names a repository.")
    elif pushes:
        own.move({"hub_model_id": "hub.repo_id", "hub_private_repo": "hub.private"})


def _trl_data(own: Translation) -> None:
    evaluates = (strategy := own.take("eval_strategy", "no")) not in ("no", False)
    if strategy == "epoch":
        own.notes.append("Evaluation runs at the end, and not after each epoch: see `train.eval_steps`.")
    splits = {"train": [own.take("dataset_train_split", "train")]}
    splits["eval"] = [own.take("dataset_test_split", "test")] if evaluates else []
    if listed := own.take("dataset_splits"):
        splits = {
            "train": [name for name in listed if "test" not in name],
            "eval": [name for name in listed if "test" in name],
        }
    shares = {name: share for name, share in own.take("dataset_mixer", {}).items() if share}
    sources = [{"path": name} for name in shares]
    sources += [{"path": name, "name": own.take("dataset_config")}] if (name := own.take("dataset_name")) else []
    mixed = {key: [source | {"split": split} for source in sources for split in names] for key, names in splits.items()}
    mixed["train"] = [source | {"fraction": shares.get(source["path"])} for source in mixed["train"]]
    mixture = dict(own.take("dataset_mixture", {}))
    ours = {"id": "path", "config": "name", "weight": "fraction"} | {key: key for key in SOURCE_KEYS}
    for i, entry in enumerate([*own.take("datasets", []), *mixture.pop("datasets", [])]):
        source = {ours[key]: value for key, value in entry.items() if key in ours}
        mixed["train"] += [source] if source.get("fraction") != 0 else []
        own.left |= {f"datasets.{i}.{key}": value for key, value in entry.items() if key not in ours}
    own.left |= {f"dataset_mixture.{key}": value for key, value in mixture.items()}
    for key, listed in mixed.items():
        own.set(f"data.{key}", [_source(own, source) for source in listed] or None, "the data sets")


def _llama_factory(own: Translation, path: Path) -> None:
    stage, loss = own.take("stage", "sft"), own.take("pref_loss", "sigmoid")
    method = (
        loss if stage == "dpo" and loss in ("orpo", "simpo") else {"rm": "reward_model", "pt": "sft"}.get(stage, stage)
    )
    own.method = own.method or method
    own.batch = own.take("per_device_train_batch_size", 8) * own.take("gradient_accumulation_steps", 1)
    for key, value in {"train.num_train_epochs": 3, "train.learning_rate": 5e-5, "data.max_length": 2048}.items():
        own.default(key, value)
    if own.method in ("dpo", "orpo", "simpo", "kto"):
        own.set("method.beta", own.take("pref_beta", 0.1), "pref_beta")
    if own.method == "dpo":
        share = own.take("pref_ftx", 0)
        own.set("method.loss_type", [loss, "sft"] if share else loss, "pref_loss")
        own.set("method.loss_weights", [1, share] if share else None, "pref_ftx")
    own.move({"dpo_label_smoothing": "label_smoothing", "ppo_epochs": "num_ppo_epochs"}, "method.")
    own.move({"kto_chosen_weight": "desirable_weight", "kto_rejected_weight": "undesirable_weight"}, "method.")
    own.move({"reward_model": "reward", "adapter_name_or_path": "model.name"})
    if (kind := own.take("finetuning_type", "lora")) not in ("lora", "full"):
        own.left["finetuning_type"] = kind
    if kind == "lora":
        own.left.setdefault("lora_alpha", 2 * own.left.setdefault("lora_rank", 8))
    own.left |= {key: _listed(own.left[key]) for key in ("additional_target",) if own.left.get(key)}
    targets = own.take("lora_target", "all")
    own.left |= {f"load_in_{bits}bit": True for bits in [own.take("quantization_bit")] if bits}
    _adapter(own, kind == "lora", "all-linear" if targets == "all" else _listed(targets))
    folder, most = own.take("dataset_dir", "data"), own.take("max_samples")
    for ours, theirs in (("train", "dataset"), ("eval", "eval_dataset")):
        sources = [_catalogued(own, folder, name, stage) | {"max_rows": most} for name in _listed(own.take(theirs, []))]
        own.set(f"data.{ours}", [_source(own, source) for source in sources] or None, theirs)


def _catalogued(own: Translation, folder: str, name: str, stage: str) -> dict[str, Any]:
    """LLaMA-Factory's entry in `dataset_info.json`, whose folder is relative to where it is run."""
    places = [Path(folder), *(above / folder for above in (own.folder.resolve(), *own.folder.resolve().parents))]
    found = next((place for place in places if (place / "dataset_info.json").is_file()), None)
    entry = json.loads((found / "dataset_info.json").read_text(encoding="utf-8-sig")).get(name) if found else None
    if not (found and entry):
        own.notes.append(f"There is no {folder}/dataset_info.json with `{name}`. Check that data set's path.")
        return {"path": name if Path(name).suffix else f"{folder}/{name}.json"}
    ours = {
        "prompt": "text" if stage == "pt" else "instruction",
        "query": "input",
        "response": "output",
        "kto_tag": "label",
    }
    ours["messages"] = _turns_column(entry.get("tags", {}).get("role_tag", "from"), entry.get("ranking"))
    columns = {theirs: ours.get(role, role) for role, theirs in entry.get("columns", {}).items()}
    place = {"path": entry["hf_hub_url"]} if "hf_hub_url" in entry else {"path": str(found / entry["file_name"])}
    renamed = {theirs: role for theirs, role in columns.items() if theirs != role}
    return place | {"name": entry.get("subset"), "split": entry.get("split"), "rename": renamed}


def _axolotl(own: Translation, path: Path) -> None:
    kind = own.take("rl", "reward_model" if own.take("reward_model") else "sft")
    own.method = own.method or {"ipo": "dpo"}.get(kind, kind)
    own.set("method.loss_type", "ipo" if kind == "ipo" else None, "rl")
    own.batch = own.take("micro_batch_size", 1) * own.take("gradient_accumulation_steps", 1)
    if total := own.take("batch_size"):  # over all processes
        own.batch, own.is_global = total, True
    own.left |= own.take("trl", {})
    own.move(COMMON | {"num_epochs": "train.num_train_epochs", "lr_scheduler": "train.lr_scheduler_type"})
    own.default("train.lr_scheduler_type", "cosine")
    own.move(
        dict.fromkeys(["dpo_beta", "rl_beta", "orpo_alpha"], "beta") | {"dpo_label_smoothing": "label_smoothing"},
        "method.",
    )
    own.move({f"kto_{key}": key for key in ("desirable_weight", "undesirable_weight")}, "method.")
    own.move({"hub_model_id": "hub.repo_id", "chat_template_jinja": "model.chat_template"})
    own.left |= {"optim": optimizer} if (optimizer := own.take("optimizer")) else {}
    if functions := own.take("reward_funcs"):
        own.set("reward", [".py:".join(name.rsplit(".", 1)) for name in functions], "reward_funcs")
    targets = own.take("lora_target_modules")
    _adapter(own, own.take("adapter"), "all-linear" if own.take("lora_target_linear") or not targets else targets)
    fields = {"field_messages": "messages", "field_chosen": "chosen", "field_rejected": "rejected"}
    for ours, theirs in (("train", "datasets"), ("eval", "test_datasets")):
        sources = []
        for i, entry in enumerate(own.take(theirs, [])):
            entry = dict(entry)
            source = {key: entry.pop(key, None) for key in SOURCE_KEYS}
            names = {entry.pop(key): role for key, role in fields.items() if key in entry}
            role = entry.pop("message_property_mappings", {}).get("role") or entry.pop("message_field_role", "role")
            turns = _turns_column(role, "chosen" in names.values())
            names = {column: turns if ours == "messages" else ours for column, ours in names.items()}
            sources.append(_source(own, source | {"rename": {a: b for a, b in names.items() if a != b}}))
            own.left |= {f"{theirs}.{i}.{key}": value for key, value in entry.items()}
        own.set(f"data.{ours}", sources or None, theirs)


def _adapter(own: Translation, has_one: Any, targets: Any) -> None:
    if not has_one:
        own.values["model.lora"] = None, "lora"
        return
    own.move(LORA, "model.lora.")
    own.set("model.lora.target_modules", "all-linear" if targets == ["all-linear"] else targets, "lora_target_modules")
    for theirs, ours in {"load_in_8bit": "int8", "load_in_4bit": "nf4"}.items():
        own.set("model.quantization", ours if own.take(theirs) else None, theirs)


def _finish(own: Translation) -> None:
    if (steps := own.take("max_steps", -1)) > 0:
        own.set("train.max_steps", steps, "max_steps")
    if str(own.left.get("optim", "")).startswith("adamw_torch") or own.left.get("optim") == "sgd":
        own.set("train.optim", own.take("optim").removesuffix("_fused"), "optim")
    if own.left.get("bf16") in (True, "auto"):  # `auto` is that wherever it is fast
        own.take("bf16")
    if "data.eval" not in own.values:
        needing = [key for key in ("train.eval_steps", "train.eval_on_start") if key in own.values]
        own.left |= {own.values.pop(key)[1]: True for key in needing}


def _turns_column(role_key: str, has_pair: Any) -> str:
    """What alignkit calls the messages: ShareGPT's, those before a pair of answers, or a whole conversation."""
    return "conversations" if role_key == "from" else "prompt" if has_pair else "messages"


def _source(own: Translation, source: dict[str, Any]) -> dict[str, Any]:
    """Without what is unset. A local file has no split."""
    source, files = dict(source), source.get("data_files")
    files = files[0] if isinstance(files, list) and len(files) == 1 else files
    if isinstance(files, str) and (source["path"] in ("json", "csv", "parquet") or source["path"].endswith(SUFFIXES)):
        source |= {"path": source["path"] if source["path"].endswith(SUFFIXES) else files, "data_files": None}
    if source["path"].endswith(SUFFIXES) and "[" in (split := source.pop("split", None) or ""):
        own.notes.append(f"The slice {split} of {source['path']} is not carried over. Set `fraction` or `max_rows`.")
    return {key: value for key, value in source.items() if value and (key, value) != ("fraction", 1)}


def _listed(names: Any) -> list[str]:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names)
