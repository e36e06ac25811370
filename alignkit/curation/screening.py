"""Find faults that show only between rows: contradictions, duplicates, leaks, and overlap with evaluation sets."""

from collections import Counter
from collections.abc import Iterable, Iterator

from alignkit.config.preparation import ReadingOptions
from alignkit.core.hashing import derive_seed
from alignkit.curation.decontamination import EvaluationPrompts
from alignkit.curation.ledger import Ledger, Rejection
from alignkit.curation.records import Record, whole_text
from alignkit.curation.similarity import NearDuplicates
from alignkit.data.spool import Spool


def screen(candidates: Iterable[Record], options: ReadingOptions, ledger: Ledger) -> Iterator[Record]:
    """The records that pass, in order. The others are rejected in the ledger. All are read before one is given."""
    screening = _Screening(options)
    for record in candidates:
        screening.add(record)
    for index, record in enumerate(screening.records):
        rejection = screening.check(index, record)
        if rejection is None:
            yield record
        else:
            record.reject(ledger, rejection.reason, rejection.detail)


class _Screening:
    """Compares records with each other. All are added first, and then each is checked once, in order."""

    def __init__(self, options: ReadingOptions) -> None:
        records = Spool[Record]()
        self.records = records
        self._evaluation_prompts = EvaluationPrompts(options.exclude or ())
        self._statement_counts = Counter[int]()
        #: The origin of the first held-out record with each split key.
        self._held_out_origins: dict[int, str] = {}
        #: The index of the first checked record that makes each statement.
        self._first_indices: dict[int, int] = {}
        self._near_duplicates: NearDuplicates | None = None
        if options.near_duplicates:
            self._near_duplicates = NearDuplicates(options.near_duplicates, lambda index: _texts(records[index]))

    def add(self, record: Record) -> None:
        self._statement_counts[_statement(record)] += 1
        if record.held_out:
            self._held_out_origins.setdefault(record.split_key, record.origin)
        self.records.append(record)

    def check(self, index: int, record: Record) -> Rejection | None:
        """The first reason to reject the record, or None if it passes."""
        if origin := self._evaluation_prompts.find(record):
            return Rejection("evaluation_overlap", f"with {origin}")
        if self._held_out_origins and not record.held_out and record.split_key in self._held_out_origins:
            return Rejection("leak", f"as in {self._held_out_origins[record.split_key]}")
        if self._is_contradicted(record):
            return Rejection("contradictory")
        first_index = self._first_indices.setdefault(_statement(record), index)
        if first_index != index:
            return Rejection("duplicate", f"of {self.records[first_index].origin}")
        if self._near_duplicates is not None:
            example = record.example
            category = derive_seed(example.format, example.scores, example.template_arguments)
            similar_index = self._near_duplicates.match(index, _texts(record), category)
            if similar_index is not None:
                return Rejection("near_duplicate", f"of {self.records[similar_index].origin}")
        return None

    def _is_contradicted(self, record: Record) -> bool:
        """One opposite row rejects a pair. Of unpaired labels, a strict majority stays."""
        opposing = self._statement_counts[_statement(record, opposite=True)]
        if record.example.format == "unpaired":
            return opposing >= self._statement_counts[_statement(record)]
        return opposing > 0


def _statement(record: Record, opposite: bool = False) -> int:
    """A hash of all that the record says.

    With `opposite`, it is the hash of the record that would contradict this one. Only pairs and unpaired labels have
    an opposite: for other records, the result is that of no record.
    """
    completions = record.completion_keys
    scores = list(record.example.scores or ())
    if len(completions) == 2:
        better, worse = reversed(completions) if opposite else completions
        return hash((record.prompt_key, better, worse))
    if record.example.format == "unpaired":
        label = not scores[0] if opposite else bool(scores[0])
        return hash((record.prompt_key, *completions, label))
    return hash((record.prompt_key, *completions, *scores, opposite))


def _texts(record: Record) -> list[str]:
    """The record's prompt and then its completions, as text."""
    example = record.example
    if example.format == "messages":
        conversation = example.answers[0]
        contents = [conversation[:-1], conversation[-1:]]
    else:
        contents = [example.prompt, *example.answers]
    texts = [whole_text(content) for content in contents]
    if not texts[0].strip():  # without a prompt, the question may be anywhere in the text
        return ["\n".join(texts)]
    return texts
