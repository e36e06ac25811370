"""The `reward`, as a search consults it: about many unfinished answers, each a little longer than an earlier one."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from alignkit.core.groups import Tokens
from alignkit.decoding.decoder import Context, Decoder, Request
from alignkit.models.classifier import Classifier
from alignkit.models.prefix_cache import PrefixCache
from alignkit.rewards.classifiers import ClassifierScorer
from alignkit.rewards.scorer import RewardInput, Scorer

#: A request's place in the batch, and an answer to it so far.
Draft = tuple[int, Tokens]


class Guide:
    """A source's value is a logit. Their weighted sum is the logit of D, the probability that a text is wanted."""

    def __init__(self, decoder: Decoder, context: Context, requests: Sequence[Request]) -> None:
        assert context.reward is not None
        self._decoder, self._context, self._requests, self._reward = decoder, context, requests, context.reward
        self.weights = torch.tensor([option.weight for option in self._reward.options.values()])
        self._readers = {
            name: reader for name, scorer in self._reward.scorers.items() if (reader := self._reader(scorer))
        }

    def __call__(self, drafts: Sequence[Draft]) -> Tensor:
        """The logit of D. [drafts]"""
        return self.logits(drafts) @ self.weights

    def logits(self, drafts: Sequence[Draft]) -> Tensor:
        """Each source's own; 0 where it does not apply. [drafts, sources]"""
        samples = list(map(self._sample, drafts)) if len(self._readers) < len(self.weights) else []
        columns, stopped = [], [i for i, draft in enumerate(drafts) if self._hit_stop_string(*draft)]
        for name, scorer in self._reward.scorers.items():
            if name in self._readers:
                values = self._readers[name](drafts)
                if stopped:  # a scorer has learnt such answers without their stop string
                    values[stopped] = torch.tensor(scorer([self._sample(drafts[i]) for i in stopped], 0))
            else:
                values = torch.tensor([value or 0.0 for value in scorer(samples, 0)])
            columns.append(values.logit(eps=1e-6) if self._reward.options[name].probability else values)
        return torch.stack(columns, 1)

    def keep(self, drafts: Sequence[Draft]) -> None:
        """Only these will be extended."""
        for reader in self._readers.values():
            reader.keep(drafts)

    def _hit_stop_string(self, request: int, tokens: Tokens) -> bool:
        is_open = self._decoder.stop_strings and tokens and tokens[-1] not in self._context.stop_tokens
        return bool(is_open) and self._decoder.finished(self._context, self._requests[request], tokens)

    def _sample(self, draft: Draft) -> RewardInput:
        request, tokens = self._requests[draft[0]], draft[1]
        completion = self._decoder.completion(self._context, request, tokens)
        partial = not self._decoder.ended(self._context, request, tokens)
        return completion.as_reward_input(request, partial)

    def _reader(self, scorer: Scorer) -> "_TokenReader | None":
        """None for a scorer that must be given text."""
        if not (self._decoder.asks_prefixes and isinstance(scorer, ClassifierScorer) and scorer.prefixes):
            return None
        if scorer.files.is_encoder or scorer.renderer.tokenizer.get_vocab() != self._context.tokenizer.get_vocab():
            return None
        prompts = [scorer.prompt(dict(request.row)) for request in self._requests]
        longest = max(len(p) + self._decoder.token_limit(r) for p, r in zip(prompts, self._requests, strict=True))
        return _TokenReader(scorer, prompts) if longest <= (scorer.limit or longest) else None


class _TokenReader:
    """A causal scorer on the generator's vocabulary reads each token once."""

    def __init__(self, scorer: ClassifierScorer, prompts: Sequence[Tokens]) -> None:
        self._scorer, self._prompts, self._network = scorer, prompts, scorer.runner.network.eval()
        self._size = self._network.config.vocab_size
        self._cache = self._network(PrefixCache, prompts)

    def __call__(self, drafts: Sequence[Draft]) -> Tensor:
        def outputs(network: Classifier) -> Tensor:
            return network.head(self._cache.states([self._text(*draft) for draft in drafts]))

        return self._scorer.value(self._network(outputs)).cpu()

    def keep(self, drafts: Iterable[Draft]) -> None:
        self._cache.keep(self._text(*draft) for draft in drafts)

    def _text(self, request: int, tokens: Tokens) -> Tokens:
        """A generator's embedding may have spare rows, which stand for no text."""
        return self._prompts[request] + tuple(token for token in tokens if token < self._size)
