"""Check what an objective returns, so that a mistake in it gets a message that names the term."""

import logging

from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.terms import Term

logger = logging.getLogger(__name__)


def check_terms(terms: object, batch: Batch) -> None:
    """Refuse anything but a mapping of names to terms that have one value for each unit of `batch`."""
    if not isinstance(terms, dict):
        raise UserError(
            f"The objective returned a {type(terms).__name__}. It should return a dict of terms, such as "
            '{"loss": Loss(values, tokens)}.'
        )
    for name, term in terms.items():
        if not isinstance(term, Term) or not isinstance(term.values, Tensor):
            raise UserError(f"The objective's `{name}` should be Loss(tensor, unit) or Term(tensor, unit).")
        if not callable(term.per) or not callable(term.denominator):
            raise UserError(
                f"The unit of `{name}` should be `tokens`, `answers`, `pairs` or `rows`, imported from alignkit.extend."
            )
        expected = batch.count(term.per)
        if term.values.dim() == 0 or len(term.values) != expected:
            raise UserError(
                f"`{name}` has the shape {list(term.values.shape)}, and its micro-batch has {expected} "
                f"{getattr(term.per, '__name__', 'units')}. Return one value for each, and take no mean or sum."
            )


class LossChecker:
    """Checks the terms that a learner is about to train on. It gives each warning once."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def __call__(self, terms: dict[str, Term], batch: Batch) -> None:
        check_terms(terms, batch)
        losses = {name: term for name, term in terms.items() if term.weight}
        if not losses:
            raise UserError("The objective returned no `Loss` with a weight, so there is nothing to train on.")
        if not any(loss.values.requires_grad for loss in losses.values()):
            raise UserError(f"`{next(iter(losses))}` has no gradient. Compute it from the objective's `model`.")
        for name, loss in losses.items():
            if loss.values.numel() > len(loss.values) and name not in self._warned:
                self._warned.add(name)
                logger.warning(
                    "The loss `%s` has the shape %s, where one value for each unit is expected, and all its values "
                    "are added up. If two tensors were broadcast against each other, the loss is wrong.",
                    name,
                    list(loss.values.shape),
                )
