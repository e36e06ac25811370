"""The interface through which rollouts and `generate` get completions, and its implementation on local weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

from alignkit.decoding.completions import Completion, Request
from alignkit.decoding.context import DecodingContext
from alignkit.decoding.decoder import Decoder
from alignkit.models.runner import ModelRunner

#: The KV cache may hold this many tokens for each token of the training budget. A cached token takes at most one
#: part in this many of the memory that it takes in training.
CACHE_TOKENS_PER_BUDGET = 16


class Sampler(Protocol):
    """Generates completions.

    Only tokens, seeds and text cross this interface, so an inference server with the policy's current weights can
    implement it.
    """

    def __call__(self, requests: Sequence[Request]) -> list[Completion]:
        """One completion for each request, in order, and the same on every rank."""


@dataclass(frozen=True)
class LocalSampler:
    """Runs a decoder on the policy's own weights. Each rank takes an equal share of the tokens."""

    policy: ModelRunner
    decoder: Decoder
    context: DecodingContext

    def __call__(self, requests: Sequence[Request]) -> list[Completion]:
        """One completion for each request, in order, and the same on every rank."""
        completions = self.answer(dict(enumerate(requests)))
        return [completions[index] for index in range(len(requests))]

    def answer(
        self, requests: Mapping[int, Request], after_batch: Callable[[dict[int, Completion]], None] | None = None
    ) -> dict[int, Completion]:
        """Generate a completion for each request, and return all ranks' completions under their requests' keys.

        `after_batch` is called with the completions of each batch that this rank finishes.
        """
        local_keys = self._keys_of_this_rank(requests)
        local_completions: dict[int, Completion] = {}
        with self.policy.independent() as network:
            for keys in self._batches(requests, local_keys):
                decoded = network(self.decoder.decode, self.context, [requests[key] for key in keys])
                batch_completions = dict(zip(keys, decoded, strict=True))
                local_completions.update(batch_completions)
                if after_batch:
                    after_batch(batch_completions)

        completions: dict[int, Completion] = {}
        for rank_completions in self.policy.ranks.gather(local_completions):
            completions.update(rank_completions)
        return completions

    def _keys_of_this_rank(self, requests: Mapping[int, Request]) -> list[int]:
        """This rank's share of the requests, from the shortest prompt to the longest."""
        ranks = self.policy.ranks
        # Prompts of similar length waste little padding, and equal prompts stay together, to be read once.
        keys = sorted(requests, key=lambda key: (len(requests[key].prompt), requests[key].prompt))
        sizes = [len(requests[key].prompt) + self.decoder.token_limit(requests[key]) for key in keys]
        total = sum(sizes)

        # All tokens are divided into equal ranges, and a request goes to the rank whose range holds its middle.
        local_keys = []
        for key, size, end in zip(keys, sizes, accumulate(sizes), strict=True):
            middle = end - size / 2
            if middle * ranks.size // total == ranks.rank:
                local_keys.append(key)
        return local_keys

    def _batches(self, requests: Mapping[int, Request], keys: list[int]) -> Iterator[list[int]]:
        """Split `keys`, which are sorted by prompt length, into batches whose KV cache fits the token budget."""
        batch: list[int] = []
        for key in keys:
            rows = (len(batch) + 1) * self.decoder.width
            longest_row = len(requests[key].prompt) + self.decoder.max_new_tokens
            if batch and rows * longest_row > self.policy.budget * CACHE_TOKENS_PER_BUDGET:
                yield batch
                batch = []
            batch.append(key)
        if batch:
            yield batch
