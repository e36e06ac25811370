"""Find near duplicates in linear time: hash bands propose earlier rows, and an exact comparison decides.

Two rows are near duplicates if their prompts ask the same, and each of their completions is similar. One other word in
a long prompt can make another question, so prompts may differ only in letter case, spacing, punctuation and one typo.
Completions are similar if they have the same numbers and share enough word triples, which MinHash estimates.
"""

import re
from collections.abc import Callable, Sequence
from os.path import commonprefix
from unicodedata import normalize
from zlib import crc32

import numpy as np

from alignkit.evaluation.repetition import UNSPACED

#: Each band leaves out every third, fourth or fifth word of the prompt. So three bands overlook any one typo, and
#: nearly always one of those three still sees the word in which the rows of a template differ.
LEFT_OUT_WORDS = [slice(start, None, step) for step in (3, 4, 5) for start in range(step)]
BANDS = len(LEFT_OUT_WORDS)
HASHES_A_BAND = 2
#: Earlier rows that a band remembers. More would make a common template quadratic.
BUCKET = 4
#: In a shorter word, one letter more or less usually makes another word.
SHORTEST_WORD_WITH_A_LOST_LETTER = 5

_FACTORS = np.random.RandomState(0).randint(1 << 62, size=BANDS * HASHES_A_BAND + 3).astype(np.uint64) * 2 + 1
_WORD = re.compile(f"[{UNSPACED}]|[^\\s{UNSPACED}]+")
_ENDING = re.compile(rb"[.,;:!?](?<![.,;:!?]{2})[.,;:!?]*+(?!\S)")  # a run is scanned once
_NUMBER = re.compile(r"\b\d+\b")
_APOSTROPHE_IN_A_WORD = re.compile(r"(?<=[^\W\d])['\u2019](?=[^\W\d])")
#: Marks that shape a sentence. Those that may belong to a number, a formula or code stay.
_PUNCTUATION = re.compile(
    r"""
      [.,:](?!\d)
    | (?<!\d)!(?![\w=(])                        # but not 5! or !=
    | '(?!\()                                   # but not f'(x)
    | (?<=[^\W\d]{2})[ ]?[-\u2013][ ]?(?=[^\W\d]{2})  # but not x-y or -5
    | [;?"\u00a1\u00ab\u00bb\u00bf\u2014\u2018-\u201f\u2026\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f]
    """,
    re.VERBOSE,
)
_WORD_OR_SYMBOL = re.compile(f"[^\\W{UNSPACED}]+|\\S")


def prompt_words(text: str) -> list[str]:
    """The words and symbols of a prompt, without its spacing and punctuation."""
    text = _APOSTROPHE_IN_A_WORD.sub("", normalize("NFC", text))
    return _WORD_OR_SYMBOL.findall(_PUNCTUATION.sub(" ", text))


def is_typo(one: str, other: str) -> bool:
    """Whether two neighbouring letters are swapped, or an inner letter is lost or added.

    Names and numbers have no typos. Neither does a replaced letter count: it makes "nitrite" of "nitrate".
    """
    if not (one.isalpha() and other.isalpha() and (one.islower() or other.islower())):
        return False
    shorter, longer = sorted((one.casefold(), other.casefold()), key=len)
    start = len(commonprefix([shorter, longer]))  # where they begin to differ
    if start == 0:
        return False
    if len(shorter) == len(longer):
        swapped = shorter[start : start + 2][::-1]
        return longer == shorter[:start] + swapped + shorter[start + 2 :]
    if len(longer) < SHORTEST_WORD_WITH_A_LOST_LETTER or start == len(shorter):
        return False
    return shorter == longer[:start] + longer[start + 1 :]


def triples(text: str) -> np.ndarray:
    """Hashes of a text's runs of three words. Letter case, spacing and punctuation at a word's end do not count."""
    folded = text.casefold()
    spaced = folded if folded.isascii() else " ".join(_WORD.findall(folded))
    words = _ENDING.sub(b"", spaced.encode()).split()
    hashes = np.fromiter(map(crc32, words + [b""] * (3 - len(words))), np.uint64)
    mixed: np.ndarray = hashes[:-2] * _FACTORS[-1] + hashes[1:-1] * _FACTORS[-2] + hashes[2:] * _FACTORS[-3]
    return mixed ^ (mixed >> np.uint64(29))


class NearDuplicates:
    """Remembers rows by their index. A row's texts are its prompt and then its completions."""

    def __init__(self, threshold: float, texts_of: Callable[[int], Sequence[str]]) -> None:
        self._threshold = threshold
        self._texts_of = texts_of
        self._buckets: dict[int, tuple[int, ...]] = {}

    def match(self, index: int, texts: Sequence[str], kind: int) -> int | None:
        """An earlier row of the same `kind` that is like this one. If there is none, this one is remembered."""
        prompt, *completions = texts
        words = prompt_words(prompt)
        keys = _band_keys(words, completions, kind)
        candidates = dict.fromkeys(row for key in keys for row in self._buckets.get(key, ()))
        for earlier in candidates:
            earlier_prompt, *earlier_completions = self._texts_of(earlier)
            if not self._ask_the_same(words, prompt_words(earlier_prompt)):
                continue
            if all(map(self._are_similar, completions, earlier_completions)):
                return earlier
        for key in keys:
            self._buckets[key] = (*self._buckets.get(key, ()), index)[-BUCKET:]
        return None

    def _ask_the_same(self, ours: Sequence[str], theirs: Sequence[str]) -> bool:
        if len(ours) != len(theirs):
            return False
        differences = [(a, b) for a, b in zip(ours, theirs, strict=True) if a != b and a.casefold() != b.casefold()]
        if not differences:
            return True
        return self._threshold < 1 and len(differences) == 1 and is_typo(*differences[0])

    def _are_similar(self, one: str, other: str) -> bool:
        ours = set(triples(one).tolist())
        theirs = set(triples(other).tolist())
        if len(ours & theirs) < self._threshold * len(ours | theirs):
            return False
        return _NUMBER.findall(one) == _NUMBER.findall(other)


def _band_keys(words: Sequence[str], completions: Sequence[str], kind: int) -> list[int]:
    """One key for each band. Near duplicates very probably have one in common."""
    minhashes = np.arange(BANDS, dtype=np.uint64)
    for completion in completions:
        least = (_FACTORS[:-3, None] * triples(completion)).min(1).reshape(HASHES_A_BAND, BANDS)
        minhashes = minhashes * _FACTORS[-1] + least[0] * _FACTORS[-2] + least[1]
    folded = [word.casefold() for word in words]
    without_typos = [word for word in folded if not word.isalpha()]
    common = hash((kind, len(completions), *without_typos))
    keys = []
    for left_out, minhash in zip(LEFT_OUT_WORDS, minhashes.tolist(), strict=True):
        kept = folded.copy()
        del kept[left_out]
        keys.append(hash((common, minhash, *kept)))
    return keys
