"""A batch of growing sequences with their KV cache. Decoders see logits, and choose rows and tokens."""

from collections.abc import Sequence
from copy import copy, deepcopy
from inspect import signature
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from transformers import DynamicCache

from alignkit.core.groups import Tokens
from alignkit.models.policy import Policy


class Rows(Protocol):
    """What a search loop asks of a session."""

    logits: Tensor

    def select(self, rows: Sequence[int]) -> None: ...

    def append(self, tokens: Sequence[int]) -> None: ...


class Session:
    """Use it inside the policy's forward pass, without gradients."""

    def __init__(self, policy: Policy, prompts: Sequence[Tokens]) -> None:
        """Read each distinct prompt once, and start one row for each of `prompts`."""
        self._backbone, self._head, self._device = policy.transformer.base_model, policy.head(), policy.device
        self._cache = DynamicCache(config=policy.transformer.config)
        # The argument's name differs between architectures, and between releases of transformers.
        accepted = signature(self._backbone.forward).parameters
        self._cache_argument = next(name for name in ("cache", "cache_params", "past_key_values") if name in accepted)
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        width = max(map(len, distinct))
        tokens = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in distinct], device=self._device)
        lengths = torch.tensor([len(prompt) for prompt in distinct], device=self._device)
        self._real = torch.arange(width, device=self._device) >= (width - lengths)[:, None]
        #: Of each row's next token, in float32. [rows, vocabulary]
        self.logits = self._read(tokens)
        self.select([distinct[prompt] for prompt in prompts])

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order. A row may be left out, or named twice to fork it."""
        if list(rows) != list(range(len(self._real))):
            index = torch.tensor(rows, device=self._device)
            self._cache.reorder_cache(index)
            self._real, self.logits = self._real[index], self.logits[index]

    def append(self, tokens: Sequence[int]) -> None:
        """Give each row one more token."""
        self._real = torch.cat([self._real, torch.ones_like(self._real[:, :1])], 1)
        self.logits = self._read(torch.tensor(tokens, device=self._device)[:, None])

    def copy(self) -> Self:
        twin = copy(self)
        twin._cache = deepcopy(self._cache)
        return twin

    def states_after(self, embedded: Tensor, real: Tensor) -> Tensor:
        """Read embeddings, with gradients if they have any. The rows stay as they were. [rows, places, hidden]"""
        twin = self.copy()
        twin._real = torch.cat([self._real, real], 1)
        return twin._states(embedded.shape[1], inputs_embeds=embedded)

    def _read(self, tokens: Tensor) -> Tensor:
        return self._head.logits(self._states(tokens.shape[1], input_ids=tokens)[:, -1])

    def _states(self, places: int, **inputs: Any) -> Tensor:
        inputs |= {"attention_mask": self._real.long(), self._cache_argument: self._cache}
        positions = (self._real.cumsum(1) - 1).clamp(min=0)[:, -places:]
        hidden: Tensor = self._backbone(**inputs, position_ids=positions, use_cache=True).last_hidden_state
        return hidden
