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
    """Counts the rows that were read, dropped and flagged. Every row that is read is either kept or dropped."""

    read: int = 0
    #: Rows by their key of `DROP_REASONS`.
    dropped: Counter[str] = field(default_factory=Counter)
    #: Kept rows by their keys of `NOTES`. A row may have several.
    notes: Counter[str] = field(default_factory=Counter)
    #: The origins of the first few rows of each reason and note.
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
            yield self._unused_keys_warning()

    def _unused_keys_warning(self) -> str:
        first_origin = next(iter(self.unused_keys.values()))
        warning = f"the chat template does not use {listed(list(self.unused_keys))} (first: {first_origin})."
        if any(key.startswith("messages.") for key in self.unused_keys):
            warning += " A turn with such a key is still trained; to keep it as context only, give it `weight: 0`."
        return warning

    def require_enough(self, key: str, max_dropped: float) -> None:
        """Refuse the recipe's data under `key` if no row is left, or more than the share `max_dropped` is gone."""
        if not self.read:
            raise UserError(f"{key} has no rows. Check the files that it names.")
        dropped = self.dropped.total()
        if dropped < self.read and dropped <= max_dropped * self.read:
            return
        lines = [f"{key}: {dropped} of {self.read} rows would be dropped."]
        for reason, count in self.dropped.most_common():
            lines.append(f"  {count} {reason}: {DROP_REASONS[reason]} (first: {self.examples[reason][0]})")
        if dropped < self.read:
            lines.append("To train on the rest, raise data.max_dropped.")
        raise UserError("\n".join(lines))
