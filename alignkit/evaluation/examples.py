"""The rows of an evaluation as text, so that models with different tokenizers get the same prompts."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from transformers import PreTrainedTokenizerBase

from alignkit.config.source import DatasetFormat
from alignkit.core.errors import UserError
from alignkit.core.groups import Tokens
from alignkit.core.hashing import derive_seed
from alignkit.data.conversation import as_json, text_of
from alignkit.data.formats.parsing import Example, parse_row, prompt_of
from alignkit.data.reading.files import Row
from alignkit.data.rendering.tokenizing import encode
from alignkit.data.sources import DatasetReader
from alignkit.data.step_batches import MOST_KEPT_TOGETHER
from alignkit.data.tokenised import items
from alignkit.evaluation.constraints import Constraints
from alignkit.evaluation.repetition import PIECE

SHAPES: tuple[DatasetFormat, ...] = (
    "ranking",
    "preference",
    "unpaired",
    "prompt_completion",
    "messages",
    "prompt",
    "text",
)


@dataclass(frozen=True)
class Splitter:
    """Cuts text into the tokens that all systems are measured in: a tokenizer's, or else words, marks and newlines."""

    tokenizer: PreTrainedTokenizerBase | None

    def __call__(self, text: str) -> list[Hashable]:
        return [token for token, _ in self.with_ends(text)]

    def ids(self, text: str) -> Tokens:
        """Without a tokenizer there are none."""
        return tuple(token for token in self(text) if isinstance(token, int))

    def with_ends(self, text: str, limit: int | None = None) -> list[tuple[Hashable, int]]:
        """Each token with the index at which it ends. Past `limit` tokens, the rest may be left out."""
        if self.tokenizer is None:
            matches = islice(PIECE.finditer(text), None if limit is None else limit + 1)
            return [(match[0], match.end()) for match in matches]
        encoding = encode(self.tokenizer, text, limit)
        return list(zip(encoding.tokens, encoding.ends, strict=True))


@dataclass(frozen=True)
class EvalExample:
    origin: str
    #: The source's row, with its `prompt` made explicit.
    row: Row
    #: The prompt alone.
    asked: Example
    #: The row's own good answers to it.
    references: tuple[str, ...]
    #: The row with its best answer, to be predicted token by token.
    gold: Example | None
    #: The row, if it prefers one of its answers to another.
    compared: Example | None

    @property
    def constraints(self) -> Constraints | None:
        try:
            constraints = Constraints.of(self.row)
        except UserError as error:
            raise UserError(f"{self.origin}: {error}") from None
        return constraints if constraints.clauses else None

    @property
    def prompt_text(self) -> str:
        prompt = self.asked.prompt
        return prompt if isinstance(prompt, str) else "\n\n".join(turn.content for turn in prompt)


def prefix_length(prefix_tokens: int, sequence_length: int | None) -> int:
    """The tokens of a text that serve as its prompt: at most half of a model's fixed sequence length."""
    if sequence_length is None:
        return prefix_tokens
    return min(prefix_tokens, sequence_length // 2)


def read_examples(
    sources: Sequence[DatasetReader], split: Splitter, prefix_tokens: int, new_tokens: int
) -> list[EvalExample]:
    """A `text` row is cut into a prompt of `prefix_tokens`, and a reference of the next `new_tokens`."""
    cases = []
    for origin, row, shape in items(sources):
        try:
            example = parse_row(row, [shape] if shape else SHAPES)
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
        asked = prompt_of(example)
        scores = example.scores or [1.0] * len(example.answers)
        best = [answer for answer, score in zip(example.answers, scores, strict=True) if score == max(scores)]
        best = [] if example.format == "unpaired" and not scores[0] else best
        references = [
            text_of(answer[len(asked.prompt) :] if example.format == "messages" else answer) for answer in best
        ]
        if example.format == "text":
            (text,) = references
            ends = [0, *(end for _, end in split.with_ends(text, prefix_tokens + new_tokens))]
            cut = prefix_tokens if len(ends) - 1 > prefix_tokens else (len(ends) - 1) // 2
            asked, references = (
                replace(asked, prompt=text[: ends[cut]]),
                [text[ends[cut] : ends[: cut + new_tokens + 1][-1]]],
            )
        references = [text for text in references if text.strip()]
        shape = example.format if example.format in ("text", "messages") else "prompt_completion"
        gold = replace(example, format=shape, answers=best[:1], scores=None) if references else None
        is_compared = len(set(scores)) > 1 and all(text_of(answer).strip() for answer in example.answers)
        compared = example if is_compared else None
        cases.append(
            EvalExample(origin, row | {"prompt": as_json(asked.prompt)}, asked, tuple(references), gold, compared)
        )
    return cases


def clusters(cases: Sequence[EvalExample]) -> list[int]:
    """Equal for rows with one prompt, unless that prompt is empty or too common to make them alike."""
    keys = [derive_seed(case.row["prompt"]) for case in cases]
    counts = Counter(key for key, case in zip(keys, cases, strict=True) if case.asked.prompt)
    most = min(MOST_KEPT_TOGETHER, len(cases) - 1)
    return [key if 0 < counts[key] <= most else i for i, key in enumerate(keys)]
