import re
from dataclasses import replace
from random import Random
from statistics import fmean
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from alignkit.config.fields import OneOrMore, Share
from alignkit.config.schema import ComponentConfig
from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group, Tokens
from alignkit.core.terms import Loss, Term, Terms, tokens
from alignkit.data.selection import RowNeeds
from alignkit.engine.learner import Update
from alignkit.engine.method import Updates
from alignkit.engine.run import Run
from alignkit.evaluation.repetition import in_repeated_ngrams
from alignkit.losses.likelihood import unlikelihood
from alignkit.losses.policy import kl_estimate
from alignkit.methods.likelihood.unlikelihood import Unlikelihood
from alignkit.models.policy import Policy


class SequenceUnlikelihood(Unlikelihood):
    """Sequence-level unlikelihood (Welleck et al., 2020): continue a prefix, and push down the faults in it."""

    learning_rates = (1e-3, 6e-5)
    default_decoder = ComponentConfig.parse({"name": "greedy", "max_new_tokens": 100})

    alpha: NonNegativeFloat = 0.0
    """The weight of token-level unlikelihood in the other rounds; at 0 they are SFT."""
    sequence_rate: float = Field(0.75, gt=0, le=1)
    """The share of rounds that train on continuations. A round of prompts without answers always does."""
    sequence_weight: PositiveFloat = 16.0
    """The weight of the loss on continuations."""
    prefix_tokens: PositiveInt = 50
    """Tokens of a `text` row that are continued; of a shorter row, half. Other rows have their prompt answered."""
    penalize: Annotated[list[Literal["repeats", "random", "phrases"]], OneOrMore] = Field(["repeats"], min_length=1)
    """What is pushed down."""
    ngram_size: PositiveInt = 4
    """For `repeats`: the tokens of every run this long that occurred earlier in the continuation."""
    random_rate: Share = 0.1
    """For `random`: each token's chance."""
    phrases: Annotated[list[Annotated[str, Field(pattern=r"\S")]], OneOrMore] = Field(default_factory=list)
    """For `phrases`: matched as whole words, in any letter case."""
    min_length_ratio: Share = 0.5
    """Ending before this share of the row's own answer, or of `decoder.max_new_tokens` if less, is a fault too."""
    beta: NonNegativeFloat = 1.0
    """For rows without an answer: how strongly the faultless tokens, the end included, keep to the starting model."""

    @property
    def rows(self) -> RowNeeds:
        return replace(super().rows, shapes=(*super().rows.shapes, "prompt"), prompted=True)

    @property
    def needs_reference(self) -> bool:
        return self.beta > 0

    def updates(self, batch: Batch, run: Run) -> Updates:
        answered = Batch([group for group in batch.groups if group.answers])
        if answered and Random(run.seed("kind")).random() >= self.sequence_rate:
            yield from super().updates(answered, run)
        elif (continued := self.continuations(batch, run)) is not None:
            yield Update(run.policy, continued, self.penalty)
        else:
            run.log({"loss": 0.0})

    def evaluate(self, batch: Batch, run: Run) -> tuple[Batch, Terms]:
        """The loss on the rows' own answers. `eval.metrics` measure the continuations."""
        if not (answered := Batch([group for group in batch.groups if group.answers])):
            return batch, {}
        update = next(super().updates(answered, run))
        return update.batch, run.policy.measure(update.batch, update.objective)

    def continuations(self, batch: Batch, run: Run) -> Batch | None:
        """Scored only where there is a loss; None if there is none."""
        prefixes, rests = zip(*map(self.split, batch.groups), strict=True)
        completions = run.generate(Batch(prefixes))
        groups, faulty, rates = [], [], []
        for i, (prefix, rest, completion) in enumerate(zip(prefixes, rests, completions, strict=True)):
            flags = self.faults(prefix.prompt, completion.tokens, Random(run.seed("faults", i)), run)
            if completion.finished:
                flags[-1] = len(flags) < self.min_length_ratio * min(rest, run.max_new_tokens)
            rates.append(fmean(flags))
            if scored := [j for j, flag in enumerate(flags) if flag or (self.beta and not rest)]:
                groups.append(replace(prefix, answers=(Answer(completion.tokens[: scored[-1] + 1], tuple(scored)),)))
                faulty += [flags[j] for j in scored]
        run.log({"completions/penalized": fmean(rates)})
        if not groups:
            return None
        continued = Batch(groups).attach(tokens, faulty=torch.tensor(faulty))
        # The mean is over all generated tokens, scored or not.
        share = torch.full([len(faulty)], len(faulty) / sum(len(completion.tokens) for completion in completions))
        reference = torch.zeros(len(faulty)) if all(faulty) else run.reference.token_logp(continued, 1.0)
        return continued.attach(tokens, share=share, reference=reference)

    def split(self, group: Group) -> tuple[Group, int]:
        """What to continue, and how many tokens of its own the row has after that; 0 if it is only a prompt."""
        whole = group.sequences[-1] if group.answers else group.prompt
        cut = len(group.prompt)
        if cut == 1 and group.answers:
            cut = self.prefix_tokens if len(whole) > self.prefix_tokens else len(whole) // 2
        return replace(group, prompt=whole[:cut], answers=()), len(whole) - cut

    def faults(self, prompt: Tokens, answer: Tokens, random: Random, run: Run) -> list[bool]:
        kinds = {
            "repeats": lambda: in_repeated_ngrams(answer, self.ngram_size),
            "random": lambda: [random.random() < self.random_rate for _ in answer],
            "phrases": lambda: run.context.matches(prompt, answer, whole_words(self.phrases)),
        }
        return [any(flags) for flags in zip(*(kinds[kind]() for kind in self.penalize), strict=True)]

    def penalty(self, model: Policy, batch: Batch) -> Terms:
        logp, faulty, share = model.score(batch).token_logp, batch["faulty"], batch["share"]  # [tokens]
        drift = kl_estimate((batch["reference"] - logp) * ~faulty)
        return {
            "sequence_loss": Loss(unlikelihood(logp) * faulty * share, tokens, weight=self.sequence_weight),
            "kl": Term(drift * share, tokens, weight=self.beta),
        }

    @model_validator(mode="after")
    def _phrases_are_used(self) -> Self:
        if bool(self.phrases) != ("phrases" in self.penalize):
            raise ValueError("`phrases` and penalize=phrases go together. Set both, or neither.")
        return self


def whole_words(phrases: list[str]) -> re.Pattern[str]:
    patterns = (r"\s+".join(map(re.escape, phrase.split())) for phrase in sorted(phrases, key=len, reverse=True))
    return re.compile(rf"(?<!\w)(?:{'|'.join(patterns)})(?!\w)", re.IGNORECASE)
