"""Ask a person at the terminal which of two answers is better."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from alignkit.core.escaping import visible
from alignkit.data.conversation import Message, as_turns
from alignkit.data.formats.messages import read_text_or_turns
from alignkit.data.reading.files import Row

#: The first answer's result: 1, 0, or 0.5 for a tie. None if the comparison is skipped.
Verdict = float | None

KEYS: dict[str, Verdict] = {"a": 1.0, "1": 1.0, "b": 0.0, "2": 0.0, "t": 0.5, "s": None}
QUESTION = "Better: [a] or [b], [t]ie, [s]kip, [q]uit? "


def ask_person(pending: Sequence[Row], total: int) -> Iterator[tuple[Row, Verdict]]:
    """Verdicts one by one, until the person quits or the input ends. The models' names are not shown."""
    for number, row in enumerate(pending, start=total - len(pending) + 1):
        prompt = row["prompt"]
        turns = [("prompt", prompt)] if isinstance(prompt, str) else [(m["role"], m["content"]) for m in prompt]
        _say(f"\n=== {number} of {total}\n")
        answers = [stored_turn(completion).text for completion in row["completions"]]
        for title, text in [*turns, *zip(("answer a", "answer b"), answers, strict=True)]:
            _say(f"--- {title}\n{_indented(text)}\n")
        key = ""
        while key not in KEYS:
            _say(QUESTION)
            line = sys.stdin.readline()
            if not line or (key := line.strip().lower()) == "q":
                return
        yield row, KEYS[key]


def stored_turn(completion: Any) -> Message:
    """A sampled completion, which is stored as text unless it has reasoning or tool calls."""
    (turn,) = as_turns(read_text_or_turns(completion, "completions"), "assistant")
    return turn


def _indented(text: str) -> str:
    """Indent every line, so that an answer cannot pass for a heading or for the question."""
    return "\n".join(f"  {line}" for line in visible(text).split("\n"))


def _say(text: str) -> None:
    print(visible(text), end="", file=sys.stderr, flush=True)
