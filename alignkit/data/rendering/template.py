"""A tokenizer's chat template, and what it is seen to do with small trial conversations.

Templates differ in what they take and in what they write. All of that is found out by rendering, since a template's
source may name a key and still never write it.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from alignkit.core.errors import UserError, first_line
from alignkit.data.conversation import THINK_CLOSING, THINK_OPENING

#: The key of `chat_template_kwargs` that sets the date which a template takes for today.
DATE_KEY = "template_date"
#: transformers lets templates read the clock by this function. A macro of the same name takes its place.
_CLOCK = "strftime_now"
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in strftime_codes.items() %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_STRFTIME_CODES = [*(f"%{letter}" for letter in "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ"), "%-d", "%-m", "%-H", "%-I"]

#: The texts of the trial conversations. No template writes them by itself.
QUESTION, ANSWER, FOLLOW_UP, REASONING, ARGUMENT = (f"zq{name}qz" for name in ("ask", "say", "more", "think", "value"))
_LONG_CALL_ID = "call_zq0123456789abcdefqz"
#: Mistral's templates take no id but one of nine letters and digits.
_SHORT_CALL_ID = "zqcall1qz"
_TOOL = {
    "type": "function",
    "function": {
        "name": "look",
        "description": "Looks something up.",
        "parameters": {"type": "object", "properties": {"at": {"type": "string", "description": "What."}}},
    },
}

#: A message as a template takes it.
MessageDict = dict[str, Any]


class TemplateRefusal(UserError):
    """The template raised an error on a conversation."""


class ChatTemplate:
    """Renders message dicts with the tokenizer's template. `defaults` are the recipe's `chat_template_kwargs`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, defaults: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.defaults = {DATE_KEY: date.today().isoformat(), **(defaults or {})}

    @property
    def source(self) -> str:
        """The Jinja text, of all variants if there are several. It is empty if the tokenizer has no template."""
        template = self.tokenizer.chat_template
        return "\n".join(template.values()) if isinstance(template, dict) else template or ""

    @property
    def reads_date(self) -> bool:
        """Whether the template writes today's date."""
        return _CLOCK in self.source

    @cached_property
    def has_think_tags(self) -> bool:
        """Whether `<think>` or `</think>` means anything to the template. To Qwen2.5's they are ordinary text."""
        return THINK_OPENING in self.source or THINK_CLOSING in self.source

    @cached_property
    def variable_names(self) -> set[str]:
        """The names in the template's code that may be variables. Attributes and the words of its texts are not."""
        try:
            tokens = list(jinja2.Environment().lex(self.source))
        except jinja2.TemplateError:
            return set(re.findall(r"\w+", self.source))  # rendering will report the error
        names = set()
        previous_text = ""
        for _, token_type, text in tokens:
            if token_type == "name" and previous_text != ".":
                names.add(text)
            previous_text = text
        return names

    def render(
        self,
        messages: Sequence[MessageDict],
        arguments: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
    ) -> str:
        """The conversation as text. `arguments` are the row's tools and `chat_template_kwargs`."""
        if not self.tokenizer.chat_template:
            raise UserError(
                "is a conversation, but the tokenizer has no chat template. Set model.chat_template to one of TRL's, "
                "such as qwen2_5, to a .jinja file or to a model that has one. Or give the rows as plain strings "
                "without a `system` column."
            )
        if not messages:
            raise UserError("has a conversation with no turn before the assistant's. Add the user's turn.")
        arguments = {**self.defaults, **(arguments or {})}
        today = arguments.pop(DATE_KEY)
        if self.reads_date:
            arguments |= self._fixed_clock(today, arguments.get("tools"))
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **arguments,
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise TemplateRefusal(
                f"the chat template refuses it ({first_line(error)}). Change the row as that says, or set "
                "model.chat_template to a template that takes it."
            ) from None
        return text

    def _fixed_clock(self, today: Any, tools: Any) -> dict[str, Any]:
        """The arguments of `apply_chat_template` under which the template's clock shows `today`."""
        try:
            day = date.fromisoformat(str(today))
        except ValueError:
            raise UserError(f"chat_template_kwargs.{DATE_KEY} should be as in 2026-01-31, not {today!r:.40}.") from None
        return {
            "chat_template": _FIXED_CLOCK + self.tokenizer.get_chat_template(None, tools),
            "strftime_codes": {code: day.strftime(code) for code in _STRFTIME_CODES},
        }

    # What follows is found by trial.

    @cached_property
    def takes_content_parts(self) -> bool:
        """Whether content must be a list of parts, as for many vision-language models."""
        as_text = [{"role": "user", "content": QUESTION}]
        as_parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]
        return QUESTION not in self._try(as_text) and QUESTION in self._try(as_parts)

    @cached_property
    def writes_reasoning(self) -> bool:
        """Whether it writes a turn's `reasoning_content`."""
        answer = self.message("assistant", ANSWER, reasoning_content=REASONING)
        return REASONING in self._try([self.message("user", QUESTION), answer])

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        """Whether a call's arguments must be JSON text. Given a mapping, such a template fails or prints Python."""
        as_mapping = self._try_calls([{"at": ARGUMENT}], _SHORT_CALL_ID)
        if ARGUMENT in as_mapping and repr({"at": ARGUMENT}) not in as_mapping:
            return False
        return ARGUMENT in self._try_calls([f'{{"at": "{ARGUMENT}"}}'], _SHORT_CALL_ID)

    @cached_property
    def takes_any_call_id(self) -> bool:
        """Whether it takes an id as long as OpenAI's."""
        return ARGUMENT in self._try_calls([self._trial_arguments], _LONG_CALL_ID)

    @cached_property
    def writes_optional_call_ids(self) -> bool:
        """Whether it works without ids, and writes those that it is given. An invented id would then be trained."""
        works_without = ARGUMENT in self._try_calls([self._trial_arguments], None)
        return works_without and _SHORT_CALL_ID in self._try_calls([self._trial_arguments], _SHORT_CALL_ID)

    @cached_property
    def closing(self) -> str:
        """What it writes after the text of the assistant's turn, when that turn is the last."""
        try:
            finished = self.render([self.message("user", QUESTION), self.message("assistant", ANSWER)])
        except TemplateRefusal as error:
            raise UserError(f"model.chat_template: on a plain exchange, {error}") from None
        _, found, closing = finished.rpartition(ANSWER)
        return closing if found else ""

    @cached_property
    def between_turns(self) -> str:
        """What it writes between the assistant's text and the user's next text."""
        messages = [self.message("user", QUESTION), self.message("assistant", ANSWER), self.message("user", FOLLOW_UP)]
        after_answer = self._try(messages).rpartition(ANSWER)[2]
        return after_answer.partition(FOLLOW_UP)[0]

    @cached_property
    def generation_prompt(self) -> str:
        """What it writes after the user's text, up to where the model begins to generate."""
        return self._try([self.message("user", QUESTION)], add_generation_prompt=True).rpartition(QUESTION)[2]

    @cached_property
    def always_adds_generation_prompt(self) -> bool:
        """Whether it opens another turn of the assistant's whatever `add_generation_prompt` says."""
        return bool(self.generation_prompt.strip()) and self.closing.endswith(self.generation_prompt)

    @cached_property
    def framing(self) -> str:
        """All that it writes around the turns of a conversation without tools or reasoning."""
        exchange = [self.message("user", QUESTION), self.message("assistant", ANSWER)]
        continued = [*exchange, self.message("user", FOLLOW_UP)]
        instructed = [self.message("system", FOLLOW_UP), *exchange]
        return self._try(exchange) + self._try(continued) + self._try(instructed)

    @cached_property
    def all_markup(self) -> str:
        """All that it writes around turns, reasoning, the list of tools, a call and the tool's reply."""
        question = self.message("user", QUESTION)
        reasoned = self.message("assistant", ANSWER, reasoning_content=REASONING, thinking=REASONING)
        function = {"name": "look", "arguments": self._trial_arguments}
        call = self.message(
            "assistant", "", tool_calls=[{"id": _SHORT_CALL_ID, "type": "function", "function": function}]
        )
        reply = self.message("tool", FOLLOW_UP, name="look", tool_call_id=_SHORT_CALL_ID)
        texts = [
            self.framing,
            self.generation_prompt,
            self._try([question, reasoned]),
            self._try([question, call], {"tools": [_TOOL]}),
            self._try([question, call, reply], {"tools": [_TOOL]}, add_generation_prompt=True),
        ]
        return "\n".join(texts)

    def trial_calls(self, count: int) -> str:
        """What it writes from the first call's argument on, for a last turn with `count` calls."""
        rendered = self._try_calls([self._trial_arguments] * count, _SHORT_CALL_ID)
        return rendered.partition(ARGUMENT)[2]

    def message(self, role: str, text: str, **fields: Any) -> MessageDict:
        """A message with its text in the form that the template takes."""
        content = [{"type": "text", "text": text}] if self.takes_content_parts else text
        return {"role": role, "content": content, **fields}

    @property
    def _trial_arguments(self) -> Any:
        return f'{{"at": "{ARGUMENT}"}}' if self.takes_arguments_as_text else {"at": ARGUMENT}

    def _try_calls(self, arguments: list[Any], call_id: str | None) -> str:
        calls = [{"type": "function", "function": {"name": "look", "arguments": value}} for value in arguments]
        if call_id is not None:
            calls = [{"id": call_id, **call} for call in calls]
        messages = [self.message("user", QUESTION), self.message("assistant", "", tool_calls=calls)]
        return self._try(messages, {"tools": [_TOOL]})

    def _try(self, messages: list[MessageDict], arguments: Mapping[str, Any] | None = None, **options: bool) -> str:
        """The rendered text, or nothing if the template refuses."""
        try:
            return self.render(messages, arguments, **options)
        except TemplateRefusal:
            return ""
