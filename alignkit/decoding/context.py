"""What a decoder needs beside the model: the tokenizer, the stop tokens and any reward that guides it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from transformers import (
    PreTrainedTokenizerBase,
)

from alignkit.core.groups import Tokens
from alignkit.data.rendering.chat import Chat
from alignkit.data.rendering.responses import ResponseParser
from alignkit.rewards.combined import Rewards


@dataclass(frozen=True)
class DecodingContext:
    """What a decoder needs beside the model: the tokenizer, the end tokens and, for a guided decoder, the reward."""

    tokenizer: PreTrainedTokenizerBase
    stop_tokens: frozenset[int]
    reward: Rewards | None = None

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The text of each of the tokenizer's special tokens, by its id."""
        added_tokens = self.tokenizer.added_tokens_decoder
        return {token_id: token.content for token_id, token in added_tokens.items() if token.special}

    @cached_property
    def plain_tokens(self) -> list[int]:
        """The ids of all tokens that are neither special tokens nor end tokens."""
        excluded = self.special_tokens.keys() | self.stop_tokens
        return [token for token in range(len(self.tokenizer)) if token not in excluded]

    @cached_property
    def end_of_turn(self) -> int:
        """The token that ends the assistant's turn in a conversation."""
        return self._chat.control_tokens.end_tokens[0]

    @cached_property
    def framing_texts(self) -> list[str]:
        """The texts of the tokens that frame turns, which are left out of a completion's text."""
        return list(self.tokenizer.convert_ids_to_tokens(sorted(self._chat.control_tokens.hidden)))

    @cached_property
    def responses(self) -> ResponseParser:
        """The parser that splits a generated turn into content, reasoning and tool calls."""
        return ResponseParser(self._chat)

    def text(self, prompt: Tokens, completion: Sequence[int]) -> str:
        """The completion's text, unparsed, without the tokens that frame turns."""
        return self.responses.text(prompt, completion)

    def matches(self, prompt: Tokens, completion: Tokens, pattern: re.Pattern[str]) -> list[bool]:
        """For each token of the completion, whether it overlaps a match of `pattern`, however the text is tokenised."""
        spans = [match.span() for match in pattern.finditer(self.text(prompt, completion))]
        return self.within(prompt, completion, spans)

    def within(self, prompt: Tokens, completion: Tokens, spans: Sequence[tuple[int, int]]) -> list[bool]:
        """For each token of the completion, whether it overlaps one of these (start, end) spans of its characters."""
        if not spans:
            return [False] * len(completion)
        offsets = [len(self.text(prompt, completion[:length])) for length in range(len(completion) + 1)]
        overlaps = []
        for token_start, token_end in pairwise(offsets):
            # A token that only completes a character adds none, and belongs to that character.
            first_character = min(token_start, token_end - 1)
            overlaps.append(any(first_character < end and start < token_end for start, end in spans))
        return overlaps

    def continuing(self, text: str, after: str = "a") -> Tokens:
        """Tokenise `text` as it would be when it follows `after`. At the start, some tokenizers would add a space."""
        lead = self._tokenize(after)
        joined = self._tokenize(after + text)
        splits_cleanly = joined[: len(lead)] == lead and joined != lead
        if splits_cleanly:
            return tuple(joined[len(lead) :])
        return tuple(self._tokenize(text))

    def _tokenize(self, text: str) -> list[int]:
        encoding = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return encoding["input_ids"]

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self.tokenizer)
