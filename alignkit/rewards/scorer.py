"""The interface that reward models and reward functions share, and the input that they are given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from alignkit.core.groups import Tokens
from alignkit.data.conversation import Content, Message, as_json


@dataclass(frozen=True)
class RewardInput:
    """A completion with its prompt. Both are text, so that each reward model can use its own tokenizer and template."""

    #: The dataset's row. Its `prompt` is a string or a conversation.
    row: Mapping[str, Any]
    #: The content, the reasoning and the tool calls. After a plain prompt there is only content.
    message: Message
    #: The completion in the vocabulary of the model that generated it.
    tokens: Tokens = ()
    #: Where the row comes from, for messages.
    origin: str = ""
    #: Whether a search may yet add to the completion.
    partial: bool = False

    @property
    def text(self) -> str:
        """The content, followed by any tool calls as JSON."""
        return self.message.text

    @property
    def completion(self) -> Content:
        """The completion in the prompt's form: plain text, or a conversation of one turn."""
        if isinstance(self.row["prompt"], str):
            return self.text
        return [self.message]

    @property
    def completion_for_function(self) -> str | list[dict[str, Any]]:
        """The completion as TRL gives it to a reward function: with its `<think>` tags, unless TRL would parse it."""
        if self.message.raw_text is None or isinstance(self.row["prompt"], str):
            return as_json(self.completion)
        return [{"role": "assistant", "content": self.message.raw_text}]

    def __str__(self) -> str:
        return f"the completion {self.text[:80]!r} of {self.origin}"


class Scorer(Protocol):
    """One source of reward: a model or a function."""

    @property
    def fingerprint(self) -> str:
        """Identifies the scorer when a run is resumed."""

    def __call__(self, samples: Sequence[RewardInput], step: int) -> list[float | None]:
        """A finite number for each sample, or None where this reward does not apply. Every rank gets the same."""
