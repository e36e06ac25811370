"""Frozen float32 matrix products through oneDNN, on x86 CPUs.

PyTorch gives them to MKL, which on AMD's cores leaves AVX-512 unused, and is slow on few rows. The results agree to
rounding. `torch.backends.mkldnn.enabled = False` turns this off.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

M = TypeVar("M", bound=nn.Module)

# Older releases of PyTorch do not name the CPU.
_IS_INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
#: The most rows for which oneDNN is the faster. With AVX2 alone, that is sampling and the head's chunks.
MAX_ROWS = 8 if _IS_INTEL else {"AVX512": math.inf, "AVX2": 128}.get(torch.backends.cpu.get_cpu_capability(), 0)
#: oneDNN rearranges its second factor in every call. With so few rows, they are the cheaper one.
FEW_ROWS = 64
#: On Intel's cores, MKL is up to twice as fast on these many rows if they are its second factor.
SWAPPED_ROWS = range(9, 33) if _IS_INTEL else range(0)
#: Below this many weights, preparing a kernel for each new shape costs more than it saves.
MIN_WEIGHTS = 1 << 16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for use where no gradient is recorded."""
    if not _applies(x, weight):
        return F.linear(x, weight, bias)
    if _is_swapped(x, weight):
        return _unswapped(weight @ x.reshape(-1, x.shape[-1]).T, x, bias)
    multiply: Callable[..., Tensor] = torch.ops.mkldnn._linear_pointwise
    if x.numel() <= FEW_ROWS * x.shape[-1] and weight.is_contiguous() and not _IS_INTEL:
        return _unswapped(multiply(weight, x.reshape(-1, x.shape[-1]).contiguous(), None, "none", [], ""), x, bias)
    return multiply(x.contiguous(), weight, bias, "none", [], "")


def use_onednn(model: M) -> M:
    """Reroute the model's frozen linear layers, in place."""
    for module in model.modules():
        if type(module) in (nn.Linear, Conv1D) and not any(p.requires_grad for p in module.parameters()):
            module.forward = partial(_forward, module)
    return model


def _applies(x: Tensor, weight: Tensor) -> bool:
    return (
        x.is_cpu
        and x.numel() > 0
        and (x.numel() <= MAX_ROWS * x.shape[-1] or _is_swapped(x, weight))
        and torch.backends.mkldnn.is_available()
        and x.dtype == weight.dtype == torch.float32
        and weight.numel() >= MIN_WEIGHTS
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


def _is_swapped(x: Tensor, weight: Tensor) -> bool:
    return x.numel() // x.shape[-1] in SWAPPED_ROWS and weight.is_contiguous()


def _unswapped(product: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    return (product.T if bias is None else product.T + bias).contiguous().view(*x.shape[:-1], -1)


def _forward(module: Any, x: Tensor) -> Tensor:
    frozen = _applies(x, module.weight) and not module.weight.requires_grad
    output: Tensor = _FrozenLinear.apply(x, module) if frozen else type(module).forward(module, x)
    return output


def weight_of(module: Any) -> Tensor:
    """[outputs, inputs]"""
    weight: Tensor = module.weight
    return weight.T if isinstance(module, Conv1D) else weight


class _FrozenLinear(torch.autograd.Function):
    """It keeps the module, not its weight, which ZeRO-3 frees and gathers again before the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, module: Any) -> Tensor:
        ctx.module = module
        return linear(x, weight_of(module), module.bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return linear(grad, weight_of(ctx.module).T), None
