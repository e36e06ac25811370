"""Turn the decoder that a user named into the one that runs on a given model."""

import re

from alignkit.config.schema import ComponentConfig, UnnamedConfig
from alignkit.core.errors import UserError
from alignkit.decoding import DECODERS
from alignkit.decoding.decoder import Decoder
from alignkit.models.kinds import ModelKind
from alignkit.models.locate import ModelSource


def with_default_name(config: ComponentConfig, kind: ModelKind) -> ComponentConfig:
    """If the user named no decoder and the model's kind has a default, name that one."""
    if kind.default_decoder and isinstance(config, UnnamedConfig):
        return ComponentConfig(name=kind.default_decoder, **config.options)
    return config


def decoder_for(
    config: ComponentConfig, source: ModelSource, kind: ModelKind, context_length: int | None, section: str = "decoder"
) -> Decoder:
    """Create the decoder and check it against the model, without weights. Errors name their key under `section`."""
    config = with_default_name(config, kind)
    try:
        decoder = DECODERS.resolve(config.name).parse(config.options, "decoder")
        kind.check_decoder(config.name)
        decoder = decoder.for_kind(kind, context_length)
        if kind.gives_scores:  # it never runs, and only its length limit is used
            return decoder
        return decoder.for_model(source)
    except UserError as error:
        raise UserError(re.sub(r"(?m)^decoder\b", lambda _: section, str(error))) from None
