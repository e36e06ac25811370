"""Find out what a model's name stands for, from its small files alone."""

import json
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from glob import escape
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, PreTrainedConfig

from alignkit.core.connection import HUB
from alignkit.core.errors import UserError, first_line, suggest
from alignkit.core.files import read_versioned
from alignkit.core.hashing import file_fingerprint, fingerprint
from alignkit.models.exports import require_loadable
from alignkit.models.saved_kinds import ADDED_FILES, SAVED_KINDS, SavedKind

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PIPELINE_RECORD, PIPELINE_FORMAT = "pipeline.json", 1
RUN_RECORD, RUN_FORMAT = "run.json", 1
HEAD_WEIGHT = re.compile(r"\.(score|classifier|classifier\.out_proj)\.weight$")


@dataclass(frozen=True)
class ModelSource:
    """A base model, with an adapter or without."""

    #: A Hub id or a folder.
    base: str
    #: The Hub commit that the branch or tag led to when the model was located; None for a folder.
    commit: str | None
    config: PreTrainedConfig
    trust_remote_code: bool
    adapter: Path | None = None
    #: Those of `ADDED_FILES` that it has.
    added: Mapping[str, Path] = field(default_factory=dict)

    @cached_property
    def adapter_settings(self) -> dict[str, Any]:
        return json.loads((self.adapter / ADAPTER_CONFIG).read_text(encoding="utf-8")) if self.adapter else {}

    @property
    def revision(self) -> str | None:
        """What every file is loaded at. It is the commit, since a branch may move while a command runs."""
        return self.commit

    def __str__(self) -> str:
        return str(self.adapter or self.base)

    @property
    def recipe(self) -> dict[str, Any] | None:
        """The resolved recipe of the run in whose folder the model lies."""
        return run_record(Path(str(self)).parent).get("recipe")

    def base_record(self, run: Path) -> dict[str, str] | None:
        """What lets a run's adapter find a local base model again, and know it."""
        if self.commit is not None:
            return None
        return {"path": os.path.relpath(self.base, run.resolve()), "fingerprint": _base_fingerprint(Path(self.base))}

    @property
    def saved_kind(self) -> SavedKind | None:
        """Its entry in the registry of saved kinds, if it has the files of one."""
        return next((kind for kind in SAVED_KINDS if kind.files[0] in self.added), None)

    @property
    def is_encoder(self) -> bool:
        """Whether every token sees all others."""
        masked = type(self.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(self.config, "is_decoder", False)
        return bool(masked or self.config.is_encoder_decoder)

    @property
    def has_head(self) -> bool:
        """Whether it is meant to score text, instead of writing it."""
        if self.adapter:
            return self.adapter_settings.get("task_type") == "SEQ_CLS"
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())

    @cached_property
    def labels(self) -> int:
        """The outputs of its head; 0 for an adapter that was saved without one."""
        if self.adapter is None:
            return int(self.config.num_labels)
        try:
            with safe_open(self.adapter / ADAPTER_WEIGHTS, "np") as file:
                heads = [name for name in file.keys() if HEAD_WEIGHT.search(name)]  # noqa: SIM118
                return min((int(file.get_slice(name).get_shape()[0]) for name in heads), default=0)
        except SafetensorError as error:
            raise UserError(f"{self.adapter / ADAPTER_WEIGHTS} is damaged ({error}). Fetch it again.") from None

    def require_head(self) -> None:
        if not self.has_head or not self.labels:
            raise UserError(
                f"{self} has no head that scores text, so its rewards would be random. "
                "Name a run that trained one, as `reward_model` does, or a sequence classifier."
            )

    def require_standard_model(self) -> None:
        """Refuse a model that does not work as the transformers model that its config names."""
        if self.saved_kind and self.saved_kind.nonstandard:
            raise UserError(
                f"{self} is {self.saved_kind.nonstandard}. It can only generate, be evaluated, or be trained further "
                "by its own method. Name another model."
            )

    def require_language_model(self) -> None:
        self.require_standard_model()
        known = self.trust_remote_code or type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        if self.is_encoder or self.has_head or not known:
            raise UserError(f"{self} is no causal language model. Name one that writes text.")

    def require_masked_model(self) -> None:
        self.require_standard_model()
        if not self.is_encoder or self.has_head or self.config.is_encoder_decoder:
            raise UserError(f"{self} is no masked language model. Name one, such as FacebookAI/roberta-base.")

    def label_index(self, label: str | None, how: str) -> int:
        """The head's output for a label's name or number. `how` tells the user where to give it."""
        names = {str(name): int(i) for i, name in self.config.id2label.items() if int(i) < self.labels}
        if label is None and self.labels > 1:
            raise UserError(f"{self} has the labels {', '.join(names)}. Choose one with {how}.")
        known = {name.lower(): i for name, i in names.items()} | {str(i): i for i in range(self.labels)}
        if label is not None and label.lower() not in known:
            raise UserError(f"{self} has no label `{label}`. {suggest(label, names)}")
        return 0 if label is None else known[label.lower()]

    @cached_property
    def fingerprint(self) -> str:
        """Follows the weights, wherever they lie."""
        files = [self.adapter / ADAPTER_WEIGHTS, self.adapter / ADAPTER_CONFIG] if self.adapter else []
        files += self.added.values()
        return fingerprint(self.commit or _base_fingerprint(Path(self.base)), list(map(file_fingerprint, files)))


def locate(name: str, revision: str | None = None, trust_remote_code: bool = False) -> ModelSource:
    """`name` is a Hub id, a model or adapter folder, or a run folder."""
    folder = _folder_of(name, revision)
    adapter, added = None, {file: folder / file for file in ADDED_FILES if (folder / file).is_file()}
    if (folder / ADAPTER_CONFIG).is_file():
        adapter, name = folder, str(folder)
        if not (adapter / ADAPTER_WEIGHTS).is_file():
            raise UserError(f"{name}: the adapter has no {ADAPTER_WEIGHTS}. Save it again with PEFT.")
        try:
            settings = json.loads((adapter / ADAPTER_CONFIG).read_text(encoding="utf-8"))
            name, revision = settings["base_model_name_or_path"] or "", settings.get("revision")
            name = _recorded_base(adapter, name)
            folder = _folder_of(name, revision)
        except (ValueError, KeyError, UserError) as error:
            raise UserError(f"{adapter / ADAPTER_CONFIG} does not lead to its base model: {error}") from None
    local = Path(name).is_dir()
    if local and not _weight_files(folder):
        raise UserError(f"{folder}: this folder has a config but no weights. Save the model there again.")
    base = str(folder) if local else name
    commit = None if local else folder.name
    try:
        config = AutoConfig.from_pretrained(base, revision=commit, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{name}: transformers cannot read this model ({first_line(error)}) "
            "If it has code of its own that you trust, set model.trust_remote_code=true (for `index`, without "
            "`model.`; for `merge` and `push`, pass --trust-remote-code)."
        ) from None
    return ModelSource(base, commit, config, trust_remote_code, adapter, added)


def download_weights(files: ModelSource) -> None:
    """Put into the Hub's cache what loading the model needs, beside what locating it and its tokenizer fetched."""
    small = ["README.md", "generation_config.json", *["*.py"] * files.trust_remote_code]
    for weights in ("model*.safetensors*", "pytorch_model*.bin*") if files.commit else ():
        try:
            folder = snapshot_download(
                files.base, revision=files.commit, allow_patterns=[*small, weights], ignore_patterns="*/*"
            )
        except Exception as error:  # as in `_folder_of`
            raise UserError(f"{files.base}: the download failed ({first_line(error)}). Run it again.") from None
        if _weight_files(Path(folder)):
            return
    if files.commit:
        raise UserError(f"{files.base} has no weights in the Hub or its cache. Check the id and the network.")


def run_record(run: Path) -> dict[str, Any]:
    record = run / RUN_RECORD
    return read_versioned(record, RUN_FORMAT, recipe=dict, fingerprints=dict) if record.is_file() else {}


def _recorded_base(adapter: Path, named: str) -> str:
    """A local base may have moved with the run, or have been set aside when a pipeline redid its stage."""
    record = run_record(adapter.parent)
    own_record = record.get(adapter.name)  # a further model of the run has an entry under its folder's name
    if isinstance(own_record, dict) and "base" in own_record:
        record = own_record
    if not (base := record.get("base")):
        return named
    beside = (adapter.parent / base["path"]).resolve()
    for folder in (Path(named), beside, *beside.parent.parent.glob(f"*.replaced-*/{escape(beside.name)}")):
        if (folder / "config.json").is_file() and _base_fingerprint(folder) == base["fingerprint"]:
            return str(folder)
    raise UserError(f"{named} no longer holds the weights that it was trained on. Name their folder in that file.")


def _base_fingerprint(folder: Path) -> str:
    return fingerprint([file_fingerprint(path) for path in (folder / "config.json", *_weight_files(folder))])


def _folder_of(name: str, revision: str | None) -> Path:
    """The folder with the model's or the adapter's config: for a Hub id, its snapshot in the cache."""
    path = Path(name)
    for export in (path, path / "adapter", path / "model"):
        require_loadable(export)
    if name and path.is_dir():
        if (path / PIPELINE_RECORD).is_file():  # a pipeline stands for the last stage that it trains
            last = read_versioned(path / PIPELINE_RECORD, PIPELINE_FORMAT, output=str | None)["output"]
            if last and (path / "summary.json").is_file():
                return _folder_of(str(path / last), revision)
        for folder in (path, path / "adapter", path / "model"):
            if (folder / ADAPTER_CONFIG).is_file() or (folder / "config.json").is_file():
                return folder.resolve()
        if (path / "recipe.yaml").is_file():
            raise UserError(f"{name}: this run has not finished. Finish it with: alignkit train {shlex.quote(name)}")
        raise UserError(f"{name}: this folder has no config.json or {ADAPTER_CONFIG}. Name a model, adapter or run.")
    if path.is_absolute() or path.exists() or name.startswith(".") or name.count("/") > 1:
        raise UserError(f"{name}: no such model folder. Check the path; a Hub id has the form owner/name.")
    HUB.settle()
    try:
        folder = _download_configs(name, revision)
        for kind in SAVED_KINDS:
            with suppress(EntryNotFoundError):
                for file in kind.files:
                    hf_hub_download(name, file, revision=folder.name)
        return folder
    except Exception as error:  # the client raises unrelated types for a bad id, a refusal and a dead network
        raise UserError(
            f"{name}: no such local folder, and the Hub did not give it ({first_line(error)}). Check the id, "
            "model.revision and the network; for a gated or private model, run `hf auth login`. For a node without "
            "a network, run `alignkit prefetch` first."
        ) from None


def _download_configs(name: str, revision: str | None) -> Path:
    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent
    except EntryNotFoundError:
        folder = Path(hf_hub_download(name, ADAPTER_CONFIG, revision=revision)).parent
        hf_hub_download(name, ADAPTER_WEIGHTS, revision=folder.name)
        for optional in ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja"):
            try:
                hf_hub_download(name, optional, revision=folder.name)
            except EntryNotFoundError:
                continue
        return folder


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
