"""What a decoder is asked for, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from alignkit.core.errors import UserError
from alignkit.core.groups import Tokens
from alignkit.data.conversation import Message, ToolCall
from alignkit.rewards.scorer import RewardInput


@dataclass(frozen=True)
class Request:
    """A prompt for which one completion is to be generated."""

    prompt: Tokens
    #: All randomness of the completion comes from this seed, so that the batch around it does not matter.
    seed: int
    #: The most tokens that the prompt and the completion may have together.
    max_length: int | None = None
    #: The dataset row of the prompt, for a decoder that scores text or reads further columns.
    row: Mapping[str, Any] = field(default_factory=dict)
    #: Where that row is in its dataset, for messages.
    origin: str = ""


def suffix_of(request: Request) -> str:
    """The row's `suffix`: the text that follows the gap which the completion fills. It is empty if there is none."""
    suffix = request.row.get("suffix") or ""
    if not isinstance(suffix, str):
        raise UserError(f"its `suffix` should be text, not {suffix!r:.60}.")
    return suffix


@dataclass(frozen=True)
class Completion:
    """What a decoder generated for one request."""

    #: The generated token ids, including the token that ended the completion.
    tokens: Tokens
    #: The new text, without an end token or stop string. For a turn with reasoning or tool calls, only its content.
    text: str
    #: Whether it ended with an end token or a stop string, and not at a token limit.
    finished: bool
    #: All completions that a search arrived at, including this one.
    candidates: tuple[Tokens, ...] = ()
    #: Further columns for its row in the output, as JSON values.
    columns: Mapping[str, Any] = field(default_factory=dict)
    #: Its share of the time that an evaluation spent on generating.
    seconds: float | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    #: The text before it was parsed, if reward functions get that in place of the fields.
    raw_text: str | None = None

    @property
    def message(self) -> Message:
        """The completion as the assistant's turn in a conversation."""
        return Message("assistant", self.text, self.reasoning, self.tool_calls, raw_text=self.raw_text)

    def as_reward_input(self, request: Request, partial: bool = False) -> RewardInput:
        """What a reward is given for this completion. `partial` says that a search may still extend it."""
        return RewardInput(request.row, self.message, self.tokens, request.origin, partial)
