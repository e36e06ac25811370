"""Texts as vectors."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import torch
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


class Embedder:
    """Its weights load when it is first used."""

    def __init__(self, files: ModelSource, loader: Loader, pooling: Pooling) -> None:
        self.files, self._loader, self._pooling = files, loader, pooling
        self.tokenizer = load_tokenizer(files)
        self.limit = context_length(files, self.tokenizer)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Unit vectors. [texts, hidden]"""

        def pool(network: Network, batch: Batch) -> Tensor:
            return pooled(network, [answer.tokens for answer in batch.answers], self._pooling)

        batch = Batch([Group((), (Answer(own),)) for own in self.tokens(texts)])
        return self._runner.compute(batch, pool, per=answers).numpy()

    def tokens(self, texts: Sequence[str]) -> list[Tokens]:
        """A text past the model's context loses its end."""
        encoded = self.tokenizer(list(texts), truncation=bool(self.limit), max_length=self.limit)["input_ids"]
        return [tuple(ids or [self.tokenizer.eos_token_id]) for ids in encoded]

    def by_token(self, texts: Sequence[str]) -> list[tuple[np.ndarray, list[list[int]]]]:
        """For each text, its own tokens' states, and the characters at which those tokens start and end."""
        options = {"return_offsets_mapping": True, "return_special_tokens_mask": True, "split_special_tokens": True}
        encoded = self.tokenizer(list(texts), truncation=bool(self.limit), max_length=self.limit, **options)
        own = [tuple(i for i, special in enumerate(mask) if not special) for mask in encoded["special_tokens_mask"]]
        batch = Batch([Group((), (Answer(tuple(ids), m),)) for ids, m in zip(encoded["input_ids"], own, strict=True)])
        states = batch.split(self._runner.measure(batch, scored_states)["states"])
        rows = zip(states, own, encoded["offset_mapping"], strict=True)
        return [(vectors.numpy(), [list(offsets[i]) for i in places]) for vectors, places, offsets in rows]

    @cached_property
    def _runner(self) -> ModelRunner:
        return self._loader.alone(self._loader.backbone(self.files))


def pooled(network: Network, sequences: Sequence[Tokens], pooling: Pooling) -> Tensor:
    """Unit vectors. [sequences, hidden]"""
    hidden, paths = network.hidden_states(sequences)
    part = {"mean": slice(None), "first": slice(1), "last": slice(-1, None)}[pooling]
    states = hidden[network.tensor(np.concatenate([path[part] for path in paths]))].float()
    means = [own.mean(0) for own in states.split([len(path[part]) for path in paths])]
    return torch.nn.functional.normalize(torch.stack(means))


def scored_states(network: Network, batch: Batch) -> Terms:
    """The states at the scored tokens of answers that have no prompt. [tokens, hidden]"""
    hidden, paths = network.hidden_states([answer.tokens for answer in batch.answers])
    places = [path[list(answer.scored)] for path, answer in zip(paths, batch.answers, strict=True)]
    return {"states": Term(hidden[network.tensor(np.concatenate(places))].float(), tokens)}
