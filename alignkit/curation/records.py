"""The sources' rows as records: a prompt with its answers, and the source rows that they rest on."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from unicodedata import normalize

from alignkit.config.preparation import ReadingOptions
from alignkit.config.source import DatasetFormat
from alignkit.core.errors import UserError
from alignkit.core.hashing import derive_seed
from alignkit.curation.ledger import Ledger
from alignkit.curation.masking import masked
from alignkit.curation.spool import Spool
from alignkit.data.conversation import Content, as_json, user_turns
from alignkit.data.formats.annotations import Annotations, majority, named_models
from alignkit.data.formats.column_use import listed
from alignkit.data.formats.columns import ANSWERS, is_blank, normal, number, pick
from alignkit.data.formats.parsing import COLUMNS, Example, parse_row, prompt_of
from alignkit.data.formats.threads import Converted
from alignkit.data.reading.files import Row, Rows
from alignkit.data.sources import DatasetReader

SHAPES: tuple[DatasetFormat, ...] = (
    "preference",
    "ranking",
    "unpaired",
    "prompt_completion",
    "messages",
    "prompt",
    "text",
)
_SCORE_COLUMNS = ("score_{}", "{}_score", "rating_{}", "{}_rating")
_ANSWER = re.compile("|".join([*ANSWERS, "chosen", "rejected"]))


@dataclass(frozen=True)
class Record:
    example: Example
    origin: str
    #: Whether its source is one of `test_sources`.
    held_out: bool
    #: The source rows that all of it rests on, and those of single answers. They are numbered over all sources.
    numbers: list[int]
    answer_numbers: list[list[int]] = field(default_factory=list)
    #: What is carried over.
    columns: Row = field(default_factory=dict)
    votes: Annotations | None = None
    #: Of a pair that states it, or its two scores.
    margin: float | None = None

    @property
    def all_numbers(self) -> list[int]:
        return [*self.numbers, *chain.from_iterable(self.answer_numbers)]

    @cached_property
    def prompt_key(self) -> int:
        return derive_seed(as_json(self.example.prompt), self.example.template_arguments)

    @cached_property
    def answer_keys(self) -> list[int]:
        return [derive_seed(as_json(answer)) for answer in self.example.answers]

    @property
    def user_turns(self) -> list[str]:
        return user_turns(prompt_of(self.example).prompt)

    @cached_property
    def family(self) -> int:
        """Equal for rows whose conversations open alike, whatever the letter case. Splits depend on it: keep it."""
        opening = next(iter(self.user_turns), "")
        # Pairs without a prompt stay with their answers, in either order.
        return derive_seed(plain_words(opening) or opening.strip() or sorted(self.answer_keys))

    def reject(self, ledger: Ledger, reason: str, detail: str = "") -> None:
        ledger.reject(self.all_numbers, self.origin, reason, detail, "".join(self.user_turns[-1:]))


def plain_words(text: str) -> list[str]:
    return re.findall(r"\w+", normalize("NFKC", text).casefold())


def whole_text(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(turn.reasoning + turn.text for turn in content)


class Records:
    """Reads the sources once. Rows of one vote each on the same comparison become one record."""

    def __init__(
        self, options: ReadingOptions, ledger: Ledger, mask: Sequence[str] = (), keep: Sequence[str] = ()
    ) -> None:
        # Held-out rows come first, so that of two duplicates theirs is kept.
        held_out = [DatasetReader(source, "test", group_answers=True) for source in options.test_sources or ()]
        self.sources = [*held_out, *(DatasetReader(source, "train", group_answers=True) for source in options.sources)]
        self._held_out, self._ledger, self._mask, self._keep = len(held_out), ledger, mask, keep
        self._further: dict[int, list[tuple[float, list[int]]]] = {}
        #: Rows of each source, once they are read.
        self.counts = [0] * len(self.sources)

    def __iter__(self) -> Iterator[Record]:
        for index, record in enumerate(self._spool):
            if record.votes is not None:
                further = self._further.get(index, [])
                record.votes.extend(vote for vote, _ in further)
                result = majority(record.votes)
                numbers = record.numbers + [number for _, numbers in further for number in numbers]
                record = replace(record, example=replace(record.example, scores=[result, 1 - result]), numbers=numbers)
            yield record

    @cached_property
    def shapes(self) -> dict[DatasetFormat, str]:
        """Each shape that occurs, and the place of its first row."""
        found: dict[DatasetFormat, str] = {}
        for record in self._spool:
            found.setdefault(record.example.format, record.origin)
        return found

    def unused(self) -> Iterator[tuple[str, list[str]]]:
        """For each source, its columns that are neither read nor kept, and the first row that has one of them."""
        for source in self._read_sources():
            if names := source.column_use.unused(source.formats(SHAPES), self._read_beside):
                yield source.column_use.filled[names[0]], names

    def column_warnings(self, prompts_only: bool) -> Iterator[str]:
        """What to tell the user about columns that are not written. With `prompts_only`, no completion is."""
        for source in self._read_sources():
            use = source.column_use
            yield from use.label_warnings(self._keep)
            names = use.unused(source.formats(SHAPES), self._read_beside)
            if prompts_only:
                kept = set(map(normal, self._keep))
                names += [n for n in use.filled if looks_like_answer(n) and n not in names and normal(n) not in kept]
            if names:
                yield (
                    f"{source.label}: these columns are not written: {listed(names)}. To carry one over, as for a "
                    "reward function, name it in keep_columns. To make it a part of the prompt or an answer, map it "
                    "with `columns`."
                )

    def _read_sources(self) -> list[DatasetReader]:
        """The sources, once each has been read."""
        return self.sources if len(self._spool) else []

    @property
    def _read_beside(self) -> set[str]:
        """Columns that are read apart from the texts: those to keep, a pair's scores, and `data label`'s."""
        scores = {form.format(side) for form in _SCORE_COLUMNS for side in COLUMNS["preference"]}
        return {*self._keep, *scores, "judge", "models", "comparison"}

    @cached_property
    def _spool(self) -> Spool[Record]:
        spool, comparisons = Spool[Record](), dict[int, tuple[int, int]]()
        for record in (record for place in range(len(self.sources)) for record in self._read(place)):
            if record.votes is not None and len(record.votes) == 1:
                sides = list(map(derive_seed, record.answer_keys, record.votes.models or ("", "")))
                key = derive_seed(record.prompt_key, sorted(sides), record.held_out)
                index, first = comparisons.setdefault(key, (len(spool), sides[0]))
                if index < len(spool):
                    vote = record.votes[0] if first == sides[0] else 1 - record.votes[0]
                    self._further.setdefault(index, []).append((vote, record.numbers))
                    continue
            spool.append(record)
        return spool

    def _read(self, place: int) -> Iterator[Record]:
        source, first = self.sources[place], self._ledger.read

        def counted() -> Rows:
            for item in source.raw():
                self._ledger.read += 1
                self.counts[place] += 1
                yield item

        for item in source.converted(counted()):
            numbers, *own = ([first + n for n in listed] for listed in (item.numbers, *item.answer_numbers))
            if item.reason:
                self._ledger.reject(numbers, item.origin, item.reason, item.detail)
                continue
            _require_one_verdict(item, source)
            row = masked(item.row, self._mask)
            try:
                example = _parse(row, source)
                columns = {name: pick(row, name) for name in self._keep}
                if example.format == "preference" and not is_blank(row.get("margin")):
                    columns["margin"] = number(row["margin"], "margin")
                margin = columns.get("margin", _stated_margin(row)) if example.format == "preference" else None
                if example.scores is None:
                    raise UserError("has `completions` but no `scores`. Add one number for each completion.")
            except UserError as error:
                self._ledger.reject(chain(numbers, *own), item.origin, "malformed", str(error))
                continue
            yield Record(
                example, item.origin, place < self._held_out, numbers, own, columns, _votes(row, example), margin
            )


def looks_like_answer(column: object) -> bool:
    return _ANSWER.search(normal(str(column))) is not None


def _parse(row: Row, source: DatasetReader) -> Example:
    """A row whose answers are null has empty answers, and is not a row of another kind."""
    example = parse_row(row, source.formats(SHAPES))
    has_answer_columns = "completion" in row or {"chosen", "rejected"} <= set(row)
    if example.format == "prompt" and source.format is None and has_answer_columns:
        return parse_row(row, SHAPES[: SHAPES.index("prompt")])
    return example


def _votes(row: Row, example: Example) -> Annotations | None:
    if isinstance(votes := row.get("votes"), Annotations):
        return votes
    if not ({"judge", "models"} <= set(row) and example.format == "ranking" and len(example.scores or ()) == 2):
        return None
    first, second = example.scores or ()  # a row of `data label`
    votes = Annotations([0.5 if first == second else float(first > second)])
    votes.models = named_models(row)
    return votes


def _stated_margin(row: Row) -> float | None:
    for form in _SCORE_COLUMNS:
        names = [form.format(side) for side in COLUMNS["preference"]]
        if not any(is_blank(row.get(name)) for name in names):
            return number(row[names[0]], names[0]) - number(row[names[1]], names[1])
    return None


def _require_one_verdict(item: Converted, source: DatasetReader) -> None:
    """A method picks the shape that it needs. Here nothing would say which of two verdicts is meant."""
    names = (*COLUMNS["preference"], "completions", "scores")
    if source.format is None and all(item.row.get(name) is not None for name in names):
        raise UserError(
            f"{item.origin}: its columns fit the shapes preference and ranking. Name one, as in format=ranking."
        )
