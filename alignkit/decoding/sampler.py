"""The one interface through which rollouts and `generate` get answers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

from alignkit.decoding.decoder import Completion, Context, Decoder, Request
from alignkit.models.runner import ModelRunner

#: A token in the KV cache takes at most this fraction of the memory that it takes in training.
CACHE_TOKENS_PER_BUDGET = 16


class Sampler(Protocol):
    """Only tokens, seeds and text cross it, so an inference server with the policy's current weights could fill it."""

    def __call__(self, requests: Sequence[Request]) -> list[Completion]:
        """One answer for each request, in order, and the same on every rank."""


@dataclass(frozen=True)
class LocalSampler:
    """Decodes on the policy's own weights, each rank an equal share of the tokens."""

    policy: ModelRunner
    decoder: Decoder
    context: Context

    def __call__(self, requests: Sequence[Request]) -> list[Completion]:
        done = self.answer(dict(enumerate(requests)))
        return [done[i] for i in range(len(requests))]

    def answer(
        self, requests: Mapping[int, Request], after_batch: Callable[[dict[int, Completion]], None] | None = None
    ) -> dict[int, Completion]:
        ranks = self.policy.ranks
        # Prompts of like length waste little padding, and equal ones stay together, to be read once.
        order = sorted(requests, key=lambda i: (len(requests[i].prompt), requests[i].prompt))
        tokens = [len(requests[i].prompt) + self.decoder.token_limit(requests[i]) for i in order]
        total, middles = sum(tokens), (end - own / 2 for own, end in zip(tokens, accumulate(tokens), strict=True))
        share = [i for i, middle in zip(order, middles, strict=True) if middle * ranks.size // total == ranks.rank]
        done: dict[int, Completion] = {}
        with self.policy.independent() as network:
            for indices in self._batches(requests, share):
                decoded = network(self.decoder.decode, self.context, [requests[i] for i in indices])
                done |= (new := dict(zip(indices, decoded, strict=True)))
                if after_batch:
                    after_batch(new)
        return {i: completion for part in ranks.gather(done) for i, completion in part.items()}

    def _batches(self, requests: Mapping[int, Request], order: list[int]) -> Iterator[list[int]]:
        batch: list[int] = []
        for i in order:
            cached = (len(batch) + 1) * self.decoder.width * (len(requests[i].prompt) + self.decoder.max_new_tokens)
            if batch and cached > self.policy.budget * CACHE_TOKENS_PER_BUDGET:
                yield batch
                batch = []
            batch.append(i)
        if batch:
            yield batch
