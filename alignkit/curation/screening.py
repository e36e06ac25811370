"""Faults that show only between rows: contradictions, duplicates, leaks, and overlap with evaluation sets."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from alignkit.config.preparation import ReadingOptions
from alignkit.config.source import Source
from alignkit.core.errors import UserError
from alignkit.core.hashing import derive_seed
from alignkit.curation.ledger import Ledger
from alignkit.curation.records import Record, plain_words, whole_text
from alignkit.curation.similarity import NearDuplicates
from alignkit.curation.spool import Spool
from alignkit.data.formats.columns import PROMPTS, first_of, normal
from alignkit.data.formats.parsing import PROMPT_FORMATS, parse_row
from alignkit.data.sources import DatasetReader

#: An evaluation prompt of this many words is also found inside a longer one.
CONTAINED_WORDS = 8


def screen(candidates: Iterable[Record], options: ReadingOptions, ledger: Ledger) -> Iterator[Record]:
    """The records that pass, in order. All are read before the first is given."""
    excluded = EvaluationPrompts(options.exclude or ())
    spool, claims, held_out = Spool[Record](), Counter[int](), dict[int, str]()
    for record in candidates:
        claims[_claim(record)] += 1
        if record.held_out:
            held_out.setdefault(record.family, record.origin)
        spool.append(record)
    near = NearDuplicates(options.near_duplicates or 1, lambda index: _texts(spool[index]))
    seen: dict[int, int] = {}
    for index, record in enumerate(spool):
        example = record.example
        kind = derive_seed(example.format, example.scores, example.template_arguments)
        if place := excluded.find(record):
            record.reject(ledger, "evaluation_overlap", f"with {place}")
        elif held_out and not record.held_out and record.family in held_out:
            record.reject(ledger, "leak", f"as in {held_out[record.family]}")
        elif claims[_claim(record, reverse=True)] >= (claims[_claim(record)] if example.format == "unpaired" else 1):
            record.reject(ledger, "contradictory")
        elif (first := seen.setdefault(_claim(record), index)) != index:
            record.reject(ledger, "duplicate", f"of {spool[first].origin}")
        elif options.near_duplicates and (like := near.match(index, _texts(record), kind)) is not None:
            record.reject(ledger, "near_duplicate", f"of {spool[like].origin}")
        else:
            yield record


def _claim(record: Record, reverse: bool = False) -> int:
    """Stands for all that a row says. Reversed, for the row that would say the opposite; else for none."""
    answers, scores = record.answer_keys, list(record.example.scores or ())
    if len(answers) == 2:  # the better one is first
        return hash((record.prompt_key, *(answers[::-1] if reverse else answers)))
    if record.example.format == "unpaired":
        return hash((record.prompt_key, *answers, bool(scores[0]) != reverse))
    return hash((record.prompt_key, *answers, *scores, reverse))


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


class EvaluationPrompts:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._whole: dict[str, str] = {}
        self._by_start: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for origin, row in (item for source in sources for item in DatasetReader(source, "test")):
            named = {normal(name): value for name, value in row.items()}
            bare = {} if {"chosen", "messages"} & set(row) else {"prompt": named.get(first_of(named, PROMPTS) or "")}
            try:
                example = parse_row(row | {k: v for k, v in bare.items() if v is not None}, PROMPT_FORMATS)
            except UserError as error:
                raise UserError(f"exclude: {origin}: {error}") from None
            # Of a conversation, the last turn alone is the question: an opening such as "Hi" is in many.
            for words in filter(None, map(plain_words, Record(example, origin, True, []).user_turns[-1:])):
                if (text := " ".join(words)) not in self._whole and len(words) >= CONTAINED_WORDS:
                    self._by_start[tuple(words[:CONTAINED_WORDS])].append(text)
                self._whole.setdefault(text, origin)

    def find(self, record: Record) -> str | None:
        """The place of an evaluation prompt that the record has."""
        for words in map(plain_words, record.user_turns) if self._whole else ():
            text = " ".join(words)
            starts = zip(*(words[i:] for i in range(CONTAINED_WORDS)), strict=False)
            inside = (p for start in set(starts) for p in self._by_start.get(start, ()) if f" {p} " in f" {text} ")
            if found := text if text in self._whole else min(inside, default=None):
                return self._whole[found]
        return None
