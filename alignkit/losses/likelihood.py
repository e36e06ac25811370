"""The unlikelihood losses of Welleck et al. (2020), which train a model not to repeat itself."""

import torch
from torch import Tensor

#: The least value of 1 - p, as in the paper. Below it, float32 has too few digits for the gradient.
FLOOR = 1e-5


def unlikelihood(logp: Tensor) -> Tensor:
    """Compute the unlikelihood loss -log(1 - p) from log p, element by element."""
    one_minus_p = -logp.expm1()
    return -one_minus_p.clamp(min=FLOOR).log()


def likelihood_and_unlikelihood(logp: Tensor, alpha: float) -> Tensor:
    """Compute the token-level unlikelihood loss: cross-entropy on a target, plus unlikelihood on negative candidates.

    Args:
        logp: At each position, the log-probability of the target and then those of the negative candidates.
            -inf stands for no token, and adds nothing to the loss. [tokens, 1 + candidates]
        alpha: The weight of the unlikelihood term.

    Returns:
        The loss at each position. [tokens]
    """
    candidate_loss = unlikelihood(logp[:, 1:]).sum(dim=1)
    target_logp = logp[:, 0].nan_to_num(nan=torch.nan, neginf=0.0)  # NaN stays, so that the trainer reports it
    # L = -log p(target) - alpha * sum_c log(1 - p(c))
    return alpha * candidate_loss - target_logp
