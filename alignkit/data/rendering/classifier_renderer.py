"""Tokens for a model that gives a whole text one score, such as a reward model."""

from dataclasses import dataclass, replace
from os.path import commonprefix

from alignkit.core.errors import UserError
from alignkit.core.groups import Group
from alignkit.data.conversation import Content, Message
from alignkit.data.formats.parsing import Example
from alignkit.data.rendering.control_tokens import BREAK
from alignkit.data.rendering.renderer import Renderer
from alignkit.data.rendering.sequences import TokenSequence, without_finished_prefill
from alignkit.data.rendering.tokenizing import Encoding, encode


@dataclass
class ClassifierRenderer(Renderer):
    """Nothing is predicted, so the prompt may be empty, and is only the part that the completions share."""

    #: An encoder closes a text its own way, such as with [SEP]; a causal model's text ends in EOS.
    bidirectional: bool = False
    #: Show as text what the model has no template for: a conversation as its turns with blank lines between them,
    #: and tool calls as JSON.
    flatten: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._no_prompt = ()

    def group(self, example: Example, limit: int | None = None) -> tuple[Group, list[str]]:
        group, notes = super().group(self._readable(example), limit)
        return replace(group, answers=tuple(replace(answer, mask=None) for answer in group.answers)), notes

    def prompt_group(self, example: Example, limit: int | None = None) -> tuple[Group, list[str]]:
        return super().prompt_group(self._readable(example), limit)

    def left_open(self, group: Group) -> Group:
        """The group without the tokens that close its completion, which a causal model would take for the end."""
        (answer,) = group.answers
        closing = () if self.bidirectional else self.chat.control_tokens.end_tokens
        end = max((index for index, token in enumerate(answer.tokens) if token in closing), default=0)
        return replace(group, answers=(replace(answer, tokens=answer.tokens[: end or None]),))

    def _readable(self, example: Example) -> Example:
        if not self.flatten or isinstance(example.prompt, str):
            return example
        if not self.tokenizer.chat_template:
            return _flattened(example)
        has_tools = "tools" in example.template_arguments
        has_calls = any(message.tool_calls for turns in (example.prompt, *example.answers) for message in _turns(turns))
        if (has_tools or has_calls) and not self._writes_tools(example):
            return _without_tools(example)
        return example

    def _writes_tools(self, example: Example) -> bool:
        try:
            for answer in example.answers or [[]]:
                self._sequences(example, answer, limit=1)
        except UserError:
            return False
        return True

    def _sequences(self, example: Example, answer: Content, limit: int | None) -> tuple[list[TokenSequence], set[str]]:
        if isinstance(answer, str):
            return [self._plain_sequence(example, answer, limit)], set()
        assert isinstance(example.prompt, list)
        arguments = example.template_arguments
        conversation = without_finished_prefill(example.prompt + answer)
        messages, notes = self._adapt([replace(message, train=False) for message in conversation], arguments)
        text = self.chat.finished(messages, arguments)
        notes |= self._verifier.finished(messages, arguments, text)
        if BREAK in text:
            notes.add("control_token")
        tokens = encode(self.tokenizer, text, limit).tokens

        prompt_size = 0
        if example.prompt:
            prompt, _ = self._adapt(example.prompt, arguments)
            shared_text = commonprefix([self.chat.prompt(prompt, arguments), text])
            prompt_size = len(encode(self.tokenizer, shared_text, limit).tokens)
        return [TokenSequence(tokens, [(prompt_size, len(tokens))])], notes

    def _plain_sequence(self, example: Example, answer: str, limit: int | None) -> TokenSequence:
        if not self.bidirectional:
            return super()._plain_sequence(example, answer, limit)
        tokens = self._encode_plain(f"{example.prompt}{answer}", limit).tokens
        return TokenSequence(tokens, [(0, len(tokens))])

    def _encode_plain(self, text: str, limit: int | None) -> Encoding:
        encoding = super()._encode_plain(text, limit)
        if not self.bidirectional:
            return encoding
        return Encoding(encoding.tokens + self._closing, encoding.ends + [len(text)] * len(self._closing))


def _turns(content: Content) -> list[Message]:
    assert isinstance(content, list)
    return content


def _flattened(example: Example) -> Example:
    """The conversation as plain text."""
    turns = _turns(example.prompt)
    prompt = _joined(turns)
    if prompt and not turns[-1].is_prefill:
        prompt += "\n\n"
    return replace(example, prompt=prompt, answers=[_joined(_turns(answer)) for answer in example.answers])


def _joined(turns: list[Message]) -> str:
    return "\n\n".join(message.text for message in turns)


def _without_tools(example: Example) -> Example:
    """The conversation with calls as the assistant's text, and replies as the user's."""

    def as_text(turns: Content) -> list[Message]:
        restated: list[Message] = []
        for message in _turns(turns):
            if message.role != "tool":
                restated.append(replace(message, content=message.text, tool_calls=()))
            elif restated and restated[-1].role == "user":
                restated[-1] = Message("user", _joined([restated[-1], message]))
            else:
                restated.append(Message("user", message.content))
        return restated

    arguments = {key: value for key, value in example.template_arguments.items() if key != "tools"}
    answers = [as_text(answer) for answer in example.answers]
    return replace(example, prompt=as_text(example.prompt), answers=answers, template_arguments=arguments)
