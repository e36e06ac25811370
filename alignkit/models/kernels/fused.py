"""Fused LoRA, SwiGLU and RMSNorm layers, which allocate and keep fewer tensors than those of PEFT and transformers.

Each replaces a module's `forward`, and leaves its class and its weights as they are. It calls the original `forward`
whenever it does not apply. `torch.backends.mkldnn.enabled = False` turns all of them off, on any device.
"""

from functools import partial
from typing import Any, NamedTuple, TypeVar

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
    """Switch the model to the fused layers and to oneDNN, in place. Its results change only by rounding."""
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):
            model.set_submodule(name, nn.GELU("tanh"))
        elif _is_lora_linear(module):
            module.forward = partial(_lora_forward, module)
        elif _is_swiglu(module) and _is_lora_linear(module.down_proj):
            module.forward = partial(_swiglu_forward, module)
        elif _has_same_forward(module, LlamaRMSNorm) and _is_invertible(module.weight):
            module.forward = partial(_rms_norm_forward, module)
    return use_onednn(model)


def _is_lora_linear(module: Any) -> bool:
    return type(module) is lora.Linear and type(module.base_layer) in (nn.Linear, Conv1D)


def _is_swiglu(module: Any) -> bool:
    return _has_same_forward(module, LlamaMLP) and isinstance(module.act_fn, nn.SiLU | SiLUActivation)


def _has_same_forward(module: nn.Module, known_class: type[nn.Module]) -> bool:
    """Whether a module's `forward` has the same bytecode as that of a known class.

    Many architectures have a copy of Llama's class, and others have its attributes but compute something else.
    """
    code = getattr(type(module).forward, "__code__", None)
    if code is None:
        return False
    known_code = known_class.forward.__code__
    return all(getattr(code, part) == getattr(known_code, part) for part in ("co_code", "co_names", "co_consts"))


def _is_invertible(weight: Tensor) -> bool:
    """Whether `_RMSNorm` can divide its output by this weight, to get the normalised input back."""
    return not weight.requires_grad and weight.dtype == torch.float32 and bool((weight.abs() > 1e-12).all())


class _Adapter(NamedTuple):
    """A LoRA layer's parts, with the matrices in the precision of the base weight."""

    #: [rank, inputs]
    lora_a: Tensor
    #: [outputs, rank]
    lora_b: Tensor
    base_layer: Any
    scale: float


def _fusable_adapter(layer: Any) -> _Adapter | None:
    """The layer's adapter if it has exactly one plain, active adapter on a frozen base. PEFT computes all others."""
    name, *other_names = layer.active_adapters or [None]
    if other_names or layer.disable_adapters or layer.merged or name not in layer.lora_A:
        return None
    lora_a = layer.lora_A[name]
    lora_b = layer.lora_B[name]
    has_dropout = getattr(layer.lora_dropout[name], "p", 0)
    if name in layer.lora_variant or has_dropout or lora_b.bias is not None:
        return None
    if hasattr(lora_b.weight, "ds_id"):  # ZeRO-3 gathers a weight only when its own module is called
        return None
    base_layer = layer.base_layer
    if not torch.backends.mkldnn.enabled or any(parameter.requires_grad for parameter in base_layer.parameters()):
        return None
    dtype = base_layer.weight.dtype
    return _Adapter(lora_a.weight.to(dtype), lora_b.weight.to(dtype), base_layer, layer.scaling[name])


def _lora_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    adapter = _fusable_adapter(layer)
    if adapter is None or args or kwargs or x.numel() == 0:
        return type(layer).forward(layer, x, *args, **kwargs)
    return _LoRA.apply(x.to(adapter.lora_a.dtype), None, *adapter)


def _swiglu_forward(mlp: Any, x: Tensor) -> Any:
    adapter = _fusable_adapter(mlp.down_proj)
    if adapter is None or x.numel() == 0:
        return type(mlp).forward(mlp, x)
    up = mlp.up_proj(x).to(adapter.lora_a.dtype)
    gate = mlp.gate_proj(x).to(adapter.lora_a.dtype)
    return _LoRA.apply(up, gate, *adapter)


def _rms_norm_forward(norm: Any, x: Tensor) -> Any:
    is_frozen = not norm.weight.requires_grad
    is_sharded = hasattr(norm.weight, "ds_id")
    is_float32 = x.dtype == norm.weight.dtype == torch.float32
    if is_frozen and not is_sharded and is_float32 and torch.backends.mkldnn.enabled:
        return _RMSNorm.apply(x, norm.weight, norm.variance_epsilon)
    return type(norm).forward(norm, x)


class _RMSNorm(torch.autograd.Function):
    """RMSNorm with a frozen weight. It saves its output, which the next LoRA layer saves anyway, and not its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        # output = x * scale * weight, where scale = 1 / sqrt(mean(x^2) + epsilon)
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight))
        scale = mean_square.add_(epsilon).rsqrt_()
        output: Tensor = (x * scale).mul_(weight)
        ctx.save_for_backward(output, weight, scale)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        output, weight, scale = ctx.saved_tensors
        # grad_x = scale * (grad_output * weight - normalized * mean(grad_output * output)), all in one buffer
        buffer = grad_output * output
        projection = buffer.mean(-1, keepdim=True)
        normalized = torch.div(output, weight, out=buffer)
        grad_x = normalized.mul_(-projection).addcmul_(grad_output, weight).mul_(scale)
        return grad_x, None, None


class _LoRA(torch.autograd.Function):
    """A frozen linear layer with a LoRA adapter, whose product is added in place in both directions.

    output = base_layer(inputs) + scale * inputs @ lora_a.T @ lora_b.T

    `inputs` is `x`, or with a gate `silu(gate) * x`, as in SwiGLU's down projection. Neither that product nor
    `silu(gate)` is saved: they are a third of a Llama layer's activations, and cheap to compute again.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor | None, lora_a: Tensor, lora_b: Tensor, base_layer: Any, scale: float
    ) -> Tensor:
        inputs = x if gate is None else F.silu(gate).mul_(x)
        low_rank = inputs.reshape(-1, x.shape[-1]) @ lora_a.T  # [tokens, rank]
        ctx.base_layer = base_layer
        ctx.scale = scale
        ctx.save_for_backward(x, gate, lora_a, lora_b, low_rank)
        output = linear(inputs, weight_of(base_layer), base_layer.bias)
        output.view(len(low_rank), -1).addmm_(low_rank, lora_b.T, alpha=scale)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, lora_a, lora_b, low_rank = ctx.saved_tensors
        needs_grad_x, needs_grad_gate, needs_grad_adapter, *_ = ctx.needs_input_grad
        token_count = len(low_rank)
        grad_output = grad_output.reshape(token_count, -1)
        grad_low_rank = (grad_output @ lora_b).mul_(ctx.scale)
        activated_gate = None if gate is None else F.silu(gate)

        grad_x = grad_gate = grad_a = grad_b = None
        if needs_grad_x or needs_grad_gate:
            grad_inputs = linear(grad_output, weight_of(ctx.base_layer).T).addmm_(grad_low_rank, lora_a).view(x.shape)
            if activated_gate is None:
                grad_x = grad_inputs
            else:
                grad_gate = torch.ops.aten.silu_backward(grad_inputs * x, gate)
                grad_x = grad_inputs.mul_(activated_gate)
        if needs_grad_adapter:
            inputs = x if activated_gate is None else activated_gate.mul_(x)
            grad_a = grad_low_rank.T @ inputs.reshape(token_count, -1)
            grad_b = (low_rank.T @ grad_output).mul_(ctx.scale).T
        return grad_x, grad_gate, grad_a, grad_b, None, None
