"""Counts of what became of the rows that were tokenised."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from alignkit.core.errors import UserError
from alignkit.data.formats.column_use import listed
from alignkit.data.reasons import DROP_REASONS, LOSSES, UNUSED_KEY

EXAMPLES_KEPT = 3


@dataclass
class Tally:
    """Rows read = rows kept + rows dropped."""

    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    #: The first few rows of each reason and note.
    examples: dict[str, list[str]] = field(default_factory=dict)
    #: Stored rows that their source left out, and so are not among those read.
    left_out: Counter[str] = field(default_factory=Counter)
    #: Keys of messages and of `chat_template_kwargs` that the template does not use, each with its first row.
    unused_keys: dict[str, str] = field(default_factory=dict)

    def add(self, origin: str, dropped: str | None, notes: Sequence[str]) -> None:
        """Count one row, which was dropped for a reason or else kept with some notes."""
        self.read += 1
        if dropped:
            self._count(self.dropped, dropped, origin)
        for note in notes:
            if note.startswith(UNUSED_KEY):
                self.unused_keys.setdefault(note.removeprefix(UNUSED_KEY), origin)
            else:
                self._count(self.notes, note, origin)

    def _count(self, counter: Counter[str], name: str, origin: str) -> None:
        counter[name] += 1
        examples = self.examples.setdefault(name, [])
        if len(examples) < EXAMPLES_KEPT:
            examples.append(origin)

    def warnings(self) -> Iterator[str]:
        """One line for each way in which a part of some rows does not reach the model."""
        for note, count in self.notes.items():
            if note in LOSSES:
                yield f"{count} {note}: {LOSSES[note]} (first: {self.examples[note][0]})."
        if self.unused_keys:
            first_origin = next(iter(self.unused_keys.values()))
            yield f"the chat template does not use {listed(list(self.unused_keys))} (first: {first_origin})."

    def require_enough(self, key: str, max_dropped: float) -> None:
        """Refuse the recipe's data under `key` if no row is left, or more than the share `max_dropped` is gone."""
        dropped = self.dropped.total()
        if not self.read:
            raise UserError(f"{key} has no rows. Check the files that it names.")
        if dropped == self.read or dropped > max_dropped * self.read:
            reasons = "".join(
                f"\n  {count} {reason}: {DROP_REASONS[reason]} (first: {self.examples[reason][0]})"
                for reason, count in self.dropped.most_common()
            )
            cure = "" if dropped == self.read else "\nTo train on the rest, raise data.max_dropped."
            raise UserError(f"{key}: {dropped} of {self.read} rows would be dropped.{reasons}{cure}")
