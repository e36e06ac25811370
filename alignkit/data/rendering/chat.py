"""Typed conversations as text: the generation prompt, and what the model should generate after it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase

from alignkit.core.errors import UserError
from alignkit.data.conversation import THINK_CLOSING, THINK_OPENING, Message
from alignkit.data.rendering.control_tokens import BREAK, ControlTokens
from alignkit.data.rendering.template import ChatTemplate, MessageDict

#: Texts that are put into a conversation to find a position in what the template makes of it.
_END_OF_CONTEXT = "zqcontextqz"
_PLACEHOLDER = "zqplaceholderqz"
_OPEN_TAG = re.compile(r"\s*(?:<(?P<angled>\w+)>|\[(?P<square>\w+)\])(?P<space>\s*)")
_CLOSES_A_BLOCK = re.compile(r"(</\w+>|\[/\w+\]|<\w+\|>|^)\s*\Z")
#: The end of a generation prompt that opens a reasoning block, or holds an empty one.
_FINAL_THINK_TAGS = re.compile(rf"{THINK_OPENING}\s*(?:{THINK_CLOSING}\s*)?\Z")

#: The row's tools and `chat_template_kwargs`.
Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class TurnText:
    """One turn of the assistant's, as text."""

    #: What inference gives the model before this turn.
    prompt: str
    #: What the model should generate then, up to and including its end token.
    completion: str


class Chat:
    """Renders typed conversations with a tokenizer's chat template. `defaults` are the `chat_template_kwargs`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, defaults: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, defaults)
        self.control_tokens = ControlTokens(self.template)

    def finished(self, messages: Sequence[Message], arguments: Arguments) -> str:
        """The conversation as the template writes it when no further turn is asked for."""
        return self._render(messages, arguments)

    def prompt(self, messages: Sequence[Message], arguments: Arguments) -> str:
        """What inference gives the model: the conversation and the generation prompt, or a prefill left open."""
        if not messages or not messages[-1].is_prefill:
            return self._render(messages, arguments, add_generation_prompt=True)
        if self._is_think_prefill(messages[-1]):
            # A template would strip these tags, or put a block of its own before them.
            header = _FINAL_THINK_TAGS.sub("", self.prompt(messages[:-1], arguments))
            return header + self.control_tokens.defuse(messages[-1].content.lstrip())
        begun_field = "content" if messages[-1].content else "reasoning_content"
        return self._render(messages, arguments, continue_final_message=begun_field)

    def turn(self, context: Sequence[Message], turn: Message, arguments: Arguments) -> TurnText:
        """The assistant's `turn` after `context`, as the model should generate it."""
        prompt = self.prompt(context, arguments)
        if self._is_think_prefill(context[-1]):
            return TurnText(prompt, self._verbatim(context[:-1], turn, arguments))
        if self.template.has_think_tags and ends_in_reasoning(turn) and not context[-1].is_prefill:
            # A template would take a completion that was cut off in its reasoning for content after an empty block.
            if prompt.rstrip().endswith(THINK_OPENING):
                turn = replace(turn, content=_after_think_opening(turn.content))
            return TurnText(prompt, self._verbatim(context, turn, arguments))
        finished = self.finished(with_turn(context, turn), arguments)
        if finished.startswith(prompt):
            completion = finished[len(prompt) :]
        elif context[-1].is_prefill:
            raise _prompt_is_lost(prompt, finished)
        else:
            completion = self._after_other_prompt(context, turn, arguments)
        return TurnText(prompt, self.control_tokens.closed(completion))

    def _is_think_prefill(self, message: Message) -> bool:
        return message.is_prefill and opens_reasoning(message) and self.template.has_think_tags

    def _verbatim(self, context: Sequence[Message], turn: Message, arguments: Arguments) -> str:
        """The turn's content exactly as it is, followed by its calls and end token as the template writes them."""
        rendered = self.turn(context, replace(turn, content=_PLACEHOLDER, reasoning=""), arguments).completion
        ending = rendered.rpartition(_PLACEHOLDER)[2]
        return str(self.control_tokens.defuse(turn.content)) + ending

    def _after_other_prompt(self, context: Sequence[Message], turn: Message, arguments: Arguments) -> str:
        """The completion, under a template whose finished conversation does not start with its generation prompt.

        The two may differ in earlier turns, as when the system prompt moves. So only what follows the context's last
        text is compared. They may also differ in a reasoning block, which the generation prompt opens or closes.
        """
        *earlier, last = context
        marked_context = [*earlier, replace(last, content=last.content + _END_OF_CONTEXT)]
        opening = self.prompt(marked_context, arguments).rpartition(_END_OF_CONTEXT)[2]

        def written(message: Message) -> str:
            return self.finished([*marked_context, message], arguments).rpartition(_END_OF_CONTEXT)[2]

        # Only the earlier turns differ. Mistral-Nemo's template moves the system prompt to the last user's turn.
        if written(turn).startswith(opening):
            return written(turn).removeprefix(opening)

        # The template writes the block that its generation prompt opens only if the turn has reasoning. Nemotron 3's
        # writes `<think></think>` otherwise.
        turn = with_reasoning_apart(turn, self.template)
        with_reasoning = written(replace(turn, reasoning=turn.reasoning or _PLACEHOLDER))
        if with_reasoning.startswith(opening):
            return with_reasoning.removeprefix(opening).replace(_PLACEHOLDER, "")

        # The generation prompt has closed the block, so the turn can have no reasoning: Qwen3 with thinking off.
        without_reasoning = written(replace(turn, reasoning=""))
        if without_reasoning.startswith(opening):
            return without_reasoning.removeprefix(opening)

        # The generation prompt adds something to the header of a finished turn, as DeepSeek-R1's adds `<think>`.
        header = written(Message("assistant", _PLACEHOLDER)).partition(_PLACEHOLDER)[0]
        if opening.startswith(header) and without_reasoning.startswith(header):
            addition = opening.removeprefix(header)
            body = without_reasoning.removeprefix(header)
            if tag := _OPEN_TAG.fullmatch(addition):
                return self.control_tokens.defuse(turn.reasoning) + _closing_of(tag) + body
            if _CLOSES_A_BLOCK.search(addition):  # Gemma 4's adds an empty thought channel
                return body
        raise _prompt_is_lost(opening, written(turn))

    def _render(self, messages: Sequence[Message], arguments: Arguments, **options: Any) -> str:
        defuse = self.control_tokens.defuse
        message_dicts = [defuse(self._as_template_takes(message)) for message in messages]
        text = self.template.render(message_dicts, defuse(dict(arguments)), **options)
        return text.replace(json.dumps(BREAK)[1:-1], BREAK)  # a template may write a text as JSON or as Python

    def _as_template_takes(self, message: Message) -> MessageDict:
        fields = replace(message, train=None).as_dict()
        if message.tool_calls and self.template.takes_arguments_as_text:
            for call in fields["tool_calls"]:
                function = call["function"]
                if not isinstance(function["arguments"], str):  # malformed arguments are text already
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        return fields | self.template.message(message.role, message.content)


def opens_reasoning(message: Message) -> bool:
    """Whether it is a turn of the assistant's that has its reasoning in its content, after a leading `<think>`."""
    return message.role == "assistant" and not message.reasoning and message.content.lstrip().startswith(THINK_OPENING)


def ends_in_reasoning(message: Message) -> bool:
    """Whether the turn's content opens a `<think>` block and never closes it."""
    return opens_reasoning(message) and THINK_CLOSING not in message.content


def with_reasoning_apart(message: Message, template: ChatTemplate) -> Message:
    """The same turn with a leading `<think>` block moved from its content to its reasoning.

    The opening tag may be missing only if the template knows the tags. To gpt-oss, a lone `</think>` is ordinary text.
    """
    if template.has_think_tags or opens_reasoning(message):
        return message.with_reasoning_apart()
    return message


def with_open_reasoning_apart(message: Message) -> Message:
    """The same turn with a `<think>` block that is never closed moved from its content to its reasoning."""
    if not ends_in_reasoning(message):
        return message
    return replace(message, content="", reasoning=_after_think_opening(message.content))


def continuing(prefill: Message, turn: Message) -> Message:
    """The turn as it follows `prefill`. If that leaves a `<think>` block open, the turn's reasoning completes it."""
    if not ends_in_reasoning(prefill) or not turn.reasoning:
        return turn
    return replace(turn, content=f"{turn.reasoning}\n{THINK_CLOSING}\n\n{turn.content}", reasoning="")


def _after_think_opening(content: str) -> str:
    return content.lstrip().removeprefix(THINK_OPENING).lstrip("\n")


def with_turn(context: Sequence[Message], turn: Message) -> list[Message]:
    """The conversation after the assistant's `turn`, which completes a prefill if the context ends in one."""
    if not context or not context[-1].is_prefill:
        return [*context, turn]
    *earlier, begun = context
    reasoning = begun.reasoning if begun.content else begun.reasoning + turn.reasoning
    return [*earlier, replace(turn, content=begun.content + turn.content, reasoning=reasoning)]


def _closing_of(tag: re.Match[str]) -> str:
    """What closes a reasoning block. After `<think>` and a line break that is DeepSeek-R1's form, with blank lines."""
    closing = f"</{tag['angled']}>" if tag["angled"] else f"[/{tag['square']}]"
    return f"\n{closing}\n\n" if "\n" in tag["space"] else closing


def _prompt_is_lost(prompt: str, finished: str) -> UserError:
    shared = len(commonprefix([prompt, finished]))
    return UserError(
        "the chat template does not keep the generation prompt as the start of the finished conversation.\n"
        f"  after  {prompt[max(shared - 40, 0) : shared]!r}\n"
        f"  the generation prompt has  {prompt[shared : shared + 40]!r}\n"
        f"  the finished conversation has  {finished[shared : shared + 40]!r}\n"
        "Set model.chat_template to a copy of the template in which the two agree."
    )
