"""Copy values from the host to a device without waiting for it."""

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
