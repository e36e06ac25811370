"""From the name and options that a user gave to the decoder for a model."""

import re

from alignkit.config.schema import ComponentConfig, UnnamedConfig
from alignkit.core.errors import UserError
from alignkit.decoding import DECODERS
from alignkit.decoding.decoder import Decoder
from alignkit.models.locate import ModelSource
from alignkit.research.diffusion.denoiser import DiffusionConfig


def named_for(named: ComponentConfig, design: DiffusionConfig | None) -> ComponentConfig:
    """A diffusion model picks its sampler by itself."""
    return ComponentConfig(name="diffusion", **named.options) if design and isinstance(named, UnnamedConfig) else named


def decoder_for(
    named: ComponentConfig,
    files: ModelSource | None,
    design: DiffusionConfig | None,
    limit: int | None,
    section: str = "decoder",
) -> Decoder:
    """Errors name the key under `section`. Without `files`, the model is taken to have all that the decoder needs."""
    named = named_for(named, design)
    try:
        decoder = DECODERS.resolve(named.name).parse(named.options, "decoder").suited(design, limit)
        return decoder.for_model(files) if files else decoder
    except UserError as error:
        raise UserError(re.sub(r"(?m)^decoder\b", lambda _: section, str(error))) from None
