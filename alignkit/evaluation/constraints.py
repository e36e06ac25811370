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

MAX_PHRASES, MAX_CHARACTERS = 1000, 1000
#: The most assignments that the search for a contradiction tries.
MAX_GUESSES = 10_000
_MARKS = "".join(c for c in map(chr, (*range(0xE00), *range(0xF00, 0x2100))) if category(c)[0] == "M")
#: What continues a word: a letter, digit or combining mark, but none of the scripts that are written without spaces.
LETTER = rf"(?:[^\W_\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|[{_MARKS}])"
#: A letter that no word has. It stands for what may yet follow.
MORE = "\u01bb"
FORM = 'Write a list such as ["dog", ["runs", "ran"], {"not": "cat"}].'


def folded(text: str) -> str:
    """Letter case, the spelling of accents and the kind of apostrophe do not count."""
    return normalize("NFKC", text).casefold().replace("\u2019", "'")


@dataclass(frozen=True)
class Phrase:
    text: str
    wanted: bool

    @cached_property
    def key(self) -> str:
        return " ".join(folded(self.text).split())

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        before = f"(?<!{LETTER})" if re.match(LETTER, self.key[0]) else ""
        after = f"(?!{LETTER})" if re.match(LETTER, self.key[-1]) else ""
        return re.compile(before + r"\s+".join(map(re.escape, self.key.split())) + after)

    def is_in(self, text: str) -> bool:
        """`text` is `folded`."""
        return self.key.partition(" ")[0] in text and bool(self.pattern.search(text))


Clause = tuple[Phrase, ...]


@dataclass(frozen=True)
class Constraints:
    clauses: tuple[Clause, ...]
    #: Whether the prompt ends in a word, which an answer without a space would only lengthen.
    after_word: bool = False

    @classmethod
    def of(cls, row: Mapping[str, Any], common: Sequence[Any] = ()) -> "Constraints":
        """The row's own clauses, then the `common` ones."""
        constraints = cls((*_clauses(row.get("constraints")), *_clauses(common)), _ends_in_word(row.get("prompt")))
        if sum(map(len, constraints.clauses)) > MAX_PHRASES:
            raise UserError(f"`constraints` may have {MAX_PHRASES} phrases at most.")
        return constraints

    @cached_property
    def forbids(self) -> bool:
        return not all(phrase.wanted for clause in self.clauses for phrase in clause)

    def met(self, text: str, ended: bool = True) -> tuple[bool, ...]:
        """An unfinished text's last word may yet grow into one that is not forbidden."""
        read = {
            True: MORE * self.after_word + folded(text),
            False: folded(text) if ended else folded(text.rstrip("\ufffd")) + MORE,
        }
        return tuple(any(p.is_in(read[p.wanted]) == p.wanted for p in clause) for clause in self.clauses)

    def broken(self, met: Sequence[bool]) -> bool:
        """Whether a clause is lost for good, since all its phrases are forbidden."""
        return not all(own or any(p.wanted for p in clause) for own, clause in zip(met, self.clauses, strict=True))

    def require_consistent(self) -> None:
        """A phrase that appears brings with it all that it contains."""
        phrases = [phrase for clause in self.clauses for phrase in clause]
        banned = [phrase for phrase in phrases if not phrase.wanted]
        inside = {p.key: {p.key, *(b.key for b in banned if b.is_in(p.key))} for p in phrases if p.wanted}
        # From a text without any phrase, add one for the first clause that fails, in every possible way.
        guesses, tried = [frozenset[str]()], set[frozenset[str]]()
        while guesses and len(tried) < MAX_GUESSES:
            tried.add(present := guesses.pop())
            failing = (c for c in self.clauses if not any((p.key in present) == p.wanted for p in c))
            if (clause := min(failing, key=lambda c: sum(p.wanted for p in c), default=None)) is None:
                return
            guesses += {present | inside[p.key] for p in clause if p.wanted} - tried
        if not guesses:
            clashing = sorted({f"`{p.text}`" for p in banned if any(p.key in keys for keys in inside.values())})
            raise UserError(f"`constraints` contradict each other about {', '.join(clashing)}. Remove a clause.")


def _ends_in_word(prompt: Any) -> bool:
    return isinstance(prompt, str) and bool(re.fullmatch(LETTER, prompt[-1:]))


def _clauses(value: Any) -> list[Clause]:
    if isinstance(value, str) and value.strip():  # a table's cell
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise UserError(f"`constraints` is no list: {value!r:.60}. {FORM}") from None
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    if not isinstance(value, list | tuple) or any(clause in ([], ()) for clause in value):
        raise UserError(f"`constraints` is no list, or has an empty clause: {value!r:.60}. {FORM}")
    return [tuple(map(_phrase, clause if isinstance(clause, list | tuple) else [clause])) for clause in value]


def _phrase(value: Any) -> Phrase:
    negated = isinstance(value, Mapping) and list(value) == ["not"]
    text = value["not"] if negated else value
    if not isinstance(text, str) or not text.strip() or re.search(r"[\ud800-\udfff]", text):
        raise UserError(f"`constraints` has {value!r:.60} in the place of a phrase. {FORM}")
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"`constraints`: a phrase may have {MAX_CHARACTERS} characters at most.")
    return Phrase(" ".join(text.split()), not negated)


def _checked(clauses: list[Any]) -> list[Any]:
    try:
        Constraints.of({}, clauses).require_consistent()
    except UserError as error:
        raise ValueError(str(error)) from None
    return clauses


#: An option that holds clauses.
Clauses = Annotated[list[Any], AfterValidator(_checked)]
