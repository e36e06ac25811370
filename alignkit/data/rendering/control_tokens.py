"""The tokens with which a chat template frames and ends turns, and how users' text is kept from becoming them."""

import re
from functools import cached_property
from typing import Any

from alignkit.data.conversation import THINK_CLOSING, THINK_OPENING
from alignkit.data.rendering.template import ChatTemplate

#: Put inside a control token that occurs in a user's text. The tokenizer gets the two sides apart, so they stay
#: text. It is a Unicode noncharacter, which is reserved for such internal use.
BREAK = "\ufdd0"
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")


class ControlTokens:
    """Sorts a tokenizer's added tokens by what its chat template does with them."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._tokenizer = template.tokenizer
        self._added = self._tokenizer.added_tokens_decoder

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token with which the template closes the assistant's turn, if it has one."""
        template = self._template
        if not template.source:
            return None
        closing = self._tokens_of(template.closing)
        if template.always_adds_generation_prompt:
            closing = closing[:1]
        # Phi writes EOS after the last turn's own end token. EOS then ends the text, and not the turn.
        between_turns = self._tokens_of(template.between_turns)
        eos = self._tokenizer.eos_token_id
        if closing[1:] == [eos] and closing[0] in self._added and eos not in between_turns:
            closing = closing[:1]
        return closing[-1] if closing and closing[-1] in self._added else None

    @cached_property
    def end_of_calls(self) -> int | None:
        """The token that closes a turn of tool calls, if that is another one, as gpt-oss's `<|call|>` is."""
        if self.end_of_turn is None:
            return None
        one_call = self._tokens_of(self._template.trial_calls(1))
        if not one_call or self.end_of_turn in one_call or one_call[-1] not in self._added:
            return None
        closes_each_call = self._tokens_of(self._template.trial_calls(2)).count(one_call[-1]) > 1
        return None if closes_each_call else one_call[-1]

    @cached_property
    def end_tokens(self) -> list[int]:
        """The tokens that end the assistant's turn, the usual one first."""
        tokens = (self.end_of_turn, self.end_of_calls, self._tokenizer.eos_token_id)
        return [token for token in tokens if token is not None]

    @cached_property
    def hidden(self) -> frozenset[int]:
        """The tokens that are left out of a completion's text. All other added tokens stay in it."""
        framing = {token for token in self._framing if self._added[token].special}
        return frozenset({*framing, *self._named, *self.end_tokens})

    def is_ended(self, text: str) -> bool:
        """Whether the text closes with an end token, white space aside."""
        return text.rstrip().endswith(tuple(self._tokenizer.convert_ids_to_tokens(self.end_tokens)))

    def closed(self, turn: str) -> str:
        """The text of the assistant's turn with exactly one end token, after which only white space stays."""
        closing = self._template.closing
        end = self._tokenizer.convert_ids_to_tokens(self.end_tokens[0]) if self.end_tokens else ""
        if end and end in closing:
            after_end = closing.rpartition(end)[2].lstrip()
            turn = turn.removesuffix(after_end)
        return turn if self.is_ended(turn) else turn + end

    def defuse(self, value: Any) -> Any:
        """The value with a `BREAK` inside every control token in its texts and keys, however deep."""
        if isinstance(value, str):
            return self._pattern.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
        if isinstance(value, dict):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.defuse(item) for item in value]
        return value

    def occur_in(self, text: str) -> bool:
        """Whether the text holds a control token."""
        return self._pattern.search(text) is not None

    @cached_property
    def texts(self) -> list[str]:
        """The control tokens: those that frame turns, the template's other special tokens, and BOS, EOS and the like.

        A user's own added tokens are not among them, and neither are the tags of a reasoning block.
        """
        written = self._template.source + self._template.trial_calls(1) if self._template.source else ""
        special = {token for token, added in self._added.items() if added.special and added.content in written}
        texts = {self._added[token].content for token in {*special, *self._framing, *self._named}}
        texts -= {THINK_OPENING, THINK_CLOSING}
        return sorted((text for text in texts if len(text) > 1), key=len, reverse=True)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.texts)) or "(?!)")

    @cached_property
    def _framing(self) -> set[int]:
        """The added tokens that open and close turns. DeepSeek's are not marked as special."""
        if not self._template.source:
            return set()
        # Only special tokens count outside `between_turns`: a default system prompt may mention any tag.
        added_in_framing = set(self._tokens_of(self._template.framing)) & set(self._added)
        special = {token for token in added_in_framing if self._added[token].special}
        opening_turns = self._template.between_turns + self._template.generation_prompt
        tokens = special | (set(self._tokens_of(opening_turns)) & set(self._added))
        return {token for token in tokens if self._added[token].content not in (THINK_OPENING, THINK_CLOSING)}

    @cached_property
    def _named(self) -> set[int]:
        tokens = {getattr(self._tokenizer, f"{name}_id") for name in _NAMED_TOKENS}
        return {token for token in tokens if token in self._added}

    def _tokens_of(self, text: str) -> list[int]:
        """The text's tokens, without those that are white space."""
        tokens = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for token in tokens if self._tokenizer.decode([token]).strip()]
