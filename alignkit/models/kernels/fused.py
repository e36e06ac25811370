"""Layers that PEFT and transformers spell out in many operations, each as one that makes and keeps fewer tensors."""

from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import NewGELUActivation, SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from alignkit.models.kernels.cpu.onednn import linear, use_onednn, weight_of

M = TypeVar("M", bound=nn.Module)


def with_fast_kernels(model: M) -> M:
    """In place. The results agree to rounding."""
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):
            model.set_submodule(name, nn.GELU("tanh"))
        elif _is_adapted(module):
            module.forward = partial(_adapted, module)
        elif _is_swiglu(module) and _is_adapted(module.down_proj):
            module.forward = partial(_swiglu, module)
        elif _computes_like(module, LlamaRMSNorm) and _is_invertible(module.weight):
            module.forward = partial(_normed, module)
    return use_onednn(model)


def _is_adapted(module: Any) -> bool:
    return type(module) is lora.Linear and type(module.base_layer) in (nn.Linear, Conv1D)


def _is_swiglu(module: Any) -> bool:
    return _computes_like(module, LlamaMLP) and isinstance(module.act_fn, nn.SiLU | SiLUActivation)


def _computes_like(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Many architectures have a copy of Llama's class, and others have its attributes but compute something else."""
    own, known = getattr(type(module).forward, "__code__", None), kind.forward.__code__
    return own is not None and all(getattr(own, p) == getattr(known, p) for p in ("co_code", "co_names", "co_consts"))


def _is_invertible(weight: Tensor) -> bool:
    return not weight.requires_grad and weight.dtype == torch.float32 and bool((weight.abs() > 1e-12).all())


def _adapter(layer: Any) -> tuple[Tensor, Tensor, Any, float] | None:
    """PEFT keeps all but one plain, active adapter; and ZeRO-3's layers, whose weights come with their own calls."""
    base, (name, *others) = layer.base_layer, layer.active_adapters or [None]
    if others or layer.disable_adapters or layer.merged or name not in layer.lora_A or name in layer.lora_variant:
        return None
    down, up = layer.lora_A[name], layer.lora_B[name]
    if getattr(layer.lora_dropout[name], "p", 0) or up.bias is not None or hasattr(up.weight, "ds_id"):
        return None
    if not torch.backends.mkldnn.enabled or any(parameter.requires_grad for parameter in base.parameters()):
        return None
    return down.weight.to(base.weight.dtype), up.weight.to(base.weight.dtype), base, layer.scaling[name]


def _adapted(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    adapter = _adapter(layer)
    if adapter is None or args or kwargs or x.numel() == 0:
        return type(layer).forward(layer, x, *args, **kwargs)
    return _LoRA.apply(x.to(adapter[0].dtype), None, *adapter)


def _swiglu(mlp: Any, x: Tensor) -> Any:
    adapter = _adapter(mlp.down_proj)
    if adapter is None or x.numel() == 0:
        return type(mlp).forward(mlp, x)
    return _LoRA.apply(mlp.up_proj(x).to(adapter[0].dtype), mlp.gate_proj(x).to(adapter[0].dtype), *adapter)


def _normed(norm: Any, x: Tensor) -> Any:
    frozen = not norm.weight.requires_grad and not hasattr(norm.weight, "ds_id")
    if not (frozen and x.dtype == norm.weight.dtype == torch.float32 and torch.backends.mkldnn.enabled):
        return type(norm).forward(norm, x)
    return _RMSNorm.apply(x, norm.weight, norm.variance_epsilon)


class _RMSNorm(torch.autograd.Function):
    """It keeps its output, which the next layer's adapter keeps anyway, and not its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight)).add_(epsilon).rsqrt_()
        output: Tensor = (x * scale).mul_(weight)
        ctx.save_for_backward(output, weight, scale)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        output, weight, scale = ctx.saved_tensors
        by_x = grad * output
        along = by_x.mean(-1, keepdim=True)
        return torch.div(output, weight, out=by_x).mul_(-along).addcmul_(grad, weight).mul_(scale), None, None


class _LoRA(torch.autograd.Function):
    """The adapter's product is added in place, in both directions.

    With a gate, the layer's input is `silu(gate) * x`. Neither that nor its first factor is kept: they are a third of
    a Llama layer's activations, and cheap to compute again.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor | None, down: Tensor, up: Tensor, base: Any, scale: float) -> Tensor:
        inputs = x if gate is None else F.silu(gate).mul_(x)
        low = inputs.reshape(-1, x.shape[-1]) @ down.T
        ctx.base, ctx.scale = base, scale
        ctx.save_for_backward(x, gate, down, up, low)
        output = linear(inputs, weight_of(base), base.bias)
        output.view(len(low), -1).addmm_(low, up.T, alpha=scale)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate, down, up, low), (needs_x, needs_gate, needs_adapter, *_) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.reshape(len(low), -1)
        by_low, opened = (grad @ up).mul_(ctx.scale), None if gate is None else F.silu(gate)
        by_x = by_gate = by_down = by_up = None
        if needs_x or needs_gate:
            by_x = linear(grad, weight_of(ctx.base).T).addmm_(by_low, down).view(x.shape)
            if opened is not None:
                by_gate = torch.ops.aten.silu_backward(by_x * x, gate)
                by_x *= opened
        if needs_adapter:
            by_down = by_low.T @ (x if opened is None else opened.mul_(x)).reshape(len(low), -1)
            by_up = (low.T @ grad).mul_(ctx.scale).T
        return by_x, by_gate, by_down, by_up, None, None
