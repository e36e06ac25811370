"""Lexical constraints: an AND of clauses, each an OR of phrases that must, or must not, appear as whole words."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any
from unicodedata import category, normalize

from pydantic import AfterValidator

from alignkit.core.errors import UserError

MAX_PHRASES = 1000
MAX_PHRASE_CHARACTERS = 1000
#: The most sets of phrases that the search for a contradiction tries.
MAX_GUESSES = 10_000

_CODE_POINTS_OF_SPACED_SCRIPTS = (*range(0xE00), *range(0xF00, 0x2100))
_COMBINING_MARKS = "".join(chr(code) for code in _CODE_POINTS_OF_SPACED_SCRIPTS if category(chr(code)).startswith("M"))
#: What continues a word: a letter, digit or combining mark, but none of the scripts that are written without spaces.
LETTER = rf"(?:[^\W_\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|[{_COMBINING_MARKS}])"
#: A letter that no word has. Beside a text, it stands for the unseen rest of a word.
_UNSEEN_LETTER = "\u01bb"
_FORMAT_ADVICE = 'Write a list such as ["dog", ["runs", "ran"], {"not": "cat"}].'


def folded(text: str) -> str:
    """The text in the form in which it is matched: letter case, spelling of accents and apostrophes do not count."""
    return normalize("NFKC", text).casefold().replace("\u2019", "'")


@dataclass(frozen=True)
class Phrase:
    """One or more words that must appear in a completion, or must not."""

    text: str
    #: False for a forbidden phrase.
    wanted: bool

    @cached_property
    def key(self) -> str:
        """The folded text, with single spaces."""
        return " ".join(folded(self.text).split())

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches the phrase as whole words, with any white space between them."""
        before = f"(?<!{LETTER})" if re.match(LETTER, self.key[0]) else ""
        after = f"(?!{LETTER})" if re.match(LETTER, self.key[-1]) else ""
        words = r"\s+".join(map(re.escape, self.key.split()))
        return re.compile(before + words + after)

    def is_in(self, folded_text: str) -> bool:
        """Whether the phrase appears in a text that has been `folded`."""
        first_word = self.key.partition(" ")[0]  # looking for it is much faster than the pattern
        return first_word in folded_text and bool(self.pattern.search(folded_text))


#: A clause is met if one of its wanted phrases appears, or one of its forbidden phrases does not.
Clause = tuple[Phrase, ...]


@dataclass(frozen=True)
class Constraints:
    """The clauses that one completion must meet."""

    clauses: tuple[Clause, ...]
    #: Whether the prompt ends in a word, which a completion without a leading space would only lengthen.
    after_word: bool = False

    @classmethod
    def of(cls, row: Mapping[str, Any], common: Sequence[Any] = ()) -> "Constraints":
        """The clauses of the row's `constraints` column, followed by the `common` ones."""
        clauses = (*_parse_clauses(row.get("constraints")), *_parse_clauses(common))
        if sum(map(len, clauses)) > MAX_PHRASES:
            raise UserError(f"`constraints` may have {MAX_PHRASES} phrases at most.")
        return cls(clauses, _ends_in_word(row.get("prompt")))

    @cached_property
    def forbids(self) -> bool:
        """Whether any phrase is forbidden."""
        return any(not phrase.wanted for phrase in self._phrases)

    def met(self, text: str, ended: bool = True) -> tuple[bool, ...]:
        """Whether the text meets each clause. If it has not `ended`, its last word may yet grow into an allowed one."""
        folded_text = folded(text)
        text_for_wanted = _UNSEEN_LETTER + folded_text if self.after_word else folded_text
        text_for_forbidden = folded_text if ended else folded(text.rstrip("\ufffd")) + _UNSEEN_LETTER

        def holds(phrase: Phrase) -> bool:
            if phrase.wanted:
                return phrase.is_in(text_for_wanted)
            return not phrase.is_in(text_for_forbidden)

        return tuple(any(map(holds, clause)) for clause in self.clauses)

    def broken(self, met: Sequence[bool]) -> bool:
        """Whether a clause that is not `met` can never be met by more text, since all its phrases are forbidden."""
        for is_met, clause in zip(met, self.clauses, strict=True):
            if not is_met and not any(phrase.wanted for phrase in clause):
                return True
        return False

    def require_consistent(self) -> None:
        """Raise if no text can meet all clauses. The search gives up, without an error, after `MAX_GUESSES`."""
        forbidden = [phrase for phrase in self._phrases if not phrase.wanted]
        # A wanted phrase that appears brings with it every forbidden phrase that it contains.
        implied_keys: dict[str, set[str]] = {}
        for phrase in self._phrases:
            if phrase.wanted:
                contained = {other.key for other in forbidden if other.is_in(phrase.key)}
                implied_keys[phrase.key] = {phrase.key} | contained

        # A guess is the set of phrases that appear. From none, add one for a failing clause, in every possible way.
        guesses: list[frozenset[str]] = [frozenset()]
        tried: set[frozenset[str]] = set()
        while guesses:
            if len(tried) >= MAX_GUESSES:
                return
            present = guesses.pop()
            tried.add(present)
            failing = [clause for clause in self.clauses if not _is_met_by(clause, present)]
            if not failing:
                return
            fewest_choices = min(map(_wanted_phrases, failing), key=len)
            guesses += {present | implied_keys[phrase.key] for phrase in fewest_choices} - tried

        all_implied_keys: set[str] = set().union(*implied_keys.values())
        clashing = sorted({f"`{phrase.text}`" for phrase in forbidden if phrase.key in all_implied_keys})
        raise UserError(f"`constraints` contradict each other about {', '.join(clashing)}. Remove a clause.")

    @cached_property
    def _phrases(self) -> list[Phrase]:
        return [phrase for clause in self.clauses for phrase in clause]


def _is_met_by(clause: Clause, present_keys: frozenset[str]) -> bool:
    return any((phrase.key in present_keys) == phrase.wanted for phrase in clause)


def _wanted_phrases(clause: Clause) -> list[Phrase]:
    return [phrase for phrase in clause if phrase.wanted]


def _ends_in_word(prompt: Any) -> bool:
    return isinstance(prompt, str) and bool(re.fullmatch(LETTER, prompt[-1:]))


def _parse_clauses(value: Any) -> list[Clause]:
    if isinstance(value, str) and value.strip():  # a table's cell
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise UserError(f"`constraints` is no list: {value!r:.60}. {_FORMAT_ADVICE}") from None
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    if not isinstance(value, list | tuple) or any(clause in ([], ()) for clause in value):
        raise UserError(f"`constraints` is no list, or has an empty clause: {value!r:.60}. {_FORMAT_ADVICE}")

    clauses = []
    for clause in value:
        phrases = clause if isinstance(clause, list | tuple) else [clause]
        clauses.append(tuple(map(_parse_phrase, phrases)))
    return clauses


def _parse_phrase(value: Any) -> Phrase:
    is_forbidden = isinstance(value, Mapping) and list(value) == ["not"]
    text = value["not"] if is_forbidden else value
    if not isinstance(text, str) or not text.strip() or re.search(r"[\ud800-\udfff]", text):
        raise UserError(f"`constraints` has {value!r:.60} in the place of a phrase. {_FORMAT_ADVICE}")
    if len(text) > MAX_PHRASE_CHARACTERS:
        raise UserError(f"`constraints`: a phrase may have {MAX_PHRASE_CHARACTERS} characters at most.")
    return Phrase(" ".join(text.split()), wanted=not is_forbidden)


def _validate_clauses(clauses: list[Any]) -> list[Any]:
    try:
        Constraints.of({}, clauses).require_consistent()
    except UserError as error:
        raise ValueError(str(error)) from None
    return clauses


#: The type of an option that holds clauses.
Clauses = Annotated[list[Any], AfterValidator(_validate_clauses)]
