"""What goes to the Hub: a model's or a data set's own files and nothing else, with no trace of this machine."""

import json
import os
import re
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path, PurePath
from typing import Any

import yaml
from huggingface_hub import DatasetCard, get_token

from alignkit.config.locations import child_key, is_path
from alignkit.config.schema import Hub
from alignkit.core.errors import UserError
from alignkit.core.files import read_versioned
from alignkit.core.hashing import file_fingerprint
from alignkit.curation.card import inert
from alignkit.curation.preparation import FORMAT_VERSION, MANIFEST
from alignkit.hub.card import THIS_FOLDER, Base, model_card
from alignkit.hub.finished import FinishedRun
from alignkit.models.locate import ADAPTER_CONFIG, ModelSource, locate
from alignkit.models.saved_kinds import ADDED_FILES

#: The names that make up a model. Whatever else lies beside them stays here.
MODEL_FILES = (
    *("adapter_model.safetensors", "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *(ADAPTER_CONFIG, "config.json", "generation_config.json", *ADDED_FILES),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
#: Rejected rows stay here, and so do the answers' ratings, which hold their text.
DATA_FILES = ("train.jsonl", "test.jsonl", MANIFEST, "README.md")
SETTINGS = (ADAPTER_CONFIG, "config.json", "tokenizer_config.json")
SHAPE_KEYS = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")

#: A name in the repository, and the file or the content.
UploadFiles = dict[str, Path | bytes]


def is_model_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in MODEL_FILES)


def named_base(name: str, trained: ModelSource) -> Base:
    """`hub.base_model`, if it has the shape of the model that was trained."""
    files = locate(name, trust_remote_code=trained.trust_remote_code)
    if files.commit is None or files.adapter is not None:
        raise UserError(f"hub.base_model: {name} is no whole model on the Hub. Name the one that was trained on.")
    for key in SHAPE_KEYS:
        theirs, ours = (getattr(model.config.get_text_config(), key, None) for model in (files, trained))
        if theirs != ours:
            raise UserError(f"hub.base_model: {name} has {key} {theirs}, and the trained model {ours}. Name its copy.")
    return Base(name, files.commit)


def pack(run: FinishedRun, folder: Path, hub: Hub) -> UploadFiles:
    """`folder` is the run's output, or the model that was merged from it."""
    base = named_base(hub.base_model, run.source) if hub.base_model else run.base
    names = (path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")))
    parcel: UploadFiles = {name: folder / name for name in names if is_model_file(name)}
    if run.source.trust_remote_code:  # saving copied the code that the configs name
        named = "".join((folder / name).read_text(encoding="utf-8") for name in SETTINGS if name in parcel)
        parcel |= {path.name: path for path in sorted(folder.glob("*.py")) if '"auto_map"' in named}
    texts = {}
    for name in filter(parcel.__contains__, SETTINGS):
        settings = _without_paths(json.loads((folder / name).read_text(encoding="utf-8")))
        if name == ADAPTER_CONFIG:
            settings |= {"base_model_name_or_path": base and base.name, "revision": base and base.commit}
        texts[name] = json.dumps(settings, indent=2, ensure_ascii=False) + "\n"

    recipe, card = run.recipe | {"hub": hub.model_dump()}, run.output / "README.md"
    if folder == run.output and card.is_file() and file_fingerprint(card) != run.summary["card_fingerprint"]:
        edited = card.read_bytes().decode("utf-8-sig", errors="replace")
        texts["README.md"] = edited.replace(THIS_FOLDER, str(hub.repo_id))
    else:
        texts["README.md"] = model_card(recipe, run.summary, base, ADAPTER_CONFIG in parcel, str(hub.repo_id))
    public = {key: value for key, value in _public(recipe).items() if key not in ("output_dir", "hub")}
    if base and run.recipe["model"]["name"] == run.summary["base_model"]:
        public["model"] |= {"name": base.name, "revision": base.commit}
    texts["recipe.yaml"] = yaml.safe_dump(public, sort_keys=False, allow_unicode=True)
    for name, text in texts.items():
        _require_no_secret(name, text, run.output.parent)
    return parcel | {name: text.encode() for name, text in texts.items()}


def pack_data(folder: Path, license: str | None) -> UploadFiles:
    """Of a prepared folder. Its rows may speak of paths, but hold no token."""
    written = read_versioned(folder / MANIFEST, FORMAT_VERSION, written=dict)["written"]
    rows = {f"{split}.jsonl": folder / f"{split}.jsonl" for split, count in written.items() if count}
    for name, path in rows.items():
        with path.open(encoding="utf-8", errors="replace") as file:
            holds_token = _token_pattern().search
            if line := next((number for number, text in enumerate(file, start=1) if holds_token(text)), None):
                raise UserError(f"{name}, line {line} would publish an access token. Prepare again with mask=keys.")
    texts = {name: (folder / name).read_text(encoding="utf-8-sig", errors="replace") for name in DATA_FILES[2:]}
    if license:
        card = DatasetCard(re.sub(r"(?<=\*\*Licence:\*\* ).*", lambda _: inert(license), texts["README.md"]))
        card.data["license"] = license
        texts["README.md"] = card.content
    for name, text in texts.items():
        _require_no_secret(name, text, folder.resolve())
    return {**rows, **{name: text.encode() for name, text in texts.items()}}


def sizes(parcel: UploadFiles) -> dict[str, int]:
    return {name: len(c) if isinstance(c, bytes) else c.stat().st_size for name, c in parcel.items()}


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers notes where it loaded from."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (key.endswith(("_path", "_file")) and isinstance(value, str))
    }


def _public(values: Any, key: str = "") -> Any:
    """A recipe with each local path cut to its last part."""
    if isinstance(values, Mapping):
        return {name: _public(value, child_key(key, name)) for name, value in values.items()}
    if isinstance(values, list):
        return [_public(value, key) for value in values]
    is_local = isinstance(values, str) and (is_path(key, values) or key.endswith(".data_files"))
    return PurePath(values).name if is_local and PurePath(values).is_absolute() else values


def _token_pattern() -> re.Pattern[str]:
    return re.compile("|".join([r"\bhf_[A-Za-z0-9]{30,}", *map(re.escape, filter(None, [get_token()]))]))


def _require_no_secret(name: str, text: str, folder: Path) -> None:
    """Free text, such as an edited card or a template's arguments, can hold anything."""
    if _token_pattern().search(text):
        raise UserError(f"{name} would publish an access token. Take it out of {folder}, and revoke it.")
    for path in (folder, Path.home(), Path.cwd()):
        if len(path.parts) > 2 and re.search(rf"(?<![\w/.]){re.escape(os.fspath(path))}(?![\w-])", text):
            raise UserError(f"{name} would publish the local path {path}. Take it out of {folder}.")
