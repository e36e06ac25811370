"""Gradient caching: a loss that couples the rows of a batch, computed in micro-batches.

The features of the whole batch are first gathered without gradients, and the loss is differentiated once with respect
to them. Each micro-batch then recomputes its features and backpropagates those gradients through the model. The
result is the same gradient as that of one pass over the whole batch.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Unit, answers


def with_feature_gradients(
    batch: Batch, features: Tensor, loss: Callable[[Tensor], Tensor], per: Unit = answers
) -> Batch:
    """Attach the value of `loss(features)` and its gradient to the batch, for `replayed` to read.

    `features` [units, width] has one row for each `per` unit of the whole batch, and `loss` reduces it to a scalar.
    """
    with torch.enable_grad():
        features = features.detach().requires_grad_()
        value = loss(features)
        (gradients,) = torch.autograd.grad(value, features)
    # The engine takes the mean over the units, so each unit's gradient is multiplied by their number.
    num_units = len(features)
    return batch.attach(per, feature_gradient=gradients * num_units, coupled_loss=value.detach().expand(num_units))


def cached_gradient_loss(batch: Batch, features: Tensor) -> Loss:
    """A loss term whose mean over the whole batch has the value and the gradient of the coupled loss.

    `batch` is a micro-batch of the result of `with_feature_gradients`, and `features` [units, width] are its
    features, computed with gradients.
    """
    # This is zero in value, and its gradient with respect to `features` is the attached one.
    surrogate = ((features - features.detach()) * batch["feature_gradient"]).sum(1)
    return Loss(batch["coupled_loss"] + surrogate, batch.fields["feature_gradient"].per)
