"""Tokens for a model that gives a whole text one score."""

from dataclasses import dataclass, replace
from os.path import commonprefix

from alignkit.core.groups import Group, Tokens
from alignkit.data.chat import Rendered
from alignkit.data.encoder import Encoder
from alignkit.data.shapes import Content, Example


@dataclass
class ClassifierEncoder(Encoder):
    """Nothing is predicted, so the prompt may be empty, and is only the part that the answers share."""

    #: An encoder closes a text its own way, such as with [SEP]; a causal model's text ends in EOS.
    bidirectional: bool = False
    #: Without a chat template, take a conversation as its turns with blank lines between them.
    flatten: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._no_prompt = ()

    def group(self, example: Example) -> tuple[Group, bool]:
        if self.flatten and not self.tokenizer.chat_template and not isinstance(example.prompt, str):
            example = _flattened(example)
        group, has_control_token = super().group(example)
        return replace(group, answers=tuple(replace(answer, mask=None) for answer in group.answers)), has_control_token

    def left_open(self, group: Group) -> Group:
        """Without what closes its answer, which a causal model would take for the text's end."""
        (answer,) = group.answers
        closing = () if self.bidirectional else (self.tokenizer.eos_token_id, self.chat.end_of_turn)
        end = max((i for i, token in enumerate(answer.tokens) if token in closing), default=0)
        return replace(group, answers=(replace(answer, tokens=answer.tokens[: end or None]),))

    def prompt(self, example: Example) -> Tokens:
        if self.flatten and not self.tokenizer.chat_template and not isinstance(example.prompt, str):
            example = _flattened(example)
        return super().prompt(example)

    def _render(self, example: Example, answer: Content) -> list[Rendered]:
        if isinstance(example.prompt, str):
            text = f"{example.prompt}{answer}"
            return (
                [Rendered(text, [(len(example.prompt), len(text))])]
                if self.bidirectional
                else super()._render(example, answer)
            )
        assert isinstance(answer, list)
        text = self.chat.render(example.prompt + answer, example.template_arguments)
        lead = self.chat.render(example.prompt, example.template_arguments, ask=True) if example.prompt else ""
        return [Rendered(text, [(len(commonprefix([lead, text])), len(text))])]

    def _encode(self, text: str, plain: bool) -> tuple[Tokens, list[int]]:
        tokens, ends = super()._encode(text, plain)
        closing = self._closing if plain and self.bidirectional else ()
        return tokens + closing, ends + [len(text)] * len(closing)


def _flattened(example: Example) -> Example:
    lead = _flat(example.prompt)
    return replace(example, prompt=lead and f"{lead}\n\n", answers=[_flat(answer) for answer in example.answers])


def _flat(content: Content) -> str:
    return content if isinstance(content, str) else "\n\n".join(message["content"] for message in content)
