"""What every decoder is given and returns, and the loop of those that choose one token at a time."""

import logging
import re
import sys
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    NoRepeatNGramLogitsProcessor,
    PreTrainedTokenizerBase,
    RepetitionPenaltyLogitsProcessor,
)

from alignkit.config.fields import OneOrMore
from alignkit.config.options import Options
from alignkit.core.errors import UserError
from alignkit.core.groups import Tokens
from alignkit.core.hashing import file_fingerprint
from alignkit.data.conversation import Message, ToolCall
from alignkit.data.formats.tool_calls import read_tools
from alignkit.data.rendering.chat import Chat
from alignkit.data.rendering.renderer import Renderer
from alignkit.data.rendering.responses import ResponseParser
from alignkit.decoding.session import Rows, Session
from alignkit.models.kinds import ModelKind
from alignkit.models.locate import ModelSource
from alignkit.models.policy import Policy
from alignkit.models.runner import ModelRunner
from alignkit.rewards.classifiers import ClassifierScorer
from alignkit.rewards.combined import Rewards
from alignkit.rewards.scorer import RewardInput

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    prompt: Tokens
    #: All randomness of this answer comes from here, so that the batch around it does not matter.
    seed: int
    #: Tokens of prompt plus answer.
    max_length: int | None = None
    #: The source's row and its place, for a decoder that scores text.
    row: Mapping[str, Any] = field(default_factory=dict)
    origin: str = ""


def suffix_of(request: Request) -> str:
    """The text that follows the gap which the answer fills, if there is any."""
    if not isinstance(suffix := request.row.get("suffix") or "", str):
        raise UserError(f"its `suffix` should be text, not {suffix!r:.60}.")
    return suffix


@dataclass(frozen=True)
class Completion:
    #: With the token that ended it.
    tokens: Tokens
    #: The new text alone, without an end token or stop string. Of a turn with reasoning or calls, the content.
    text: str
    #: Whether it ended by itself, and not at a limit.
    finished: bool
    #: All answers that a search came to, this one included.
    candidates: tuple[Tokens, ...] = ()
    #: More columns for its row in the output, as JSON values.
    columns: Mapping[str, Any] = field(default_factory=dict)
    #: Its share of the time that an evaluation took to write its answers.
    seconds: float | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    #: The text before it was parsed, if reward functions get that in place of the fields.
    raw_text: str | None = None

    @property
    def message(self) -> Message:
        return Message("assistant", self.text, self.reasoning, self.tool_calls, raw_text=self.raw_text)

    def as_reward_input(self, request: Request, partial: bool = False) -> RewardInput:
        """What a reward is given for it. `partial` says that a search may yet add to it."""
        return RewardInput(request.row, self.message, self.tokens, request.origin, partial)


@dataclass(frozen=True)
class Context:
    """What a decoder needs beside the model."""

    tokenizer: PreTrainedTokenizerBase
    stop_tokens: frozenset[int]
    reward: Rewards | None = None

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The tokenizer's special tokens, by their ids."""
        return {i: token.content for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def end_of_turn(self) -> int:
        """The token that ends an answer in a conversation."""
        return self._chat.control_tokens.end_tokens[0]

    @cached_property
    def responses(self) -> ResponseParser:
        return ResponseParser(self._chat)

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self.tokenizer)

    @cached_property
    def plain_tokens(self) -> list[int]:
        """All but the special ones."""
        special = self.special_tokens.keys() | self.stop_tokens
        return [token for token in range(len(self.tokenizer)) if token not in special]

    def matches(self, prompt: Tokens, answer: Tokens, pattern: re.Pattern[str]) -> list[bool]:
        """Whether each token of the answer has a part in a match, however the text was tokenised."""
        return self.within(prompt, answer, [match.span() for match in pattern.finditer(self.text(prompt, answer))])

    def within(self, prompt: Tokens, answer: Tokens, spans: Sequence[tuple[int, int]]) -> list[bool]:
        """The same for spans of the answer's characters."""
        if not spans:
            return [False] * len(answer)
        ends = [len(self.text(prompt, answer[:i])) for i in range(len(answer) + 1)]
        # A token that only completes a character adds none, and belongs to that character.
        return [any(min(start, end - 1) < b and a < end for a, b in spans) for start, end in pairwise(ends)]

    def continuing(self, text: str, after: str = "a") -> Tokens:
        """The tokens of a text that does not stand at the start, where some tokenizers would add a space."""
        lead, whole, alone = (
            self.tokenizer(t, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
            for t in (after, after + text, text)
        )
        return tuple(whole[len(lead) :] if whole[: len(lead)] == lead and whole != lead else alone)

    def text(self, prompt: Tokens, answer: Sequence[int]) -> str:
        """The answer's text, unparsed, without the tokens that frame turns."""
        return self.responses.text(prompt, answer)


class Decoder(Options):
    #: Whether another seed gives another answer.
    random: ClassVar[bool] = False
    #: Whether it consults the `reward`.
    guided: ClassVar[bool] = False
    #: Whether it does so on unfinished answers.
    asks_prefixes: ClassVar[bool] = False
    #: The columns that it reads from a row, beside the prompt.
    reads: ClassVar[tuple[str, ...]] = ()
    #: Whether a method may write its samples with it.
    trains: ClassVar[bool] = True

    max_new_tokens: PositiveInt = 128
    """The longest answer. It ends sooner at an end token, or where the model's context is full."""
    stop_strings: Annotated[list[Annotated[str, Field(min_length=1)]], OneOrMore] = Field(default_factory=list)
    """The answer ends where one of these appears, and is returned without it."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, makes tokens of the prompt and the answer so far less likely, as in transformers."""
    no_repeat_ngram_size: NonNegativeInt = 0
    """Forbid repeating any run of this many tokens, the prompt's included; 0 forbids none."""

    @abstractmethod
    def decode(self, policy: Policy, context: Context, requests: Sequence[Request]) -> list[Completion]:
        """One answer for each request."""

    def open(self, policy: Policy, context: Context, requests: Sequence[Request]) -> Rows:
        """The session of a search loop, with a row for each request."""
        return Session(policy, [request.prompt for request in requests])

    def for_kind(self, kind: ModelKind, context_length: int | None) -> Self:
        """The decoder, adapted to this kind of model. It refuses a kind that it cannot run."""
        return self

    def check_request(self, context: Context, request: Request) -> None:
        """Refuse a row that it cannot answer, before weights load."""

    def for_model(self, files: ModelSource) -> Self:
        """The same with what it takes from the model's files. Refuse one that it cannot work with, without weights."""
        files.require_language_model()
        return self

    def check_evaluation_rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Refuse held-out rows on which `alignkit eval` could not measure it."""

    def evaluation_notes(self, name: str, metrics: Collection[str]) -> list[str]:
        """What a reader of `alignkit eval`'s result must know about the `metrics` of `name`, which used it."""
        return []

    def for_temperature_sweep(self) -> "Decoder | None":
        """The decoder whose temperature a sweep varies. With None, the sweep uses plain sampling."""
        return None

    def check_reward(self, reward: Rewards, context: Context) -> None:
        for name, scorer in reward.scorers.items():
            if self.asks_prefixes and isinstance(scorer, ClassifierScorer) and not scorer.prefixes:
                logger.warning(
                    "The decoder scores unfinished answers, and %s was trained on whole texts only, so it may mislead. "
                    "Train it with prefixes=true, or use a decoder that scores whole completions.",
                    name,
                )

    def fitted(self, policy: ModelRunner, renderer: Renderer, context: Context) -> Self:
        """The decoder, once it has learnt what it needs to about this model."""
        return self

    @property
    def inputs(self) -> str | None:
        """Stands for the content of any file that its options name."""
        return None

    @property
    def code(self) -> str | None:
        """Stands for the text of a user's own decoder."""
        module = sys.modules[type(self).__module__]
        is_own = not module.__name__.startswith("alignkit.")
        return file_fingerprint(Path(file)) if is_own and (file := getattr(module, "__file__", None)) else None

    @property
    def width(self) -> int:
        """The rows of the KV cache that one request takes."""
        return 1

    def token_limit(self, request: Request) -> int:
        """The most tokens that the answer may have."""
        return (
            min(self.max_new_tokens, request.max_length - len(request.prompt))
            if request.max_length
            else self.max_new_tokens
        )

    def finished(self, context: Context, request: Request, answer: Sequence[int]) -> bool:
        if answer[-1] in context.stop_tokens or context.special_tokens.get(answer[-1]) in self.stop_strings:
            return True
        # A token has at least one byte, so a stop string that has just appeared lies within this many.
        reach = max((len(stop.encode()) + 1 for stop in self.stop_strings), default=0)
        return bool(reach) and self._stop_at(context.text(request.prompt, answer[-reach:])) is not None

    def ended(self, context: Context, request: Request, answer: Sequence[int]) -> bool:
        """By itself, or at the limit."""
        return bool(answer) and (len(answer) >= self.token_limit(request) or self.finished(context, request, answer))

    def cut(self, context: Context, request: Request, answer: Tokens) -> Tokens:
        """Someone else's answer, as far as this decoder would have written it."""
        return next((answer[:i] for i in range(1, len(answer)) if self.ended(context, request, answer[:i])), answer)

    def completion(self, context: Context, request: Request, answer: Sequence[int]) -> Completion:
        """The answer's tokens as text. In a conversation, its reasoning and tool calls are taken apart."""
        body = answer[:-1] if answer[-1] in context.stop_tokens else answer
        message = Message("assistant", context.text(request.prompt, body))
        if isinstance(request.row.get("prompt"), list):
            tools = read_tools(request.row, "tools")
            message = context.responses.message(request.prompt, answer, message.content, tools)
        return Completion(
            tuple(answer),
            message.content[: self._stop_at(message.content)],
            self.finished(context, request, answer),
            reasoning=message.reasoning[: self._stop_at(message.reasoning)],
            tool_calls=message.tool_calls,
            raw_text=message.raw_text and message.raw_text[: self._stop_at(message.raw_text)],
        )

    def penalised(self, scores: Tensor, sequences: Iterable[Sequence[int]]) -> Tensor:
        """Apply the repetition penalty and n-gram blocking, given each row's tokens so far."""
        processors = [RepetitionPenaltyLogitsProcessor(self.repetition_penalty)] * (self.repetition_penalty != 1)
        processors += [NoRepeatNGramLogitsProcessor(self.no_repeat_ngram_size)] if self.no_repeat_ngram_size else []
        if not processors:
            return scores
        process, rows = LogitsProcessorList(processors), zip(sequences, scores.split(1), strict=True)
        return torch.cat([process(torch.tensor([tokens], device=scores.device), row) for tokens, row in rows])

    def _stop_at(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self.stop_strings if stop in text), default=None)


class StepwiseDecoder(Decoder):
    @abstractmethod
    def step(self, session: Any, logits: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        """Each row's next token. `logits` are the session's, after the penalties. [rows, vocabulary] -> [rows]"""

    def decode(self, policy: Policy, context: Context, requests: Sequence[Request]) -> list[Completion]:
        session = self.open(policy, context, requests)
        generators = [torch.Generator(policy.device).manual_seed(request.seed) for request in requests]
        answers: list[list[int]] = [[] for _ in requests]
        active = list(range(len(requests)))
        while True:
            logits = self.penalised(session.logits, ([*requests[i].prompt, *answers[i]] for i in active))
            tokens = self.step(session, logits, [generators[i] for i in active]).tolist()
            for i, token in zip(active, tokens, strict=True):
                answers[i].append(token)
            rows = [row for row, i in enumerate(active) if not self.ended(context, requests[i], answers[i])]
            if not rows:
                return [self.completion(context, *pair) for pair in zip(requests, answers, strict=True)]
            active = [active[row] for row in rows]
            session.select(rows)  # finished rows leave the batch
            session.append([tokens[row] for row in rows])
