"""The losses of RAG and NPM."""

import torch
from torch import Tensor


def marginal_nll(log_weights: Tensor, logp: Tensor, per_token: bool) -> Tensor:
    """RAG's negative log-likelihood of one completion, marginalised over the passages. []

    Args:
        log_weights: The log of each passage's weight w_z. [passages]
        logp: The log-probability of each completion token after each passage. [passages, tokens]
        per_token: Whether to marginalise for each token (RAG-Token), or once (RAG-Sequence).
    """
    if not per_token:
        logp = logp.sum(1, keepdim=True)
    # RAG-Token: -sum_t log sum_z w_z p(y_t | z, y_<t). RAG-Sequence: -log sum_z w_z p(y | z).
    return -(log_weights[:, None] + logp).logsumexp(0).sum()


def retrieval_nll(queries: Tensor, keys: Tensor, is_positive: Tensor, is_allowed: Tensor) -> Tensor:
    """NPM's contrastive loss: minus the log of the softmax share that each query gives its positive keys. [queries]

    Args:
        queries: The states of the masks. [queries, hidden]
        keys: The states of the tokens that can be retrieved. [keys, hidden]
        is_positive: The keys that a query should retrieve. [queries, keys]
        is_allowed: The keys that count at all for a query. [queries, keys]
    """
    scores = (queries @ keys.T / keys.shape[1] ** 0.5).masked_fill(~is_allowed, -torch.inf)
    # -log(sum_positive exp(score) / sum_allowed exp(score))
    return scores.logsumexp(1) - scores.masked_fill(~is_positive, -torch.inf).logsumexp(1)
