"""`alignkit data prepare`: sources in, a folder of training and test rows out."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

from alignkit.config.preparation import Output, Prepare
from alignkit.core.errors import DifferentRun, UserError
from alignkit.core.files import atomic, json_line, read_versioned, write_json
from alignkit.core.hashing import derive_seed, fingerprint
from alignkit.curation.biases import LengthBias
from alignkit.curation.card import data_card
from alignkit.curation.ledger import REASONS, Ledger
from alignkit.curation.masking import masked
from alignkit.curation.outputs import NATURAL, as_row, outputs
from alignkit.curation.records import Record, Records, looks_like_answer
from alignkit.curation.screening import screen
from alignkit.curation.splits import with_test_sources
from alignkit.curation.voting import Agreement
from alignkit.data.formats.columns import normal
from alignkit.data.reading.files import Row
from alignkit.data.sources import DatasetReader

logger = logging.getLogger(__name__)

MANIFEST, FORMAT_VERSION = "manifest.json", 1
TEST_FRACTION = 0.1
#: A source that loses more than this share of its rows gets a warning.
LARGE_LOSS = 0.2
#: Rejections that the user's options ask for, and that are no loss.
_INTENDED = ("filtered", "not_selected", "undesirable")
_SOURCES = {"sources", "test_sources", "exclude"}


class Preparation:
    def __init__(self, options: Prepare, out: Path) -> None:
        options = with_test_sources(options)
        self.options, self.path = options, out
        self._ledger, self._agreement = Ledger(), Agreement()
        self._records = Records(options, self._ledger, options.mask, options.keep_columns)
        self._output: Output | None = options.output
        self._chat = options.chat

    def inspect(self) -> dict[str, Any] | None:
        """Refuse a folder that holds anything else. Returns the manifest if this preparation is there."""
        if not (self.path / MANIFEST).is_file():
            if self.path.exists() and (self.path.is_file() or any(self.path.iterdir())):
                raise UserError(f"{self.path} holds other files. Choose another folder.")
            return None
        manifest = read_versioned(self.path / MANIFEST, FORMAT_VERSION)
        if manifest["fingerprint"] != self._fingerprint:
            raise DifferentRun(f"{self.path} was prepared from other rows or options. Choose another folder.")
        return manifest

    def run(self) -> dict[str, Any]:
        """The folder gets its name only once it is whole."""
        if (manifest := self.inspect()) is None:
            with atomic(self.path.resolve()) as folder:
                folder.mkdir()
                manifest = self._write(folder)
        return {"output_dir": str(self.path), **manifest}

    @cached_property
    def _fingerprint(self) -> str:
        options = self.options
        excluded = [DatasetReader(source, "test") for source in options.exclude or ()]
        rows = [source.fingerprint for source in (*self._records.sources, *excluded)]
        settings = options.model_dump(exclude=_SOURCES, exclude_defaults=True)
        return fingerprint(rows, len(options.sources), len(excluded), settings)

    def _write(self, folder: Path) -> dict[str, Any]:
        ledger, options, written, bias = self._ledger, self.options, Counter[str](), LengthBias()
        with (
            (folder / "train.jsonl").open("w", encoding="utf-8") as train,
            (folder / "test.jsonl").open("w", encoding="utf-8") as test,
        ):
            for record in screen(self._candidates(), options, ledger):
                split = "test" if record.held_out or self._is_held_out(record) else "train"
                (test if split == "test" else train).write(_line(as_row(record, self._chat)))
                ledger.used.update(record.all_numbers)
                written[split] += 1
                bias.add(record)
        if not written:
            raise self._nothing_left() if ledger.read else UserError("The sources have no rows. Check the files.")
        for example in ledger.examples["malformed"][:1]:
            logger.warning(
                "Malformed rows are rejected (%d), such as %s: %s",
                ledger.counts["malformed"],
                example["place"],
                example["detail"],
            )
        self._warn_of_large_losses()
        _write_lines(folder / "rejected.jsonl", self._rejected())
        if votes := self._agreement.summary():
            _write_lines(folder / "ratings.jsonl", self._agreement.answer_ratings(iter(self._records)))
        manifest = {
            "format_version": FORMAT_VERSION,
            "fingerprint": self._fingerprint,
            "sources": list(map(_public, self._records.sources, self._records.counts)),
            "options": options.model_dump(exclude=_SOURCES) | {"output": self._output, "test_fraction": self._share},
            "excluded": [PurePath(s.path).name if isinstance(s.path, str) else "rows" for s in options.exclude or ()],
            "rows": {"read": ledger.read, "used": len(ledger.used), "rejected": ledger.read - len(ledger.used)},
            "rejected": ledger.rejected(),
            "written": {split: written[split] for split in ("train", "test")},
            "longer_answer_wins": bias.estimate(),
            "votes": votes,
        }
        write_json(folder / MANIFEST, manifest)
        (folder / "README.md").write_text(data_card(manifest), encoding="utf-8", errors="replace")
        return manifest

    def _warn_of_large_losses(self) -> None:
        first_row = 0
        for source, rows in zip(self._records.sources, self._records.counts, strict=True):
            faults = map(self._ledger.fault, range(first_row, first_row + rows))
            first_row += rows
            reasons = Counter(fault[0] for fault in faults if fault and fault[0] not in _INTENDED)
            if reasons.total() <= LARGE_LOSS * rows:
                continue
            counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
            message = f"{source.label}: {reasons.total():,} of {rows:,} rows are dropped ({counts})."
            message += f" They are listed in {self.path / 'rejected.jsonl'}."
            if "near_duplicate" in reasons:
                message += " To keep near duplicates, set near_duplicates=null and choose a new folder."
            logger.warning("%s", message)

    def _candidates(self) -> Iterator[Record]:
        self._output = self._output or self._natural_output()
        for warning in self._records.column_warnings(prompts_only=self._output == "prompts"):
            logger.warning("%s", warning)
        for record in self._records:
            self._agreement.add(record)
            for candidate in outputs(record, self._output, self.options, self._ledger):
                self._chat |= not isinstance(candidate.example.prompt, str)  # Arrow cannot load a mix
                yield candidate

    def _natural_output(self) -> Output:
        found = {NATURAL[shape]: origin for shape, origin in self._records.shapes.items()}
        if len(found) > 1:
            kinds = "; ".join(f"{origin} gives {output}" for output, origin in found.items())
            raise UserError(f"The rows are of several kinds: {kinds}. Choose one, as in output={next(iter(found))}.")
        for origin, names in self._records.unused() if "prompts" in found else ():
            if answers := list(filter(looks_like_answer, names)):
                raise UserError(
                    f"{origin}: only its prompt is recognised, and not {', '.join(map(normal, answers))}. Map them, as "
                    "in columns: {completions: [a, b], votes: winner}, or set output=prompts."
                )
        return next(iter(found), "pairs")

    @property
    def _share(self) -> float:
        asked = self.options.test_fraction
        return (0.0 if self.options.test_sources else TEST_FRACTION) if asked is None else asked

    def _is_held_out(self, record: Record) -> bool:
        """By the prompt and the seed alone, so that new rows move no old one."""
        return derive_seed(self.options.seed, "split", record.family) < self._share * 16**15

    def _rejected(self) -> Iterator[Row]:
        if len(self._ledger.used) == self._ledger.read:
            return
        for number, (origin, row) in enumerate(chain.from_iterable(source.raw() for source in self._records.sources)):
            if fault := self._ledger.fault(number):
                yield masked({"place": origin, "reason": fault[0], "detail": fault[1], "row": row}, self.options.mask)

    def _nothing_left(self) -> UserError:
        ledger, lines = self._ledger, []
        for reason, count in ledger.rejected().items():
            first = "".join(f"\n    {e['place']}: {e['detail']}".rstrip(": ") for e in ledger.examples[reason][:1])
            lines.append(f"\n  {count} {reason}: {REASONS[reason]}{first}")
        if self._agreement.votes and "empty_answer" in ledger.counts:
            lines.append("\nIf the texts are in another file, add them with join={path: FILE, key: COLUMN}.")
        if {"single_answer", "wrong_shape"} & set(ledger.counts):
            lines.append("\nFor rows that compare nothing, set output=sft or output=prompts.")
        return UserError(f"None of the {ledger.read} rows is left, and nothing is written.{''.join(lines)}")


def _public(source: DatasetReader, rows: int) -> dict[str, Any]:
    """A manifest may be published, so a file goes by its last part."""
    keys = source.source.model_dump(include={"name", "split", "revision", "format", "where"}, exclude_none=True)
    path = PurePath(source.label).name if source.is_local else source.label
    return {"path": path, "on_hub": not source.is_local, **keys, "rows": rows}


def _line(row: Row) -> str:
    """A rejected row may hold half of a surrogate pair, which JSON can escape and UTF-8 cannot."""
    return json_line(row).encode(errors="backslashreplace").decode()


def _write_lines(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(map(_line, rows))
