"""The query encoder: the index's own encoder, with the adapter that the method `rag` trains."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from alignkit.config.schema import Lora
from alignkit.core.errors import DamagedFile
from alignkit.core.files import read_versioned, write_json
from alignkit.models import adapters
from alignkit.models.embedder import Embedder, pooled
from alignkit.models.loading import Loader
from alignkit.models.locate import ModelSource
from alignkit.research.retrieval.index import Index

FORMAT_VERSION = 1
#: Part of the format.
ADAPTER = Lora(r=16, lora_alpha=32, target_modules="all-linear")
#: The name of the policy's auxiliary module.
RETRIEVER = "retriever"
#: What the method `rag` leaves beside its generator: the options of its training, and the query encoder's adapter.
RECORD_FILE = "retriever.json"
WEIGHTS_FILE = "retriever.safetensors"


class Retriever(nn.Module):
    def __init__(self, index: Index, loader: Loader, files: ModelSource, seed: int | None = None) -> None:
        """For the generator of `files`. It has an adapter if that has one for it, or if a `seed` starts one."""
        super().__init__()
        encoder, self._pooling = index.encoder(files.trust_remote_code), index.layout.pooling
        self._tokens, self.network = Embedder(encoder, loader, self._pooling).tokens, loader.backbone(encoder)
        record = files.added.get(RECORD_FILE)
        if seed is not None or record:
            model = self.network.model
            model = adapters.merge(model) if isinstance(model, PeftModel) else model
            self.network.model = adapters.create(model, ADAPTER, seed or 0)
        if record:
            try:
                saved = load_file(record.with_name(WEIGHTS_FILE))
                trained = {name: saved[name] for name, parameter in self.named_parameters() if parameter.requires_grad}
                self.load_state_dict(trained, strict=False)
            except (SafetensorError, KeyError, RuntimeError, FileNotFoundError):
                raise DamagedFile(f"{files} has no whole {WEIGHTS_FILE}. Fetch it again.") from None

    def forward(self, queries: Sequence[str]) -> Tensor:
        """Unit vectors. [queries, hidden]"""
        return pooled(self.network, self._tokens(queries), self._pooling)


def write_record(folder: Path, index: Index, options: Mapping[str, Any]) -> None:
    record = {"encoder_fingerprint": index.encoder_fingerprint, "options": dict(options)}
    write_json(folder / RECORD_FILE, {"format_version": FORMAT_VERSION, **record})


def trained_options(files: ModelSource, index: Index) -> dict[str, Any]:
    """Those that a run of `rag` was trained with. Its query encoder must suit the index."""
    index.require_unit("passage")
    index.encoder(files.trust_remote_code)
    path = files.added.get(RECORD_FILE)
    if path is None:
        return {}
    record = read_versioned(path, FORMAT_VERSION)
    if not isinstance(record.get("options"), dict):
        raise DamagedFile(f"{path} is damaged. Fetch it again.")
    index.require_encoder(str(record.get("encoder_fingerprint")), f"the one that {files} was trained with")
    return dict(record["options"])
