"""From the name and options that a user gave to the decoder for a model."""

from alignkit.config.schema import Named, Unnamed
from alignkit.decoding import DECODERS
from alignkit.decoding.decoder import Decoder
from alignkit.models.denoiser import Design


def named_for(named: Named, design: Design | None) -> Named:
    """A diffusion model picks its sampler by itself."""
    return Named(name="diffusion", **named.options) if design and isinstance(named, Unnamed) else named


def decoder_for(named: Named, design: Design | None, limit: int | None, section: str = "decoder") -> Decoder:
    named = named_for(named, design)
    return DECODERS[named.name].parse(named.options, section).suited(design, limit)
