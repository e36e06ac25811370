"""Dynamic loss scaling, which keeps the gradients of a float16 backward pass within that type's range.

float16 rounds values below 3e-8 to zero, and those above 65,504 to infinity. So the loss is multiplied by a power of
two before the backward pass, and the float32 gradients are divided by it afterwards. If they overflow, the learner
computes them again at half the scale. Unlike `torch.amp.GradScaler` it skips no update, so every row is trained on,
and the scale changes the result only by rounding.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from alignkit.core.ranks import Ranks

INITIAL_SCALE = 2.0**16
MIN_SCALE = 1.0
#: Without a limit, updates whose gradient is zero would raise the scale for ever.
MAX_SCALE = 2.0**24
#: The scale doubles after this many updates without an overflow. So at most about 1% of the updates are done twice.
GROWTH_INTERVAL = 100


@dataclass
class LossScale:
    """The factor on a learner's loss. It is the same on all ranks. A checkpoint stores these fields by name."""

    scale: float = INITIAL_SCALE
    updates_since_change: int = 0

    def unscale(self, gradients: Iterable[Tensor], ranks: Ranks) -> bool:
        """Divide this rank's gradients by the scale, in place. Returns whether those of all ranks are finite."""
        gradients = list(gradients)
        for gradient in gradients:
            gradient.div_(self.scale)
        has_overflowed = not torch.nn.utils.get_total_norm(gradients).isfinite()
        return not ranks.all_reduce(torch.tensor([int(has_overflowed)]))

    def halve(self) -> bool:
        """Lower the scale after an overflow. Returns False if it is as low as it goes."""
        if self.scale <= MIN_SCALE:
            return False
        self.scale /= 2
        self.updates_since_change = 0
        return True

    def count_update(self) -> None:
        """Note an update without an overflow, and double the scale after enough of them."""
        self.updates_since_change += 1
        if self.updates_since_change >= GROWTH_INTERVAL:
            self.scale = min(2 * self.scale, MAX_SCALE)
            self.updates_since_change = 0
