"""The last layer of a head that gives scores. It computes in float32, whatever precision the model has.

bfloat16 has only 128 values between 4 and 8. Scores that are rounded to it tie, and a tie gives no advantage.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Float32Linear(nn.Linear):
    """A linear layer that computes in float32, also under autocast and with weights in 16 bits."""

    def forward(self, hidden: Tensor) -> Tensor:
        """[..., inputs] -> [..., outputs], in float32."""
        bias = None if self.bias is None else self.bias.float()
        with torch.autocast(hidden.device.type, enabled=False):
            return F.linear(hidden.float(), self.weight.float(), bias)


def output_layer(model: Any) -> nn.Linear:
    """The layer that gives a sequence classifier's logits."""
    layer: nn.Linear = model.get_submodule(_output_layer_name(model))
    return layer


def replace_output_layer(model: Any, labels: int, dtype: torch.dtype, device: torch.device) -> list[str]:
    """Give a sequence classifier a new last layer with `labels` outputs, and return the names of its weights."""
    name = _output_layer_name(model)
    old_layer = model.get_submodule(name)
    layer = nn.Linear(old_layer.in_features, labels, bias=old_layer.bias is not None, dtype=dtype, device=device)
    model.set_submodule(name, layer)
    model.config.num_labels = labels
    model.config.problem_type = None  # transformers derives it from the number of labels
    model.num_labels = labels
    return [f"{name}.{weight_name}" for weight_name, _ in layer.named_parameters()]


def compute_in_float32(layer: nn.Linear) -> None:
    """Turn a linear layer into a `Float32Linear`, in place. It keeps its weights, sharded or not, and its hooks."""
    layer.__class__ = Float32Linear


def _output_layer_name(model: Any) -> str:
    """`score` in a causal model. In an encoder, the last linear layer with one output for each label."""
    if hasattr(model, "score"):
        return "score"
    names: list[str] = []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and module.out_features == model.config.num_labels:
            names.append(name)
    return names[-1]
