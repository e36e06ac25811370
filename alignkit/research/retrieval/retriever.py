"""The query encoder: the index's own encoder, with the adapter that the method `rag` trains."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from alignkit.config.model import Lora
from alignkit.core.errors import DamagedFile
from alignkit.core.files import read_versioned, write_json
from alignkit.models import adapters
from alignkit.models.embedder import Embedder, pooled
from alignkit.models.loading import Loader
from alignkit.models.locate import ModelSource
from alignkit.research.retrieval.index import Index

FORMAT_VERSION = 1
#: The query encoder's adapter. It is not saved with the weights, and so is a part of the format.
ADAPTER = Lora(r=16, lora_alpha=32, target_modules="all-linear")
#: The name of the policy's auxiliary module.
RETRIEVER = "retriever"
#: What the method `rag` leaves beside its generator: the options of its training, and the query encoder's adapter.
RECORD_FILE = "retriever.json"
WEIGHTS_FILE = "retriever.safetensors"


class Retriever(nn.Module):
    """Embeds queries into the space of an index's passages."""

    def __init__(self, index: Index, loader: Loader, generator: ModelSource, seed: int | None = None) -> None:
        """Load the index's encoder, with the adapter that is saved beside `generator`.

        If none is saved, it gets a new adapter when a `seed` is given, and otherwise has none.
        """
        super().__init__()
        encoder = index.encoder(generator.trust_remote_code)
        self._pooling = index.layout.pooling
        self._tokenize = Embedder(encoder, loader, self._pooling).tokens
        self.network = loader.backbone(encoder)
        record_path = generator.added.get(RECORD_FILE)
        if seed is not None or record_path:
            model = self.network.model
            if isinstance(model, PeftModel):
                model = adapters.merge(model)
            self.network.model = adapters.create(model, ADAPTER, seed or 0)
        if record_path:
            try:
                saved = load_file(record_path.with_name(WEIGHTS_FILE))
                trained = {name: saved[name] for name, parameter in self.named_parameters() if parameter.requires_grad}
                self.load_state_dict(trained, strict=False)
            except (SafetensorError, KeyError, RuntimeError, FileNotFoundError):
                raise DamagedFile(f"{generator} has no whole {WEIGHTS_FILE}. Fetch it again.") from None

    def forward(self, queries: Sequence[str]) -> Tensor:
        """Embed the queries as unit vectors. [queries, hidden]"""
        return pooled(self.network, self._tokenize(queries), self._pooling)


def write_record(folder: Path, index: Index, options: Mapping[str, Any]) -> None:
    """Write `retriever.json` into a generator's folder."""
    record = {
        "format_version": FORMAT_VERSION,
        "encoder_fingerprint": index.encoder_fingerprint,
        "options": dict(options),
    }
    write_json(folder / RECORD_FILE, record)


def trained_options(generator: ModelSource, index: Index) -> dict[str, Any]:
    """The options that a run of `rag` was trained with, or none for another model.

    It refuses an index that the generator cannot use: one of tokens, or one with another encoder than its own.
    """
    index.require_unit("passage")
    index.encoder(generator.trust_remote_code)  # refuses an encoder that is gone or has changed
    path = generator.added.get(RECORD_FILE)
    if path is None:
        return {}
    record = read_versioned(path, FORMAT_VERSION)
    if not isinstance(record.get("options"), dict):
        raise DamagedFile(f"{path} is damaged. Fetch it again.")
    index.require_encoder(str(record.get("encoder_fingerprint")), f"the one that {generator} was trained with")
    return dict(record["options"])
