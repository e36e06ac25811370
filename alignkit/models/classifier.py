"""A model with a head that gives each whole text a number: a reward model, a discriminator, or PPO's critic."""

from itertools import count

import numpy as np
import torch
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.groups import Tokens
from alignkit.models.network import Network, plain_kernels
from alignkit.models.packing.layout import padded


class Classifier(Network):
    @property
    def is_causal(self) -> bool:
        """transformers gives all causal models the same head: `score`, on the last token."""
        return hasattr(self.transformer, "score")

    def outputs(self, batch: Batch) -> Tensor:
        """What transformers' forward pass gives for each text alone. [answers, labels]"""
        if self.is_causal:
            return self.head(self.features(batch))
        layout = padded([sequence for group in batch.groups for sequence in group.sequences])
        logits: Tensor = self.transformer(
            self.tensor(layout.tokens), attention_mask=self.tensor(layout.real).long()
        ).logits
        return logits[self.tensor(np.array([path[0] for path in layout.paths]) // layout.real.shape[1])].float()

    def reward(self, batch: Batch) -> Tensor:
        """[answers]"""
        return self.outputs(batch)[:, 0]

    def values(self, batch: Batch) -> Tensor:
        """The head's output just before each scored token. [tokens]"""
        hidden, places, _ = self.predictors(batch)
        return self.head(hidden[self.tensor(places)])[:, 0]

    def features(self, batch: Batch, soft: Tensor | None = None) -> Tensor:
        """The state that a causal model's head reads. `soft` replaces all answers' embeddings. [answers, hidden]"""
        # transformers takes the last token that is not the config's pad token, even where that is the end token.
        pad, texts = self.config.pad_token_id, (sequence for group in batch.groups for sequence in group.sequences)
        lasts = [max((i for i, token in enumerate(text) if token != pad), default=0) for text in texts]
        return self.last_states([s[: last + 1] for s, last in zip(_inputs(batch, soft), lasts, strict=True)], soft)

    def prefix_features(self, batch: Batch, soft: Tensor | None = None) -> Tensor:
        """The same just after each token of the answers. [tokens, hidden]"""
        hidden, paths = self.hidden_states(_inputs(batch, soft), soft)
        places = [path[-len(answer.tokens) :] for path, answer in zip(paths, batch.answers, strict=True)]
        return hidden[self.tensor(np.concatenate(places))]

    def input_gradients(self, batch: Batch, soft: Tensor) -> Tensor:
        """The output's gradient by the answers' embeddings, which can be differentiated again. [tokens, hidden]"""
        trained, soft = torch.is_grad_enabled(), soft.detach().requires_grad_()
        with torch.enable_grad(), plain_kernels(self):
            return torch.autograd.grad(self.head(self.features(batch, soft)).sum(), soft, create_graph=trained)[0]

    def head(self, hidden: Tensor) -> Tensor:
        """A causal model's. [..., hidden] -> [..., labels]"""
        with torch.autocast(self.device.type, enabled=False):  # a score in bfloat16 has two or three digits
            head = self.transformer.score
            output: Tensor = head(hidden.to(head.weight.dtype))
        return output.float()

    def choose_layout(self) -> None:
        if self.is_causal:  # in an encoder, the prompt's states depend on the answer
            super().choose_layout()


def _inputs(batch: Batch, soft: Tensor | None) -> list[Tokens]:
    numbers = count()
    return [
        group.prompt + (answer.tokens if soft is None else tuple(~next(numbers) for _ in answer.tokens))
        for group in batch.groups
        for answer in group.answers
    ]
