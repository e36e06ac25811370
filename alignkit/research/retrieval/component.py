"""What a method that retrieves needs beside the policy, checked without weights: an index and its encoder."""

from pathlib import Path

from alignkit.config.schema import ComponentConfig, UnnamedConfig
from alignkit.core.errors import UserError
from alignkit.models.locate import ModelSource
from alignkit.research.retrieval.index import Index
from alignkit.research.retrieval.prompts import Retrieving
from alignkit.research.retrieval.retriever import trained_options, write_record


class Retrieval:
    def __init__(self, options: Retrieving, generator: ModelSource) -> None:
        if options.index is None:
            raise UserError("method.index: it needs one. Build it with `alignkit index`, and name its folder.")
        self._options, self.index = options, Index(options.index)
        trained_options(generator, self.index)
        self.files = self.index.encoder(generator.trust_remote_code)

    def decoder(self, named: ComponentConfig) -> ComponentConfig:
        """The run's evaluation answers as the model is trained to, unless it names another decoder."""
        if named.name != "rag" and not isinstance(named, UnnamedConfig):
            return named
        return ComponentConfig(name="rag", **self._options.model_dump() | named.options)

    def write(self, folder: Path) -> None:
        write_record(folder, self.index, self._options.model_dump(exclude={"index"}))
