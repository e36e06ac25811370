from collections.abc import Sequence

import torch
from pydantic import NonNegativeInt, PositiveInt

from alignkit.core.groups import Tokens
from alignkit.core.hashing import derive_seed
from alignkit.decoding.decoder import Completion, Context, Request
from alignkit.decoding.sample import Sample
from alignkit.models.policy import Policy
from alignkit.models.prefix_cache import PrefixCache


class Chunked(Sample):
    """Draw several tokens in one pass, from a run of `chunked_gan` or `reward_gan` with the same options."""

    chunk_size: PositiveInt | None = 2
    """Tokens a pass; `null` is the whole answer. They are independent, given the text before them and the latent."""
    num_latents: NonNegativeInt = 16
    """Each chunk reads one of this many tokens, drawn at random, which lets its tokens agree; 0 is none."""

    def token_limit(self, request: Request) -> int:
        room = super().token_limit(request)
        fills_context = request.max_length == len(request.prompt) + room
        return max(room - (fills_context and self._has_latent), 1)  # a latent takes a position

    def inputs_for(self, context: Context, request: Request, written: Tokens) -> list[Tokens]:
        """For each token of the next chunk, the text whose last state predicts it. End tokens stand for the unknown."""
        text, room, blank = request.prompt + written, self.token_limit(request), (context.tokenizer.eos_token_id,)
        if self._has_latent and room > 1:
            latents = context.plain_tokens[: self.num_latents]
            text += (*blank, latents[derive_seed(request.seed, len(written)) % len(latents)])
        return [text + blank * i for i in range(min(self.chunk_size or room, room - len(written)))]

    def decode(self, policy: Policy, context: Context, requests: Sequence[Request]) -> list[Completion]:
        cache, head = PrefixCache(policy, [request.prompt for request in requests]), policy.head()
        generators = [torch.Generator(policy.device).manual_seed(request.seed) for request in requests]
        answers: list[Tokens] = [() for _ in requests]
        while active := [i for i, request in enumerate(requests) if not self.ended(context, request, answers[i])]:
            inputs = {i: self.inputs_for(context, requests[i], answers[i]) for i in active}
            states = cache.states([text for texts in inputs.values() for text in texts])
            cache.keep(requests[i].prompt + answers[i] for i in active)
            for i, logits in zip(active, head.logits(states).split([len(inputs[i]) for i in active]), strict=True):
                logits = self.penalised(logits, [requests[i].prompt + answers[i]] * len(logits))
                chunk = self.choose(logits, [generators[i]] * len(logits)).tolist()
                answers[i] = self.cut(context, requests[i], (*answers[i], *chunk))
        return [self.completion(context, *pair) for pair in zip(requests, answers, strict=True)]

    @property
    def _has_latent(self) -> bool:
        return self.num_latents > 0 and self.chunk_size != 1
