"""A batch of growing sequences with their KV cache. Decoders see logits, and choose rows and tokens."""

from collections.abc import Sequence
from copy import copy
from typing import Protocol, Self

import torch
from torch import Tensor

from alignkit.core.groups import Tokens
from alignkit.models.policy import Policy
from alignkit.models.row_cache import RowCache


class Rows(Protocol):
    """What a search loop asks of a session."""

    logits: Tensor

    def select(self, rows: Sequence[int]) -> None: ...

    def append(self, tokens: Sequence[int]) -> None: ...


class Session:
    """Use it inside the policy's forward pass, without gradients."""

    def __init__(self, policy: Policy, prompts: Sequence[Tokens]) -> None:
        """Read each distinct prompt once, and start one row for each of `prompts`."""
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        self._cache = RowCache.of(policy, list(distinct))
        self._policy = policy
        self._head = policy.head()
        #: Of each row's next token, in float32. [rows, vocabulary]
        self.logits = self._logits(self._cache.first_states)
        self.select([distinct[prompt] for prompt in prompts])

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order. A row may be left out, or named twice to fork it."""
        if list(rows) != list(range(len(self.logits))):
            self._cache.select(rows)
            self.logits = self.logits[list(rows)]

    def append(self, tokens: Sequence[int]) -> None:
        """Give each row one more token."""
        ids = torch.tensor(tokens, device=self.logits.device)
        self.logits = self._logits(self._cache.read(ids[:, None])[:, 0])

    def copy(self) -> Self:
        twin = copy(self)
        twin._cache = self._cache.copy()
        return twin

    def states_after(self, embedded: Tensor, real: Tensor) -> Tensor:
        """Read embeddings, with gradients if they have any. The rows stay as they were. [rows, places, hidden]"""
        return self._cache.copy().read(embedded, real)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self._head.logits(hidden)
        self._policy.watch_logits(logits)
        return logits
