"""What a reward is asked, whatever stands behind it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from alignkit.core.groups import Tokens
from alignkit.data.conversation import Content, Message, as_json


@dataclass(frozen=True)
class RewardInput:
    """A completion as text, so that each scorer can use its own tokenizer and template."""

    #: The source's row. Its `prompt` is a string or a conversation.
    row: Mapping[str, Any]
    #: The content, the reasoning and the tool calls. After a plain prompt there is only content.
    message: Message
    #: In the vocabulary of the model that wrote it.
    tokens: Tokens = ()
    origin: str = ""
    #: Whether a search may yet add to it.
    partial: bool = False

    @property
    def text(self) -> str:
        """The content, followed by any tool calls as JSON."""
        return self.message.text

    @property
    def completion(self) -> Content:
        """In the prompt's form: plain text, or a conversation of one turn."""
        return self.text if isinstance(self.row["prompt"], str) else [self.message]

    @property
    def completion_for_function(self) -> str | list[dict[str, Any]]:
        """The completion as TRL gives it to a reward function: unparsed, unless the turn has no such text."""
        if self.message.raw_text is None or isinstance(self.row["prompt"], str):
            return as_json(self.completion)
        return [{"role": "assistant", "content": self.message.raw_text}]

    def __str__(self) -> str:
        return f"the answer {self.text[:80]!r} to {self.origin}"


class Scorer(Protocol):
    #: Stands for the scorer when a run is resumed.
    @property
    def fingerprint(self) -> str: ...

    def __call__(self, samples: Sequence[RewardInput], step: int) -> list[float | None]:
        """A finite number for each sample, or None where this reward does not apply. The same on every rank."""
