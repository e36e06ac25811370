"""What became of every source row. Rows read = rows used + rows rejected."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from alignkit.data.reasons import LEFT_OUT

#: The keys appear in `rejected.jsonl`, the manifest and the audit.
REASONS = {
    "malformed": "the row has none of the known shapes, or a value of the wrong kind",
    **LEFT_OUT,
    "wrong_shape": "the row does not say enough for this output",
    "empty_answer": "an answer is blank or missing",
    "single_answer": "there is no second answer to compare with",
    "identical_answers": "the compared answers are the same",
    "different_prompts": "the compared conversations part at a turn that is not the assistant's",
    "no_votes": "nobody has voted on it",
    "tie": "no answer is preferred",
    "small_margin": "the scores differ by less than min_margin",
    "undesirable": "the answer is labelled as bad",
    "contradictory": "another row says the opposite of the same answers",
    "duplicate": "an earlier row is the same",
    "near_duplicate": "an earlier row is nearly the same",
    "evaluation_overlap": "its prompt is in an evaluation set",
    "leak": "its prompt is also among the held-out rows",
    "not_selected": "no written row needs it, as with an answer between the best and the worst",
}
EXAMPLES = 3


@dataclass
class Ledger:
    """One source row may give several written rows, and counts as used if any of them is kept."""

    read: int = 0
    used: set[int] = field(default_factory=set)
    #: For each row, the first thing that went against it.
    faults: dict[int, tuple[str, str]] = field(default_factory=dict)
    #: How often each reason struck, in rows or in their pairs, and the first few times.
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[dict[str, str]]] = field(default_factory=lambda: defaultdict(list))

    def reject(self, numbers: Iterable[int], origin: str, reason: str, detail: str = "", text: str = "") -> None:
        for number in numbers:
            self.faults.setdefault(number, (reason, detail))
        self.note(origin, reason, detail, text)

    def note(self, origin: str, name: str, detail: str = "", text: str = "") -> None:
        self.counts[name] += 1
        if len(self.examples[name]) < EXAMPLES:
            self.examples[name].append({"place": origin, "detail": detail, "text": text[:160]})

    def fault(self, number: int) -> tuple[str, str] | None:
        return None if number in self.used else self.faults.get(number, ("not_selected", ""))

    def rejected(self) -> dict[str, int]:
        return dict(Counter(fault[0] for fault in map(self.fault, range(self.read)) if fault).most_common())
