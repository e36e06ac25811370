"""Generated answers beside human ones, and what a discriminator reads of both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

import torch
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group, Tokens
from alignkit.core.hashing import derive_seed
from alignkit.core.terms import rows
from alignkit.decoding.decoder import Context, Decoder, Request
from alignkit.decoding.sampler import LocalSampler
from alignkit.engine.learner import Learner
from alignkit.models.runner import ModelRunner
from alignkit.rewards.classifiers import ClassifierScorer
from alignkit.rewards.scorer import RewardInput


@dataclass(frozen=True)
class GANContext:
    """A *duel* is a group with two answers: the row's own, with a score of 1, and a generated one, with 0."""

    generator: ModelRunner
    decoder: Decoder
    #: Its `reward` is the discriminator as it stands.
    context: Context
    max_length: int
    discriminator: Learner
    scorer: ClassifierScorer

    def duels(self, batch: Batch, seed: int, decoder: Decoder | None = None) -> Batch:
        """A human answer is cut where the decoder would have stopped. The field `seed` has each request's."""
        groups = list(map(self._as_prompted, batch.groups))
        requests = [self.request(group, derive_seed(seed, i)) for i, group in enumerate(groups)]
        written = LocalSampler(self.generator, decoder or self.decoder, self.context)(requests)
        duels = [
            replace(
                g, answers=(Answer(self.decoder.cut(self.context, r, g.answers[0].tokens)), Answer(c.tokens, score=0))
            )
            for g, r, c in zip(groups, requests, written, strict=True)
        ]
        return Batch(duels).attach(rows, seed=torch.tensor([request.seed for request in requests]))

    def completed(self, generator: ModelRunner, starts: Sequence[tuple[Group, Tokens]], seed: int) -> Batch:
        """Each unfinished answer to a group's prompt, written to its end."""
        whole = [self.request(group, derive_seed(seed, i)) for i, (group, _) in enumerate(starts)]
        requests = [
            replace(r, prompt=r.prompt + start, max_length=len(r.prompt) + self.decoder.token_limit(r))
            for r, (_, start) in zip(whole, starts, strict=True)
        ]
        rests = LocalSampler(generator, self.decoder, self.context)(requests)
        return Batch(
            [
                replace(group, answers=(Answer(self.decoder.cut(self.context, request, start + rest.tokens), score=0),))
                for (group, start), request, rest in zip(starts, whole, rests, strict=True)
            ]
        )

    def request(self, group: Group, seed: int = 0) -> Request:
        return Request(group.prompt, seed, self.max_length, group.row, group.origin)

    def sample(self, group: Group, answer: Answer) -> RewardInput:
        request = self.request(group)
        return self.decoder.completion(self.context, request, answer.tokens).as_reward_input(request)

    def as_text(self, batch: Batch) -> Batch:
        """For any discriminator. Both sides are decoded and tokenised anew, so that neither shows how it was made."""
        groups = []
        for group in batch.groups:
            read = [self.scorer.group(self.sample(group, answer)) for answer in group.answers]
            shared = len(commonprefix([own.prompt for own in read]))
            answers = (replace(a, tokens=own.sequences[0][shared:]) for a, own in zip(group.answers, read, strict=True))
            groups.append(replace(group, prompt=read[0].prompt[:shared], answers=tuple(answers)))
        return replace(batch, groups=groups)

    def as_tokens(self, batch: Batch) -> Batch:
        """For a causal discriminator on the generator's vocabulary: the answers' own tokens."""
        return replace(batch, groups=[replace(g, prompt=self.scorer.prompt(dict(g.row))) for g in batch.groups])

    def _as_prompted(self, group: Group) -> Group:
        """Make `row` agree with the prompt's tokens, which may lack a last space or hold a `text`'s first token."""
        prompt, read = group.row["prompt"], self.context.tokenizer.decode(group.prompt, skip_special_tokens=True)
        moved = isinstance(prompt, str) and (not prompt or prompt.startswith(read))
        return replace(group, row={**group.row, "prompt": read}) if moved else group


def human(duels: Batch) -> Batch:
    return replace(duels, groups=[replace(group, answers=group.answers[:1]) for group in duels.groups])


def generated(duels: Batch) -> Batch:
    return replace(duels, groups=[replace(group, answers=group.answers[1:]) for group in duels.groups])


def sides(values: Tensor) -> tuple[Tensor, Tensor]:
    """The values of the duels' human answers, and of their generated ones. [answers, ...] -> [rows, ...] twice"""
    return values[::2], values[1::2]
