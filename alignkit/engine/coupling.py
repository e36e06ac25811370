"""A loss that ties a batch's rows together, made to fit into micro-batches.

It is differentiated once, by features that were gathered without gradients. Each micro-batch is then replayed against
those slopes, which gives the same gradient as one pass over the whole batch.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Unit, answers


def with_feature_gradients(
    batch: Batch, features: Tensor, loss: Callable[[Tensor], Tensor], per: Unit = answers
) -> Batch:
    """`loss` makes one number of all features. [one `per` unit, width]"""
    with torch.enable_grad():
        value = loss(features := features.detach().requires_grad_())
        (slopes,) = torch.autograd.grad(value, features)
    return batch.attach(per, slope=slopes * len(features), coupled=value.detach().expand(len(features)))


def replayed(batch: Batch, features: Tensor) -> Loss:
    """Its mean over the whole batch has that loss's value and gradient."""
    return Loss(batch["coupled"] + ((features - features.detach()) * batch["slope"]).sum(1), batch.fields["slope"].per)
