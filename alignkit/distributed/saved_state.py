"""What a strategy restores its state from. It asks only for the ranges that its rank holds."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor


class FlatTensor(Protocol):
    """A whole tensor, flattened, which may end in padding. It may be on the disk, and is read a range at a time."""

    def __getitem__(self, span: slice, /) -> Tensor:
        """Read the values from `span.start` to `span.stop`."""


#: For each kind of state, such as the weights or a moment, the tensor of each trained parameter by its name.
SavedState = Mapping[str, Mapping[str, FlatTensor]]
