"""A session in which a row can try several tokens before it takes one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from alignkit.core.groups import Tokens
from alignkit.models.policy import Policy
from alignkit.models.prefix_cache import PrefixCache


class Trial:
    """No cache is copied for a try, and the token that is taken is not read again."""

    def __init__(self, policy: Policy, prompts: Sequence[Tokens]) -> None:
        self._cache, self._texts, self._tried = PrefixCache(policy, prompts), list(prompts), dict[Tokens, Tensor]()
        self.head = policy.head()
        #: Of each row, after each of its tokens. [tokens, hidden]
        self.states = self._cache.prompt_states(prompts)
        self.logits = self._next_logits()

    def tried(self, rows: Sequence[int], tokens: Tensor) -> Tensor:
        """The state after each of these rows' candidates. [rows, candidates] -> [rows, candidates, hidden]"""
        texts = [(*self._texts[row], token) for row, own in zip(rows, tokens.tolist(), strict=True) for token in own]
        states = self._cache.states(texts)
        self._tried.update(zip(texts, states, strict=True))
        return states.view(*tokens.shape, -1)

    def select(self, rows: Sequence[int]) -> None:
        self._texts, self.states = [self._texts[row] for row in rows], [self.states[row] for row in rows]

    def append(self, tokens: Sequence[int]) -> None:
        self._texts = [(*text, token) for text, token in zip(self._texts, tokens, strict=True)]
        if untried := [text for text in self._texts if text not in self._tried]:
            self._tried.update(zip(untried, self._cache.states(untried), strict=True))
        self.states = [torch.cat([s, self._tried[t][None]]) for s, t in zip(self.states, self._texts, strict=True)]
        self.logits = self._next_logits()
        self._tried.clear()
        self._cache.keep(self._texts)

    def _next_logits(self) -> Tensor:
        return self.head.logits(torch.stack([states[-1] for states in self.states]))
