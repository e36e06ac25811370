"""A conversation as token sequences in which each trained turn follows exactly the ids that inference would give it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from alignkit.data.conversation import Message
from alignkit.data.rendering.chat import Arguments, Chat, continuing
from alignkit.data.rendering.control_tokens import BREAK
from alignkit.data.rendering.tokenizing import encode, encode_completion
from alignkit.data.rendering.verifying import Verifier

#: Rendering every turn after its whole context takes quadratic time, so longer conversations go through a window.
_TURNS_A_WINDOW = 16


@dataclass
class TokenSequence:
    """The tokens of one forward pass, and which of them are trained."""

    tokens: list[int]
    #: The start and stop of each trained turn.
    spans: list[tuple[int, int]] = field(default_factory=list)

    def append_turn(self, context_tokens: Sequence[int], completion_tokens: Sequence[int]) -> None:
        """Add what stands between the last trained turn and the next, and that turn."""
        self.tokens += context_tokens
        self.spans.append((len(self.tokens), len(self.tokens) + len(completion_tokens)))
        self.tokens += completion_tokens


@dataclass
class SequenceBuilder:
    """Tokenises the trained turns of one conversation. Work stops soon after `limit` tokens."""

    chat: Chat
    verifier: Verifier
    arguments: Arguments
    limit: int | None
    #: The keys of `NOTES` that apply to the turns so far.
    notes: set[str] = field(default_factory=set)

    def build(self, messages: list[Message]) -> list[TokenSequence]:
        """One sequence for all trained turns, or several if the template rewrites a turn once others follow it."""
        trained = [index for index, message in enumerate(messages) if message.is_trained]
        if len(trained) > 2 * _TURNS_A_WINDOW and (sequence := self._through_windows(messages, trained)):
            return [sequence]
        return self._turn_by_turn(messages, trained)

    def _turn_by_turn(self, messages: list[Message], trained: list[int]) -> list[TokenSequence]:
        sequences: list[TokenSequence] = []
        for index in trained:
            context = without_finished_prefill(messages[:index])
            prompt_tokens, completion_tokens = self._tokens_of_turn(context, messages[index])
            if not sequences or not self._starts_with(prompt_tokens, sequences[-1].tokens):
                sequences.append(TokenSequence([]))
            sequence = sequences[-1]
            if not self._is_past_limit(sequence.tokens):
                sequence.append_turn(prompt_tokens[len(sequence.tokens) :], completion_tokens)
            # Within an exchange, a later prompt may be shorter, since a template may drop the reasoning before it.
            if self._is_past_limit(prompt_tokens) and context[-1].role == "user":
                break
        return sequences

    def _through_windows(self, messages: list[Message], trained: list[int]) -> TokenSequence | None:
        """Render a few turns at a time, after the conversation's opening and the trained turn before them.

        The joined result is compared with the true rendering of its last turn. It is None if they differ.
        """
        opening_size = next((index + 1 for index, message in enumerate(messages) if message.role == "user"), None)
        sequence, *others = self._turn_by_turn(messages, trained[:_TURNS_A_WINDOW])
        if others or opening_size is None or opening_size > trained[_TURNS_A_WINDOW - 1]:
            return None
        last = trained[len(sequence.spans) - 1]
        for start in range(_TURNS_A_WINDOW, len(trained), _TURNS_A_WINDOW):
            if self._is_past_limit(sequence.tokens):
                break
            indices = trained[start - 1 : start + _TURNS_A_WINDOW]
            window = messages[:opening_size] + messages[indices[0] : indices[-1] + 1]
            shift = indices[0] - opening_size
            part, *others = self._turn_by_turn(window, [index - shift for index in indices])
            if others:
                return None
            for (_, previous_stop), (begin, stop) in zip(part.spans, part.spans[1:], strict=False):
                sequence.append_turn(part.tokens[previous_stop:begin], part.tokens[begin:stop])
            last = indices[len(part.spans) - 1]

        context = without_finished_prefill(messages[:last])
        true_prompt = encode(self.chat.tokenizer, self.chat.prompt(context, self.arguments), self.limit).tokens
        last_start, _ = sequence.spans[-1]
        joined_prompt = sequence.tokens[:last_start]
        agrees = self._starts_with(true_prompt, joined_prompt) and self._starts_with(joined_prompt, true_prompt)
        return sequence if agrees else None

    def _tokens_of_turn(self, context: list[Message], turn: Message) -> tuple[list[int], list[int]]:
        tokenizer = self.chat.tokenizer
        text = self.chat.turn(context, turn, self.arguments)
        self.notes |= self.verifier.turn(context, turn, self.arguments, text)
        if BREAK in text.prompt or BREAK in text.completion:
            self.notes.add("control_token")
        prompt_tokens = encode(tokenizer, text.prompt, self.limit).tokens
        return prompt_tokens, encode_completion(tokenizer, text.prompt, prompt_tokens, text.completion, self.limit)

    def _starts_with(self, tokens: list[int], start: list[int]) -> bool:
        """Tokens past the limit are not compared, since they may be missing."""
        size = len(start) if self.limit is None else min(len(start), self.limit + 1)
        return tokens[:size] == start[:size]

    def _is_past_limit(self, tokens: list[int]) -> bool:
        return self.limit is not None and len(tokens) > self.limit


def without_finished_prefill(messages: list[Message]) -> list[Message]:
    """The conversation with a prefill joined to the turn that completes it, if that turn is there."""
    for index, message in enumerate(messages[:-1]):
        if message.is_prefill:
            rest = continuing(message, messages[index + 1])
            turn = replace(rest, content=message.content + rest.content, reasoning=message.reasoning + rest.reasoning)
            return [*messages[:index], turn, *messages[index + 2 :]]
    return messages
