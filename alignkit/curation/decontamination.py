"""Find the prompts of evaluation sets in records, so that a model is not trained on its benchmarks."""

from collections import defaultdict
from collections.abc import Sequence

from alignkit.config.source import Source
from alignkit.core.errors import UserError
from alignkit.curation.records import Record, plain_words
from alignkit.data.conversation import user_turns
from alignkit.data.formats.columns import PROMPTS, first_of, normal
from alignkit.data.formats.parsing import PROMPT_FORMATS, parse_row, prompt_of
from alignkit.data.reading.files import Row
from alignkit.data.sources import DatasetReader

#: An evaluation prompt of at least this many words is also found inside a longer turn.
CONTAINED_WORDS = 8


class EvaluationPrompts:
    """The prompts of the `exclude` sources. They are compared by their words, without case and punctuation."""

    def __init__(self, sources: Sequence[Source]) -> None:
        #: The origin of each prompt.
        self._origins: dict[str, str] = {}
        #: The long prompts, by their first `CONTAINED_WORDS` words.
        self._by_first_words: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for source in sources:
            for origin, row in DatasetReader(source, "test"):
                self._add(plain_words(_question(row, origin)), origin)

    def find(self, record: Record) -> str | None:
        """The origin of an evaluation prompt that a user turn of the record equals or contains, if there is one."""
        if not self._origins:
            return None
        for turn in record.user_turns:
            if prompt := self._prompt_in(plain_words(turn)):
                return self._origins[prompt]
        return None

    def _add(self, words: list[str], origin: str) -> None:
        prompt = " ".join(words)
        if not words or prompt in self._origins:
            return
        self._origins[prompt] = origin
        if len(words) >= CONTAINED_WORDS:
            self._by_first_words[tuple(words[:CONTAINED_WORDS])].append(prompt)

    def _prompt_in(self, words: list[str]) -> str | None:
        text = " ".join(words)
        if text in self._origins:
            return text
        shifted = [words[start:] for start in range(CONTAINED_WORDS)]
        word_runs = set(zip(*shifted, strict=False))
        contained = []
        for run in word_runs & self._by_first_words.keys():
            contained += [prompt for prompt in self._by_first_words[run] if f" {prompt} " in f" {text} "]
        return min(contained, default=None)  # the same one whatever the order of the set


def _question(row: Row, origin: str) -> str:
    """What an evaluation row asks. Of a conversation that is the last user turn: an opening such as "Hi" is in many."""
    if "chosen" not in row and "messages" not in row:
        normalised = {normal(name): value for name, value in row.items()}
        column = first_of(normalised, PROMPTS)
        if column is not None and normalised[column] is not None:
            row = row | {"prompt": normalised[column]}
    try:
        example = parse_row(row, PROMPT_FORMATS)
    except UserError as error:
        raise UserError(f"exclude: {origin}: {error}") from None
    turns = user_turns(prompt_of(example).prompt)
    return turns[-1] if turns else ""
