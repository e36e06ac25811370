"""Ask a person at the terminal which of two completions is better."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from alignkit.core.escaping import visible
from alignkit.data.conversation import Message, as_turns
from alignkit.data.formats.messages import read_text_or_turns
from alignkit.data.reading.files import Row

#: The first completion's outcome: 1, 0, or 0.5 for a tie. None if the comparison is skipped.
Verdict = float | None

KEYS: dict[str, Verdict] = {"a": 1.0, "1": 1.0, "b": 0.0, "2": 0.0, "t": 0.5, "s": None}
QUIT_KEY = "q"
QUESTION = "Better: [a] or [b], [t]ie, [s]kip, [q]uit? "


def ask_person(pending: Sequence[Row], total: int) -> Iterator[tuple[Row, Verdict]]:
    """Yield each comparison with its verdict, until the person quits or the input ends. Model names are not shown."""
    already_done = total - len(pending)
    for number, comparison in enumerate(pending, start=already_done + 1):
        _print(f"\n=== {number} of {total}\n")
        _show(comparison)
        key = _read_key()
        if key == QUIT_KEY:
            return
        yield comparison, KEYS[key]


def stored_turn(completion: Any) -> Message:
    """Read a sampled completion, which is stored as text unless it has reasoning or tool calls."""
    (turn,) = as_turns(read_text_or_turns(completion, "completions"), "assistant")
    return turn


def _show(comparison: Row) -> None:
    prompt = comparison["prompt"]
    if isinstance(prompt, str):
        _print_section("prompt", prompt)
    else:
        for message in prompt:
            _print_section(message["role"], message["content"])
    first, second = comparison["completions"]
    _print_section("completion a", stored_turn(first).text)
    _print_section("completion b", stored_turn(second).text)


def _read_key() -> str:
    """Ask until the reply is a known key. The end of the input counts as quitting."""
    while True:
        _print(QUESTION)
        line = sys.stdin.readline()
        if not line:
            return QUIT_KEY
        key = line.strip().lower()
        if key in KEYS or key == QUIT_KEY:
            return key


def _print_section(title: str, text: str) -> None:
    # Every line is indented, so that a completion cannot pass for a heading or for the question.
    indented = "\n".join(f"  {line}" for line in visible(text).split("\n"))
    _print(f"--- {title}\n{indented}\n")


def _print(text: str) -> None:
    print(visible(text), end="", file=sys.stderr, flush=True)
