"""Copy values between the host and a device, without holding up other work."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def to_device(
    values: Tensor | np.ndarray | Sequence[Any], device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """Return the values as a tensor on `device`. Use it in code that runs for each token or each micro-batch.

    `torch.tensor(values, device=device)`, `tensor.to(device)` and indexing with a list all wait until a GPU has
    finished its queued work, and the GPU then idles while the host prepares more.
    """
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def to_host(values: Tensor) -> Tensor:
    """Return the values on the CPU. Use it where a collective operation may be queued on the device.

    `values.cpu()` would wait inside the copy, and block the CUDA calls of all other threads until it ends. If a rank
    never joins the collective, the thread that saves a hung job's last step could then not read the weights.
    """
    if values.is_cuda:
        torch.accelerator.current_stream(values.device).synchronize()
    return values.cpu()
