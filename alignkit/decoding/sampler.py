"""The interface through which rollouts and `generate` get completions, and its implementation on local weights."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import torch
from torch.distributed.tensor import DTensor

from alignkit.core.errors import UserError
from alignkit.decoding.completions import Completion, Request
from alignkit.decoding.context import DecodingContext
from alignkit.decoding.decoder import Decoder
from alignkit.models.cache_size import GenerationMemory, free_memory
from alignkit.models.network import Network
from alignkit.models.policy import Policy
from alignkit.models.runner import ModelRunner, is_out_of_memory

logger = logging.getLogger(__name__)

#: The share of the free memory that a batch may take. The rest is for fragmentation and short-lived copies.
FREE_MEMORY_SHARE = 0.5
#: On a CPU, where larger batches are no faster, and for a network without a KV cache, a batch also has at most this
#: many tokens for each token of a micro-batch.
CACHE_TOKENS_PER_BUDGET = 16
_OUT_OF_MEMORY = (
    "Out of memory while generating. Lower decoder.max_new_tokens, use shorter prompts, or make the weights smaller "
    "with model.quantization=nf4."
)


class Sampler(Protocol):
    """Generates completions.

    Only tokens, seeds and text cross this interface, so an inference server with the policy's current weights can
    implement it.
    """

    def __call__(self, requests: Sequence[Request]) -> list[Completion]:
        """One completion for each request, in order, and the same on every rank."""


@dataclass(frozen=True)
class LocalSampler:
    """Runs a decoder on the policy's own weights. Each rank takes an equal share of the tokens.

    A rank generates in batches that fit its free memory. Each request has its own seed, so the batches change a
    completion only through rounding.
    """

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
            for batch_completions in self._decode(network, requests, local_keys):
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

    def _decode(
        self, network: Network, requests: Mapping[int, Request], keys: list[int]
    ) -> Iterator[dict[int, Completion]]:
        """Yield the completions of `keys` batch by batch. A batch that runs out of memory is redone in smaller ones."""
        memory = GenerationMemory(network.config, network.dtype, network.packed)
        budget = cache_budget(free_memory(network.device) - _autocast_bytes(network))
        while keys:
            batch, size = self._first_batch(requests, keys, memory, budget)
            try:
                decoded = network(self.decoder.decode, self.context, [requests[key] for key in batch])
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                # Ranks that gather sharded layers together cannot follow one that starts its pass again.
                if len(batch) == 1 or self.policy.host.lockstep:
                    raise UserError(_OUT_OF_MEMORY) from None
                logger.warning("Generating %d completions at once ran out of memory: trying fewer.", len(batch))
                budget = size // 2
                continue
            yield dict(zip(batch, decoded, strict=True))
            keys = keys[len(batch) :]

    def _first_batch(
        self, requests: Mapping[int, Request], keys: list[int], memory: GenerationMemory, budget: int
    ) -> tuple[list[int], int]:
        """The first of `keys` that fit `budget` bytes, and at least one, with the bytes that they take.

        The keys are sorted by the length of their prompts, and every row of a batch is as long as the longest.
        """
        network = self.policy.network
        has_token_limit = network.device.type != "cuda" or not isinstance(network, Policy)
        batch: list[int] = []
        batch_size = 0
        prompts = set()
        for key in keys:
            prompt = requests[key].prompt
            prompts.add(prompt)
            rows = (len(batch) + 1) * self.decoder.width
            length = len(prompt) + self.decoder.max_new_tokens
            row_size = memory.cache(len(prompt), length) + memory.logits()
            size = rows * row_size + len(prompts) * memory.prefill(len(prompt))
            is_over_token_limit = has_token_limit and rows * length > self.policy.budget * CACHE_TOKENS_PER_BUDGET
            if batch and (size > budget or is_over_token_limit):
                break
            batch.append(key)
            batch_size = size
        return batch, batch_size


def cache_budget(free: float) -> int:
    """The bytes that one batch may take, of those that are `free` when generation starts."""
    return max(int(FREE_MEMORY_SHARE * free), 0)


def _autocast_bytes(network: Network) -> int:
    """The 16-bit copies of the trained weights, which autocast keeps until a batch is finished."""
    if network.dtype == torch.float32:
        return 0
    num_weights = 0
    for parameter in network.model.parameters():
        is_sharded = isinstance(parameter, DTensor)
        if parameter.requires_grad and parameter.dtype == torch.float32 and not is_sharded:
            num_weights += parameter.numel()
    return network.dtype.itemsize * num_weights
