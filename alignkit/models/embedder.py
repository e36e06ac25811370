"""Embed texts with a frozen model: one vector for each text, or one for each token."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group, Tokens
from alignkit.core.terms import Term, Terms, answers, tokens
from alignkit.models.loading import Loader
from alignkit.models.locate import ModelSource
from alignkit.models.network import Network
from alignkit.models.runner import ModelRunner
from alignkit.models.tokenizer import context_length, load_tokenizer

Pooling = Literal["mean", "first", "last"]

#: The tokens whose hidden states each pooling averages.
_POOLED_TOKENS = {"mean": slice(None), "first": slice(1), "last": slice(-1, None)}


class Embedder:
    """Turns texts into vectors with a model's last hidden states. The weights load when it is first used."""

    def __init__(self, source: ModelSource, loader: Loader, pooling: Pooling) -> None:
        self.source = source
        self._loader = loader
        self._pooling = pooling
        self.tokenizer = load_tokenizer(source)
        #: The most tokens that the model reads, if it has a limit.
        self.limit = context_length(source, self.tokenizer)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Embed each text as a unit vector. [texts, hidden]"""

        def pool(network: Network, batch: Batch) -> Tensor:
            return pooled(network, [completion.tokens for completion in batch.answers], self._pooling)

        batch = Batch([Group((), (Answer(token_ids),)) for token_ids in self.tokens(texts)])
        return self._runner.compute(batch, pool, per=answers).numpy()

    def tokens(self, texts: Sequence[str]) -> list[Tokens]:
        """Tokenise texts, truncated to the model's context. A text without tokens becomes the end token."""
        encoded = self.tokenizer(list(texts), truncation=bool(self.limit), max_length=self.limit)
        return [tuple(token_ids or [self.tokenizer.eos_token_id]) for token_ids in encoded["input_ids"]]

    def by_token(self, texts: Sequence[str]) -> list[tuple[np.ndarray, list[list[int]]]]:
        """Embed each token of each text, leaving out the special tokens that the tokenizer adds.

        For each text, it returns the hidden states [tokens, hidden], and each token's start and end in characters.
        """
        encoded = self.tokenizer(
            list(texts),
            truncation=bool(self.limit),
            max_length=self.limit,
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
            split_special_tokens=True,
        )
        groups = []
        spans = []
        for row, token_ids in enumerate(encoded["input_ids"]):
            special_tokens_mask = encoded["special_tokens_mask"][row]
            offsets = encoded["offset_mapping"][row]
            text_indices = tuple(index for index, is_special in enumerate(special_tokens_mask) if not is_special)
            groups.append(Group((), (Answer(tuple(token_ids), text_indices),)))
            spans.append([list(offsets[index]) for index in text_indices])

        batch = Batch(groups)
        states = batch.split(self._runner.measure(batch, scored_states)["states"])
        return [(text_states.numpy(), text_spans) for text_states, text_spans in zip(states, spans, strict=True)]

    @cached_property
    def _runner(self) -> ModelRunner:
        return self._loader.inference_runner(self._loader.backbone(self.source))


def pooled(network: Network, sequences: Sequence[Tokens], pooling: Pooling) -> Tensor:
    """Pool each sequence's hidden states into a unit vector. [sequences, hidden]"""
    hidden, paths = network.hidden_states(sequences)
    indices = [path[_POOLED_TOKENS[pooling]] for path in paths]
    states = hidden[network.tensor(np.concatenate(indices))].float()
    states_by_sequence = states.split(list(map(len, indices)))
    means = [sequence_states.mean(0) for sequence_states in states_by_sequence]
    return F.normalize(torch.stack(means))


def scored_states(network: Network, batch: Batch) -> Terms:
    """An objective that returns the hidden states at the scored tokens of completions without prompts.

    Its one term is "states". [scored tokens, hidden]
    """
    hidden, paths = network.hidden_states([completion.tokens for completion in batch.answers])
    indices = [path[list(completion.scored)] for path, completion in zip(paths, batch.answers, strict=True)]
    states = hidden[network.tensor(np.concatenate(indices))].float()
    return {"states": Term(states, tokens)}
