"""Read the layers of a model that was passed in Python and that bitsandbytes has quantised."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from alignkit.core.errors import UserError
from alignkit.models.network import is_quantized_layer

#: The largest value of a weight in int8, by which bitsandbytes scales each row.
_INT8_MAX = 127


def quantization_of(model: Any) -> str | None:
    """The value of `model.quantization` that has the model's format. Formats that it does not offer are refused."""
    formats = set()
    for module in filter(is_quantized_layer, model.modules()):
        formats.add(getattr(module.weight, "quant_type", "int8"))
    if not formats and getattr(model, "is_quantized", False):
        raise UserError("model: it is not quantised by bitsandbytes. Load it unquantised, and set model.quantization.")
    if len(formats) > 1 or "fp4" in formats:
        raise UserError(
            f"model: it is quantised to {' and '.join(sorted(formats))}, and a run trains on nf4 or on int8. Load it "
            'with bnb_4bit_quant_type="nf4", or load it unquantised and set model.quantization.'
        )
    return formats.pop() if formats else None


def dequantized(layer: Any) -> Tensor:
    """The values that a quantised layer's weight stands for. [outputs, inputs]"""
    from bitsandbytes import functional

    if layer.weight.dtype == torch.int8:
        # The scales move from the weight to the layer in its first forward pass.
        scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        return _scaled(layer.weight.data, scales)
    layer = _unpacked(layer)
    values: Tensor = functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return values


def quantizes_to(weight: Tensor, layer: Any) -> bool:
    """Whether `weight`, [outputs, inputs], gives the layer's weight when it is quantised with the layer's settings."""
    from bitsandbytes import functional

    weight = weight.to(layer.weight.device).contiguous()
    if layer.weight.dtype == torch.int8:
        codes, scales, _ = functional.int8_vectorwise_quant(weight.half())
        return torch.equal(_scaled(codes, scales), dequantized(layer))
    layer = _unpacked(layer)
    state = layer.weight.quant_state
    codes, new_state = functional.quantize_4bit(
        weight.to(state.dtype), blocksize=state.blocksize, compress_statistics=state.nested, quant_type=state.quant_type
    )
    return torch.equal(functional.dequantize_4bit(codes, new_state), dequantized(layer))


def _scaled(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes * scales[:, None] / _INT8_MAX).half()


def _unpacked(layer: Any) -> Any:
    """The layer, or a copy in the usual layout if bitsandbytes has repacked it for inference on a CPU."""
    if not getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
        return layer
    copy = deepcopy(layer)
    copy.state_dict()  # this restores the layout, in place
    return copy
