"""Checks that a model's weights and outputs hold no NaN or infinity."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from alignkit.core.errors import UserError

_ADVICE = "Fetch the model again, or train it again with a lower train.learning_rate."


def require_finite_weights(network: nn.Module) -> None:
    """Raise a `UserError` that names the first weight with a NaN or an infinity.

    Weights that are quantised or sharded are not read. Their damage shows in the model's outputs.
    """
    for name, parameter in network.named_parameters():
        is_sharded = parameter.numel() == 0 or isinstance(parameter, DTensor)  # by ZeRO-3, or by FSDP
        if parameter.is_floating_point() and not is_sharded:
            extremes = torch.stack(parameter.detach().aminmax())  # a NaN spreads to both, and nothing is copied
            if not extremes.isfinite().all():
                raise UserError(f"The weight {name} of {_name_of(network)} is not finite. {_ADVICE}")


def require_finite_outputs(network: nn.Module, outputs: Tensor) -> None:
    """Raise a `UserError` if the network's outputs hold a NaN or an infinity. It waits for the device."""
    if not outputs.isfinite().all():
        raise UserError(
            f"The outputs of {_name_of(network)} are not finite: its weights are damaged or huge. {_ADVICE}"
        )


def _name_of(network: nn.Module) -> str:
    model = network.get_submodule("model")
    name = str(getattr(model, "name_or_path", "") or "the model")
    return f"{name} with its adapter" if hasattr(model, "peft_config") else name
