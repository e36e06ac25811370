"""Checks that a model's weights and outputs hold no NaN or infinity."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from alignkit.core.errors import UserError

_ADVICE = "Fetch the model again, or train it again with a lower train.learning_rate."
FLOAT16_ADVICE = (
    "float16 holds no value above 65,504, and models that were trained in bfloat16, such as Gemma and T5, can exceed "
    "that. Set model.dtype=float32, or bfloat16 on a GPU that supports it."
)


def require_finite_weights(network: nn.Module) -> None:
    """Raise a `UserError` that names the first weight with a NaN or an infinity.

    Weights that are quantised or sharded are not read. Their damage shows in the model's outputs.
    """
    for name, parameter in network.named_parameters():
        is_sharded = parameter.numel() == 0 or isinstance(parameter, DTensor)  # by ZeRO-3, or by FSDP
        if parameter.is_floating_point() and not is_sharded:
            extremes = torch.stack(parameter.detach().aminmax())  # a NaN spreads to both, and nothing is copied
            if not extremes.isfinite().all():
                advice = _advice(parameter.dtype)
                raise UserError(f"The weight {name} of {_name_of(network)} is not finite. {advice}")


def require_finite_outputs(network: nn.Module, outputs: Tensor) -> None:
    """Raise a `UserError` if the network's outputs hold a NaN or an infinity. It waits for the device."""
    if outputs.isfinite().all():
        return
    dtype = getattr(network, "dtype", None)
    cause = "its activations overflow" if dtype == torch.float16 else "its weights are damaged or huge"
    raise UserError(f"The outputs of {_name_of(network)} are not finite: {cause}. {_advice(dtype)}")


def _advice(dtype: torch.dtype | None) -> str:
    if dtype == torch.float16:
        return f"{FLOAT16_ADVICE} If that does not help, the weights are damaged. {_ADVICE}"
    return _ADVICE


def _name_of(network: nn.Module) -> str:
    model = network.get_submodule("model")
    name = str(getattr(model, "name_or_path", "") or "the model")
    return f"{name} with its adapter" if hasattr(model, "peft_config") else name
