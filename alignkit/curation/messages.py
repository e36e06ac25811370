"""What `data prepare` tells the user about rows that it rejected, or wrote against their score."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from alignkit.config.source import Source
from alignkit.core.errors import UserError
from alignkit.curation.ledger import REASONS, Ledger
from alignkit.curation.record_reader import RecordReader
from alignkit.curation.records import Record

#: A source that loses more than this share of its rows gets a warning.
LARGE_LOSS = 0.2
#: Rejections that the user's options ask for, and that are no loss.
_INTENDED = ("filtered", "not_selected", "undesirable")
_NAMES_A_SCORE = re.compile("score|rating|rank", re.IGNORECASE)


def rejection_warnings(reader: RecordReader, ledger: Ledger, rejected_file: Path) -> Iterator[str]:
    """Warnings about malformed rows, and about each source that loses many of its rows."""
    if ledger.counts["malformed"]:
        example = ledger.examples["malformed"][0]
        count = ledger.counts["malformed"]
        yield f"Malformed rows are rejected ({count}), such as {example['place']}: {example['detail']}"

    first_row = 0
    for source, row_count in zip(reader.sources, reader.row_counts, strict=True):
        rejected = ledger.rejected_by_reason(range(first_row, first_row + row_count))
        first_row += row_count
        losses = {reason: count for reason, count in rejected.items() if reason not in _INTENDED}
        lost_rows = sum(losses.values())
        if lost_rows <= LARGE_LOSS * row_count:
            continue
        counts = ", ".join(f"{count:,} {reason}" for reason, count in losses.items())
        message = f"{source.label}: {lost_rows:,} of {row_count:,} rows are dropped ({counts})."
        message += f" They are listed in {rejected_file}."
        if "near_duplicate" in losses:
            message += " To keep near duplicates, set near_duplicates=null and choose a new folder."
        yield message


def nothing_left(ledger: Ledger, has_votes: bool) -> UserError:
    """The error for a preparation that would write no row, with an example of each reason."""
    if not ledger.read:
        return UserError("The sources have no rows. Check the files.")
    lines = [f"None of the {ledger.read} rows is left, and nothing is written."]
    for reason, count in ledger.rejected_by_reason().items():
        lines.append(f"  {count} {reason}: {REASONS[reason]}")
        for example in ledger.examples[reason][:1]:
            lines.append(f"    {example['place']}: {example['detail']}".rstrip(": "))
    if has_votes and "empty_answer" in ledger.counts:
        lines.append("If the texts are in another file, add them with join={path: FILE, key: COLUMN}.")
    if "single_answer" in ledger.counts or "wrong_shape" in ledger.counts:
        lines.append("For rows that compare nothing, set output=sft or output=prompts.")
    return UserError("\n".join(lines))


class LowScoredTargets:
    """Finds SFT targets that are written although they beat no other completion and have less than the top score.

    `output=sft` takes each prompt's best completion. If it has only one, or all tie, the score decides nothing.
    """

    def __init__(self) -> None:
        self._top_score = -math.inf
        self._counts_by_score = Counter[float]()
        self._origins_by_score: dict[float, str] = {}

    def add_read(self, record: Record) -> None:
        """Take note of the scores of a record as it was read."""
        if record.example.format == "ranking" and record.example.scores:
            self._top_score = max(self._top_score, *record.example.scores)

    def add_written(self, record: Record) -> None:
        """Take note of a record that is written."""
        if record.unopposed_score is not None:
            self._counts_by_score[record.unopposed_score] += 1
            self._origins_by_score.setdefault(record.unopposed_score, record.origin)

    def warnings(self, sources: Sequence[Source]) -> Iterator[str]:
        """A warning if there are such targets, unless the user already filters every source by its scores."""
        low_scores = [score for score in self._counts_by_score if score < self._top_score]
        is_filtered = all(_NAMES_A_SCORE.search(source.where or "") for source in sources)
        if not low_scores or is_filtered:
            return
        count = sum(self._counts_by_score[score] for score in low_scores)
        # A rank is read as a negative score.
        condition = f"score >= `{self._top_score:g}`" if self._top_score > 0 else f"rank <= `{abs(self._top_score):g}`"
        yield (
            f"Completions with less than the top score are written as SFT targets ({count:,}), because their prompts "
            f"have no better one. The lowest is in {self._origins_by_score[min(low_scores)]}. To keep only good ones, "
            f"filter on your column of scores, as in where='{condition}', and choose a new folder."
        )
