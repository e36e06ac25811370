"""The losses of the methods that retrieve."""

import torch
from torch import Tensor


def marginal_nll(log_weights: Tensor, logp: Tensor, per_token: bool) -> Tensor:
    """Of an answer under a mixture that is drawn from once, or for each token. [parts], [parts, tokens] -> []"""
    return -(log_weights[:, None] + (logp if per_token else logp.sum(1, keepdim=True))).logsumexp(0).sum()


def retrieval_nll(queries: Tensor, keys: Tensor, positive: Tensor, allowed: Tensor) -> Tensor:
    """-log of the share that each query gives to its positive keys. The masks are [queries, keys]. [queries]"""
    scores = (queries @ keys.T / keys.shape[1] ** 0.5).masked_fill(~allowed, -torch.inf)
    return scores.logsumexp(1) - scores.masked_fill(~positive, -torch.inf).logsumexp(1)
