"""`alignkit data audit`: describe a dataset, and find what would go wrong in training on it."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np

from alignkit.config.preparation import Audit, Prepare
from alignkit.config.source import DatasetFormat
from alignkit.core.errors import UserError
from alignkit.curation.biases import Cycles, LengthBias
from alignkit.curation.ledger import REASONS, Ledger
from alignkit.curation.lengths import TokenLengths, WordLengths
from alignkit.curation.outputs import DEFAULT_OUTPUTS, output_records
from alignkit.curation.record_reader import RecordReader, looks_like_completion
from alignkit.curation.records import Record, whole_text
from alignkit.curation.screening import screen
from alignkit.curation.splits import with_test_sources
from alignkit.curation.voting import Agreement
from alignkit.data.formats.annotations import RESULTS
from alignkit.data.formats.columns import normal
from alignkit.data.reasons import LOSSES, NOTES
from alignkit.evaluation.intervals import Estimate, win_rate
from alignkit.evaluation.results import FORMAT_VERSION

#: The rows of a split whose lengths are measured.
SAMPLE_ROWS = 2000
#: A bias is a finding if its whole interval lies this far from a half.
TOLERATED_BIAS = 0.05
#: The control tokens of common chat templates.
CONTROL_TOKENS = r"<\|[\w ]{1,40}\|>|</s>|\[/?INST\]|<(?:start|end)_of_turn>"
_HARMFUL_NOTES = {*LOSSES, "truncated", "control_token"}
#: These are ordinary in raw data. They are shown as notes, and do not fail `--strict`.
HARMLESS = (
    "filtered",
    "deleted",
    "orphan",
    "single_answer",
    "no_votes",
    "tie",
    "other_columns",
    *(NOTES.keys() - _HARMFUL_NOTES),
)
#: What each finding means.
MEANINGS = {
    **NOTES,
    **REASONS,
    "other_columns": "these further columns are not read",
    "unused_keys": "the chat template does not use these keys",
    "unclear_label": "`label` says neither good nor bad, so the completion counts as a good one",
    "unused_columns": "these columns look like a part of the prompt or a completion, and are not read",
    "cycle": "a prompt's preferences go round in a circle",
    "control_token": "the text holds a chat template's control token",
    "truncated": "a completion would be truncated at max_length",
    "prompt_too_long": "the prompt leaves no tokens for a completion under max_length",
    "identical_after_truncation": "the completions differ only past max_length",
    "length_bias": "length predicts the preference, and a model can learn that instead",
    "position_bias": "the position in which a completion was shown predicts the vote",
}


def audit(options: Audit) -> dict[str, Any]:
    """Read the sources, and return the content of `audit.json`."""
    return _Auditor(with_test_sources(options)).run()


@dataclass
class _Split:
    """What the audit gathers about the rows of one split."""

    rows: int = 0
    #: The rows that `data prepare` would keep.
    clean_rows: int = 0
    length_bias: LengthBias = field(default_factory=LengthBias)
    #: A uniform sample of the rows, by reservoir sampling.
    sample: list[Record] = field(default_factory=list)

    def add(self, record: Record, random: Random) -> None:
        self.rows += 1
        self.length_bias.add(record)
        if len(self.sample) < SAMPLE_ROWS:
            self.sample.append(record)
            return
        index = random.randrange(self.rows)
        if index < SAMPLE_ROWS:
            self.sample[index] = record


class _Auditor:
    """One audit: a pass over the records that counts faults in the ledger, and the report on them."""

    def __init__(self, options: Audit) -> None:
        self._options = options
        self._ledger = Ledger()
        self._reader = RecordReader(options, self._ledger)
        self._lengths = TokenLengths(options) if options.model else WordLengths()
        self._control_tokens = re.compile("|".join([CONTROL_TOKENS, *map(re.escape, self._lengths.control_tokens)]))
        self._agreement = Agreement()
        self._cycles = Cycles()
        self._splits: dict[str, _Split] = defaultdict(_Split)

    def run(self) -> dict[str, Any]:
        for record in screen(self._candidates(), self._options, self._ledger):
            self._split_of(record).clean_rows += 1
        if not self._ledger.read:
            raise UserError("The sources have no rows.")
        self._note_columns()
        for first_origin, *other_origins in self._cycles:
            self._ledger.note(first_origin, "cycle", f"with {'; '.join(other_origins)}")
        # Measuring adds to the ledger, so it comes before the findings.
        splits = {name: self._measure(self._splits[name]) for name in ("train", "test") if name in self._splits}

        first_position_wins = self._first_position_wins()
        findings = self._ledger_findings()
        findings += _bias_findings("position_bias", "the first completion", "all votes", first_position_wins)
        for name, split in splits.items():
            findings += _bias_findings("length_bias", "the longer completion", name, split["longer_answer_wins"])
        return {
            "format_version": FORMAT_VERSION,
            "sources": [source.label for source in self._reader.sources],
            "rows_read": self._ledger.read,
            "unit": self._lengths.unit,
            "splits": splits,
            "first_position_wins": first_position_wins,
            "votes": self._agreement.summary(),
            "findings": [finding for finding in findings if finding["name"] not in HARMLESS],
            "notes": [finding for finding in findings if finding["name"] in HARMLESS],
        }

    def _candidates(self) -> Iterator[Record]:
        """The rows of each record's default output. A ranking gives all its pairs."""
        all_pairs = Prepare.model_construct(sources=self._options.sources, pairs="all")
        random = Random(0)
        for record in self._reader:
            self._agreement.add(record)
            self._note_control_token(record)
            output = DEFAULT_OUTPUTS[record.example.format]
            for candidate in output_records(record, output, all_pairs, self._ledger):
                self._split_of(candidate).add(candidate, random)
                if candidate.example.format == "preference":
                    self._cycles.add(candidate)
                yield candidate

    def _split_of(self, record: Record) -> _Split:
        return self._splits["test" if record.held_out else "train"]

    def _note_control_token(self, record: Record) -> None:
        """Note the record's first control token, with the text around it."""
        example = record.example
        texts = [whole_text(content) for content in (example.prompt, *example.answers)]
        texts.append(json.dumps(example.template_arguments, ensure_ascii=False, default=str))
        for text in texts:
            if match := self._control_tokens.search(text):
                start = max(match.start() - 60, 0)
                self._ledger.note(record.origin, "control_token", match[0], text[start:])
                return

    def _note_columns(self) -> None:
        for origin, names in self._reader.unused_columns():
            meant_to_be_read = [name for name in names if _is_meant_to_be_read(name, self._reader.formats)]
            others = [name for name in names if name not in meant_to_be_read]
            if meant_to_be_read:
                self._ledger.note(origin, "unused_columns", ", ".join(map(str, meant_to_be_read)))
            if others:
                self._ledger.note(origin, "other_columns", ", ".join(map(str, others)))
        for source in self._reader.sources:
            if source.column_use.unclear_label:
                origin, value = source.column_use.unclear_label
                self._ledger.note(origin, "unclear_label", value)

    def _measure(self, split: _Split) -> dict[str, Any]:
        return {
            "rows": split.rows,
            "clean": split.clean_rows,
            "longer_answer_wins": split.length_bias.estimate(),
            "measured": len(split.sample),
            "lengths": self._lengths.measure(split.sample, self._ledger),
        }

    def _first_position_wins(self) -> Estimate | None:
        """The share of votes that went to the completion shown first, without the ties."""
        wins = self._agreement.votes[RESULTS["first"]]
        losses = self._agreement.votes[RESULTS["second"]]
        if wins + losses == 0:
            return None
        margins = np.repeat([1, -1], [wins, losses])
        clusters = np.arange(len(margins))  # votes are taken as independent
        return win_rate(margins, clusters)

    def _ledger_findings(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "count": count, "meaning": MEANINGS[name], "examples": self._ledger.examples[name]}
            for name, count in self._ledger.counts.most_common()
        ]


def _is_meant_to_be_read(column: str, formats: Collection[DatasetFormat]) -> bool:
    """Whether an unused column looks like a part of the prompt, or like the completion of a row that has none."""
    if normal(str(column)) in ("context", "history"):
        return True
    lacks_completions = "prompt" in formats or "text" in formats
    return lacks_completions and looks_like_completion(column)


def _bias_findings(name: str, winner: str, where: str, share: Estimate | None) -> list[dict[str, Any]]:
    """A list of one finding if the share of wins is clearly not a half, and else an empty list."""
    if share is None:
        return []
    is_tolerated = share["low"] <= 0.5 + TOLERATED_BIAS and share["high"] >= 0.5 - TOLERATED_BIAS
    if is_tolerated:
        return []
    example = {"place": where, "detail": f"{winner} wins {share['value']:.1%}", "text": ""}
    return [{"name": name, "count": share["count"], "meaning": MEANINGS[name], "examples": [example]}]
