"""Layers that PEFT and transformers spell out in many operations, each as one that makes and keeps fewer tensors."""

from functools import partial
from typing import Any, TypeVar

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from alignkit.models.onednn import linear, use_onednn, weight_of

M = TypeVar("M", bound=nn.Module)


def with_fast_kernels(model: M) -> M:
    """In place. The results agree to rounding."""
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):
            model.set_submodule(name, nn.GELU("tanh"))
        elif type(module) is lora.Linear and type(module.base_layer) in (nn.Linear, Conv1D):
            module.forward = partial(_adapted, module)
    return use_onednn(model)


def _adapted(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """PEFT keeps all but one plain, active adapter; and ZeRO-3's layers, whose weights come with their own calls."""
    base, (name, *others) = layer.base_layer, layer.active_adapters or [None]
    usual = args or kwargs or others or layer.disable_adapters or layer.merged or name not in layer.lora_A
    if not (usual or name in layer.lora_variant or getattr(layer.lora_dropout[name], "p", 0)):
        down, up = layer.lora_A[name], layer.lora_B[name]
        plain = up.bias is None and not hasattr(up.weight, "ds_id") and torch.backends.mkldnn.enabled
        if plain and not base.weight.requires_grad and (base.bias is None or not base.bias.requires_grad):
            dtype = base.weight.dtype
            return _LoRA.apply(x.to(dtype), down.weight.to(dtype), up.weight.to(dtype), base, layer.scaling[name])
    return type(layer).forward(layer, x, *args, **kwargs)


class _LoRA(torch.autograd.Function):
    """The adapter's product is added in place, in both directions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, base: Any, scale: float) -> Tensor:
        low = x.reshape(-1, x.shape[-1]) @ down.T
        ctx.base, ctx.scale = base, scale
        ctx.save_for_backward(x, down, up, low)
        output = linear(x, weight_of(base), base.bias)
        output.view(len(low), -1).addmm_(low, up.T, alpha=scale)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, down, up, low), (needs_x, needs_adapter, *_) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.reshape(len(low), -1)
        by_low = (grad @ up).mul_(ctx.scale)
        by_x = linear(grad, weight_of(ctx.base).T).addmm_(by_low, down).view(x.shape) if needs_x else None
        if not needs_adapter:
            return by_x, None, None, None, None
        return by_x, by_low.T @ x.reshape(len(low), -1), (low.T @ grad).mul_(ctx.scale).T, None, None
