"""`alignkit data audit`: what is in some rows, and what would go wrong in training on them."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np

from alignkit.config.preparation import Audit, Prepare
from alignkit.config.source import DatasetFormat
from alignkit.core.errors import UserError
from alignkit.curation.biases import Cycles, LengthBias
from alignkit.curation.ledger import REASONS, Ledger
from alignkit.curation.lengths import Ruler, TokenRuler
from alignkit.curation.outputs import NATURAL, outputs
from alignkit.curation.records import Record, Records, looks_like_answer, whole_text
from alignkit.curation.screening import screen
from alignkit.curation.splits import with_test_sources
from alignkit.curation.voting import Agreement
from alignkit.data.formats.columns import normal
from alignkit.data.reasons import LOSSES, NOTES
from alignkit.evaluation.intervals import Estimate, win_rate
from alignkit.evaluation.results import FORMAT_VERSION

#: Rows of a split whose lengths are measured.
SAMPLE_ROWS = 2000
#: A bias is a finding if its whole interval lies this far from a half.
TOLERATED_BIAS = 0.05
CONTROL_TOKENS = r"<\|[\w ]{1,40}\|>|</s>|\[/?INST\]|<(?:start|end)_of_turn>"
_CUTS = {"truncated", "control_token"}
#: Ordinary in raw data: they are shown, and do not fail `--strict`.
HARMLESS = (
    "filtered",
    "deleted",
    "orphan",
    "single_answer",
    "no_votes",
    "tie",
    "other_columns",
    *NOTES.keys() - LOSSES.keys() - _CUTS,
)
MEANINGS = {
    **NOTES,
    **REASONS,
    "other_columns": "these further columns are not read",
    "unused_keys": "the chat template does not use these keys",
    "unclear_label": "`label` says neither good nor bad, so the answer counts as a good one",
    "unused_columns": "these columns look like a part of the prompt or an answer, and are not read",
    "cycle": "a prompt's preferences go round in a circle",
    "control_token": "the text holds a chat template's control token",
    "truncated": "an answer would be cut at max_length",
    "prompt_too_long": "the prompt leaves no room under max_length",
    "identical_after_truncation": "the answers differ only past max_length",
    "length_bias": "length predicts the preference, and a model can learn that instead",
    "position_bias": "the position in which an answer was shown predicts the vote",
}


def audit(options: Audit) -> dict[str, Any]:
    options = with_test_sources(options)
    ledger, agreement, cycles = Ledger(), Agreement(), Cycles()
    records, ruler = Records(options, ledger), TokenRuler(options) if options.model else Ruler()
    control = re.compile("|".join([CONTROL_TOKENS, *map(re.escape, ruler.control_tokens)]))
    everything = Prepare.model_construct(sources=options.sources, pairs="all")
    biases, samples, counts = defaultdict[str, LengthBias](LengthBias), defaultdict(list), Counter[str]()
    random = Random(0)

    def candidates() -> Iterator[Record]:
        for record in records:
            agreement.add(record)
            texts = [whole_text(content) for content in (record.example.prompt, *record.example.answers)]
            texts.append(json.dumps(record.example.template_arguments, ensure_ascii=False, default=str))
            if found := next(filter(None, map(control.search, texts)), None):
                ledger.note(record.origin, "control_token", found[0], found.string[max(found.start() - 60, 0) :])
            for row in outputs(record, NATURAL[record.example.format], everything, ledger):
                counts[split := "test" if row.held_out else "train"] += 1
                biases[split].add(row)
                if row.example.format == "preference":
                    cycles.add(row)
                if (slot := counts[split] - 1) < SAMPLE_ROWS:  # a reservoir sample
                    samples[split].append(row)
                elif (slot := random.randrange(counts[split])) < SAMPLE_ROWS:
                    samples[split][slot] = row
                yield row

    clean = Counter("test" if row.held_out else "train" for row in screen(candidates(), options, ledger))
    if not ledger.read:
        raise UserError("The sources have no rows.")
    for origin, names in records.unused():
        meant = [name for name in names if _is_meant_to_be_read(name, set(records.shapes))]
        others = [name for name in names if name not in meant]
        for finding, columns in (("unused_columns", meant), ("other_columns", others)):
            if columns:
                ledger.note(origin, finding, ", ".join(map(str, columns)))
    for source in records.sources:
        if source.column_use.unclear_label:
            origin, value = source.column_use.unclear_label
            ledger.note(origin, "unclear_label", value)
    for places in cycles:
        ledger.note(places[0], "cycle", f"with {'; '.join(places[1:])}")
    splits: dict[str, dict[str, Any]] = {
        split: {"rows": counts[split], "clean": clean[split], "longer_answer_wins": biases[split].estimate()}
        | {"measured": len(samples[split]), "lengths": ruler.measure(samples[split], ledger)}
        for split in ("train", "test")
        if counts[split]
    }
    findings = [
        {"name": name, "count": count, "meaning": MEANINGS[name], "examples": ledger.examples[name]}
        for name, count in ledger.counts.most_common()
    ]
    decided = np.repeat([1, -1], [agreement.votes[1.0], agreement.votes[0.0]])
    first_wins = win_rate(decided, np.arange(len(decided))) if len(decided) else None
    findings += _bias("position_bias", "the first answer", "all votes", first_wins)
    for split, figures in splits.items():
        findings += _bias("length_bias", "the longer answer", split, figures["longer_answer_wins"])
    return {
        "format_version": FORMAT_VERSION,
        "sources": [source.label for source in records.sources],
        "rows_read": ledger.read,
        "unit": ruler.unit,
        "splits": splits,
        "first_position_wins": first_wins,
        "votes": agreement.summary(),
        "findings": [finding for finding in findings if finding["name"] not in HARMLESS],
        "notes": [finding for finding in findings if finding["name"] in HARMLESS],
    }


def _is_meant_to_be_read(column: str, shapes: set[DatasetFormat]) -> bool:
    """Whether an unused column looks like a part of the prompt, or like the answer of a row that has none."""
    if normal(str(column)) in ("context", "history"):
        return True
    return bool(shapes & {"prompt", "text"}) and looks_like_answer(column)


def _bias(name: str, winner: str, where: str, share: Estimate | None) -> list[dict[str, Any]]:
    if share is None or (share["low"] <= 0.5 + TOLERATED_BIAS and share["high"] >= 0.5 - TOLERATED_BIAS):
        return []
    example = {"place": where, "detail": f"{winner} wins {share['value']:.1%}", "text": ""}
    return [{"name": name, "count": share["count"], "meaning": MEANINGS[name], "examples": [example]}]
