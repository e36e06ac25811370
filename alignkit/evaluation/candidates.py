"""What is evaluated: ready answers, or a model. A model's passes are made on demand, and each only once."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.groups import Answer, Group
from alignkit.core.hashing import derive_seed
from alignkit.core.terms import Term, Terms, answers, tokens
from alignkit.data.conversation import Message
from alignkit.data.formats.parsing import Example
from alignkit.data.rendering.renderer import Renderer
from alignkit.data.tally import Tally
from alignkit.decoding.decoder import Completion, Context, Decoder, Request
from alignkit.decoding.sample import Sample
from alignkit.decoding.sampler import LocalSampler
from alignkit.evaluation.examples import EvalExample
from alignkit.evaluation.repetition import repeated_predictions
from alignkit.models.head import LogProbQuery, likeliest
from alignkit.models.kinds import ModelKind
from alignkit.models.policy import Policy, answer_logp
from alignkit.models.runner import ModelRunner, Objective

#: Given a decoder, its requests and the work of decoding them, returns the answers: perhaps kept from before.
Keeper = Callable[[Decoder, Sequence[Request], Callable[[], list[Completion]]], list[Completion]]


@dataclass
class ReadyCompletions:
    name: str
    #: One a case; None where a row has no reference.
    turns: Sequence[Message | None]
    #: Whether each ended by itself, if that is known.
    finished: Sequence[bool] | None = None
    is_reference: bool = False

    @cached_property
    def texts(self) -> list[str | None]:
        return [None if turn is None else turn.text for turn in self.turns]


@dataclass
class ModelCandidate:
    name: str
    cases: Sequence[EvalExample]
    kind: ModelKind
    renderer: Renderer
    #: Gives the loaded network.
    running: Callable[[], AbstractContextManager[ModelRunner]]
    max_length: int
    #: A reward model has neither.
    decoder: Decoder | None = None
    context: Context | None = None
    seed: int = 0
    #: The model that its training started from, on the same vocabulary.
    start: "ModelCandidate | None" = field(default=None, repr=False)
    keep: Keeper = lambda decoder, requests, decode: decode()
    is_reference: bool = field(default=False, init=False)
    #: What `fits` has noted about the rows.
    tally: Tally = field(default_factory=Tally, repr=False)

    @property
    def scores_answers(self) -> bool:
        """Whether it gives a completion a number: its log-probability, or a reward."""
        return self.kind.gives_log_probabilities or self.kind.gives_scores

    def fits(self, case: EvalExample) -> bool:
        """Whether the prompt leaves room for an answer. A row that cannot be rendered is an error."""
        try:
            examples = [example for example in (case.gold, case.compared) if example]
            encoded = [self.renderer.group(example, self.max_length) for example in examples]
            if self.decoder:
                encoded.append(self.renderer.prompt_group(case.asked, self.max_length))
            fits = all(len(group.prompt) < self.max_length for group, _ in encoded)
            if fits and self.decoder and self.context:
                prompt = encoded[-1][0].prompt
                self.decoder.check_request(self.context, Request(prompt, 0, self.max_length, case.row, case.origin))
        except UserError as error:
            raise UserError(f"{case.origin}, for {self.name}: {error}") from None
        self.tally.add(case.origin, None, sorted({note for _, notes in encoded for note in notes}))
        return fits

    @cached_property
    def completions(self) -> list[Completion]:
        assert self.decoder is not None
        return self._write(self.decoder)

    @property
    def has_written(self) -> bool:
        return "completions" in vars(self)

    @property
    def turns(self) -> list[Message]:
        return [completion.message for completion in self.completions]

    @property
    def texts(self) -> list[str]:
        """Each answer's content and tool calls. Text metrics do not read its reasoning."""
        return [turn.text for turn in self.turns]

    @property
    def finished(self) -> list[bool]:
        return [completion.finished for completion in self.completions]

    @cached_property
    def predictions(self) -> dict[str, np.ndarray]:
        """Each case's sums over its own answer's `tokens`: `nll`, and predictions `right`, `rep` and `wrep`."""
        places, batch = self.batch_of([case.gold for case in self.cases])
        table = np.full((len(self.cases), 5), np.nan)
        if batch:
            result = self._measure(batch, _predict)
            columns = places, batch.groups, batch.split(result["logp"]), batch.split(result["likeliest"])
            for place, group, logp, predicted in zip(*columns, strict=True):
                guesses, right, repeats = iter(predicted.long().tolist()), 0, np.zeros(2)
                for answer, text in zip(group.answers, group.sequences, strict=True):
                    by_place = {len(group.prompt) + i: next(guesses) for i in answer.scored}
                    right += sum(text[i] == guess for i, guess in by_place.items())
                    repeats += repeated_predictions(text, by_place)
                table[place] = len(logp), -float(logp.double().sum()), right, *repeats
        return dict(zip(("tokens", "nll", "right", "rep", "wrep"), table.T, strict=True))

    @cached_property
    def compared(self) -> tuple[list[int], Batch]:
        """The cases that have pairs, and their groups."""
        return self.batch_of([case.compared for case in self.cases])

    def scores(self, batch: Batch) -> np.ndarray:
        """A language model's log-probabilities, or a reward model's outputs. [answers]"""
        objective = answer_logp if self.decoder else lambda model, part: {"logp": Term(model.reward(part), answers)}
        return self._measure(batch, objective)["logp"].values.numpy() if batch else np.empty(0)

    def as_written(self, case: EvalExample) -> str:
        """The case's reference, tokenised and cut as the model's own answer would be."""
        assert self.decoder is not None and self.context is not None
        request = Request(self.renderer.prompt(case.asked), 0, self.max_length)
        own = self.context.continuing(case.references[0], "\n")
        return self.decoder.completion(self.context, request, self.decoder.cut(self.context, request, own)).text

    def kl(self) -> np.ndarray:
        """Estimated on plain samples, whatever the decoder: on any others, the mean log-ratio is no KL. [cases]"""
        assert self.decoder is not None and self.start is not None
        plain = Sample(max_new_tokens=self.decoder.max_new_tokens)
        drawn = zip(self._requests, self.completions if self.decoder == plain else self._write(plain), strict=True)
        batch = Batch([Group(request.prompt, (Answer(completion.tokens),)) for request, completion in drawn])
        return np.subtract(self.scores(batch), self.start.scores(batch))

    @cached_property
    def _requests(self) -> list[Request]:
        return [
            Request(self.renderer.prompt(case.asked), derive_seed(self.seed, i), self.max_length, case.row, case.origin)
            for i, case in enumerate(self.cases)
        ]

    def _write(self, decoder: Decoder) -> list[Completion]:
        def decode() -> list[Completion]:
            assert self.context is not None
            with self.running() as runner:
                fitted = decoder.fitted(runner, self.renderer, self.context)
                started = time.perf_counter()
                completions = LocalSampler(runner, fitted, self.context)(self._requests)
                seconds = (time.perf_counter() - started) / len(completions)
            return [replace(completion, seconds=seconds) for completion in completions]

        return self.keep(decoder, self._requests, decode)

    def batch_of(self, examples: Sequence[Example | None], length: int | None = None) -> tuple[list[int], Batch]:
        groups, length = {}, length or self.max_length
        for place, example in enumerate(examples):
            group = self.renderer.group(example, length)[0] if example else Group(())
            if fitting := tuple(cut for a in group.answers if (cut := a.cut(length - len(group.prompt)))):
                groups[place] = replace(group, answers=fitting)
        return list(groups), Batch(list(groups.values()))

    def _measure(self, batch: Batch, objective: Objective) -> Terms:
        with self.running() as runner:
            return runner.measure(batch, objective)


Candidate = ReadyCompletions | ModelCandidate


def writes(system: Candidate) -> bool:
    return isinstance(system, ReadyCompletions) or system.decoder is not None


def _predict(policy: Policy, batch: Batch) -> Terms:
    logp, predicted = policy.read(batch, LogProbQuery(lambda places: batch.targets[places, None], statistic=likeliest))
    return {"logp": Term(logp, tokens), "likeliest": Term(predicted, tokens)}
