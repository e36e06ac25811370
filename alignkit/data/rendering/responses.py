"""Read what a model wrote back into a message: its content, its reasoning and its tool calls."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

from trl.chat_template_utils import add_response_schema

from alignkit.core.errors import UserError
from alignkit.data.conversation import THINK_CLOSING, Message, ToolCall
from alignkit.data.formats.messages import read_conversation
from alignkit.data.rendering.chat import Chat
from alignkit.data.rendering.template import ANSWER, QUESTION, REASONING
from alignkit.data.rendering.tokenizing import encode


class ResponseParser:
    """Decodes completions of one tokenizer, and parses those that answer a conversation."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._tokenizer = chat.tokenizer

    def text(self, prompt: Sequence[int], completion: Sequence[int]) -> str:
        """The completion's text without the tokens that frame turns. Other added tokens stay in it.

        It is decoded after the prompt's last token, because some tokenizers drop a leading space.
        """
        before = self._decode(prompt[-1:])
        whole = self._decode([*prompt[-1:], *completion])
        return whole[len(before) :] if whole.startswith(before) else self._decode(completion)

    def message(self, prompt: Sequence[int], completion: Sequence[int], text: str, tools: list[Any]) -> Message:
        """The assistant's turn in `completion`, whose plain text is `text`.

        Ordinary text, and a turn that cannot be parsed such as one with a broken call, has `text` as its content.
        """
        ordinary = Message("assistant", text)
        if self.response_template is None:
            return ordinary
        template = self.response_template
        if self._call_tokens and self._call_tokens.isdisjoint(completion):
            # Some response templates would take any `name(` in the text for a call.
            fields = {name: field for name, field in template["fields"].items() if name != "tool_calls"}
            template = {**template, "fields": fields}
        parsed = self._parse(template, prompt, completion, tools)
        if parsed is None:
            return ordinary
        # The parser reads a prefill as the start of the turn, but a completion is the new text alone.
        begun = self._parse(template, prompt, [], tools) or Message("assistant")
        content = parsed.content.removeprefix(begun.content)
        reasoning = parsed.reasoning.removeprefix(begun.reasoning)
        if not reasoning and not parsed.tool_calls and not self._has_markup(content, text):
            return ordinary
        return Message("assistant", content, reasoning, parsed.tool_calls)

    def _has_markup(self, content: str, text: str) -> bool:
        """Whether the parser found the content after something else, such as a channel's name or an empty block."""
        content, text = content.strip(), text.strip()
        if not content:
            return text.endswith(THINK_CLOSING)
        return content != text and text.endswith(content)

    @cached_property
    def response_template(self) -> Mapping[str, Any] | None:
        """The model's own response template, or TRL's for its chat template, or else one for its reasoning alone."""
        if not self._chat.template.source:
            return None
        try:
            own = getattr(self._tokenizer, "response_template", None)
            # On a copy, or the template would be exported with the tokenizer.
            template: Mapping[str, Any] = own or add_response_schema(copy(self._tokenizer)).response_template
        except ValueError:
            return self._template_for_reasoning()
        return template

    @cached_property
    def _call_tokens(self) -> set[int]:
        """The added tokens that the template writes in a turn only if it has a call. Llama's has none."""
        question = [Message("user", QUESTION)]
        try:
            plain = self._chat.turn(question, Message("assistant", ANSWER), {})
            calling = self._chat.turn(
                question, Message("assistant", tool_calls=(ToolCall("look", {}, "call00001"),)), {}
            )
        except UserError:
            return set()
        plain_tokens, call_tokens = (set(encode(self._tokenizer, turn.completion).tokens) for turn in (plain, calling))
        return (call_tokens - plain_tokens) & set(self._tokenizer.added_tokens_decoder)

    def _template_for_reasoning(self) -> Mapping[str, Any] | None:
        """Take the delimiters from a rendered turn that has reasoning."""
        turn = Message("assistant", ANSWER, REASONING)
        try:
            text = self._chat.turn([Message("user", QUESTION)], turn, {})
        except UserError:
            return None
        opening, found, rest = text.completion.partition(REASONING)
        closing = rest.partition(ANSWER)[0]
        if not found or not closing.strip():
            return None
        plain = self._chat.turn([Message("user", QUESTION)], replace(turn, reasoning=""), {})
        content_header = plain.completion.partition(ANSWER)[0]
        if closing.strip() in content_header:
            content_header = ""  # it is only an empty reasoning block
        closing = closing.removesuffix(content_header)
        anchor = self._chat.template.generation_prompt
        if not opening.strip():  # the generation prompt's last tag opens the reasoning
            tag_start = max(anchor.rfind("<"), anchor.rfind("["), 0)
            anchor, opening = anchor[:tag_start], anchor[tag_start:]
        fields = {
            "reasoning_content": {"open_pattern": _loosely(opening), "close_pattern": _loosely(closing)},
            "content": {"close_pattern": _loosely(rest.partition(ANSWER)[2])},
        }
        if content_header.strip():
            fields["header"] = {"open_pattern": _loosely(content_header), "close_pattern": ""}
        for options in fields.values():
            options["content"] = "text"
        return {"defaults": {"role": "assistant"}, "start_anchor_pattern": _loosely(anchor), "fields": fields}

    def _parse(
        self, template: Mapping[str, Any], prompt: Sequence[int], completion: Sequence[int], tools: list[Any]
    ) -> Message | None:
        decode = self._tokenizer.decode
        prompt_text = decode(list(prompt))
        whole = decode([*prompt, *completion])
        text = whole[len(prompt_text) :] if whole.startswith(prompt_text) else decode(list(completion))
        try:
            parsed = self._tokenizer.parse_response(text, template, prefix=prompt_text, tools=tools)
            (message,) = read_conversation([{"content": "", **parsed, "role": "assistant"}], "completion")
        except (ValueError, TypeError, LookupError, RecursionError, UserError):
            return None
        return replace(message, content=self._without_end_token(message.content))

    def _decode(self, tokens: Sequence[int]) -> str:
        hidden = self._chat.control_tokens.hidden
        return str(self._tokenizer.decode([token for token in tokens if token not in hidden]))

    def _without_end_token(self, content: str) -> str:
        """A parser leaves an end token that its template does not expect."""
        for token in self._tokenizer.convert_ids_to_tokens(self._chat.control_tokens.end_tokens):
            content = content.removesuffix(token)
        return content


def _loosely(text: str) -> str:
    """A pattern for the text with any white space around and between its words."""
    return r"\s*" + r"\s*".join(map(re.escape, text.split())) + r"\s*"
