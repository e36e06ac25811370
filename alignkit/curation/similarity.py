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
HASHES_PER_BAND = 2
#: Earlier rows that a band remembers. More would make a common template quadratic.
BUCKET_SIZE = 4
#: In a shorter word, one letter more or less usually makes another word.
SHORTEST_WORD_WITH_A_LOST_LETTER = 5

#: Random odd numbers. Multiplying by one, modulo 2**64, is a hash function.
_FACTORS = np.random.RandomState(0).randint(1 << 62, size=BANDS * HASHES_PER_BAND + 3).astype(np.uint64) * 2 + 1
_MINHASH_FACTORS = _FACTORS[:-3, None]
#: These combine up to three hashes into one.
_MIX = _FACTORS[:-4:-1]
#: In a script without spaces, each character counts as a word.
_WORD = re.compile(f"[{UNSPACED}]|[^\\s{UNSPACED}]+")
_WORD_ENDING = re.compile(rb"[.,;:!?](?<![.,;:!?]{2})[.,;:!?]*+(?!\S)")  # a run is scanned once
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
    are_words = one.isalpha() and other.isalpha()
    is_name = not one.islower() and not other.islower()
    if not are_words or is_name:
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
    words = _WORD_ENDING.sub(b"", spaced.encode()).split()
    while len(words) < 3:
        words.append(b"")
    hashes = np.fromiter(map(crc32, words), np.uint64)
    mixed: np.ndarray = hashes[:-2] * _MIX[0] + hashes[1:-1] * _MIX[1] + hashes[2:] * _MIX[2]
    return mixed ^ (mixed >> np.uint64(29))


class NearDuplicates:
    """Finds the near duplicates among rows that are given one by one.

    It remembers rows by their index. `texts_of` gives an earlier row's texts: its prompt and then its completions.
    """

    def __init__(self, threshold: float, texts_of: Callable[[int], Sequence[str]]) -> None:
        self._threshold = threshold
        self._texts_of = texts_of
        self._buckets: dict[int, tuple[int, ...]] = {}

    def match(self, index: int, texts: Sequence[str], category: int) -> int | None:
        """An earlier row of the same `category` that is like this one. If there is none, this one is remembered."""
        prompt, *completions = texts
        words = prompt_words(prompt)
        keys = _band_keys(words, completions, category)
        candidates: list[int] = []
        for key in keys:
            candidates += self._buckets.get(key, ())
        for earlier in dict.fromkeys(candidates):
            earlier_prompt, *earlier_completions = self._texts_of(earlier)
            if not self._ask_the_same(words, prompt_words(earlier_prompt)):
                continue
            if all(map(self._are_similar, completions, earlier_completions)):
                return earlier
        for key in keys:
            bucket = (*self._buckets.get(key, ()), index)
            self._buckets[key] = bucket[-BUCKET_SIZE:]
        return None

    def _ask_the_same(self, ours: Sequence[str], theirs: Sequence[str]) -> bool:
        if len(ours) != len(theirs):
            return False
        differences = []
        for word, other_word in zip(ours, theirs, strict=True):
            if word != other_word and word.casefold() != other_word.casefold():
                differences.append((word, other_word))
        if not differences:
            return True
        allows_a_typo = self._threshold < 1
        return allows_a_typo and len(differences) == 1 and is_typo(*differences[0])

    def _are_similar(self, one: str, other: str) -> bool:
        ours = set(triples(one).tolist())
        theirs = set(triples(other).tolist())
        # Jaccard similarity = |ours & theirs| / |ours | theirs|
        if len(ours & theirs) < self._threshold * len(ours | theirs):
            return False
        return _NUMBER.findall(one) == _NUMBER.findall(other)


def _band_keys(words: Sequence[str], completions: Sequence[str], category: int) -> list[int]:
    """One key for each band. Near duplicates very probably have one in common."""
    minhashes = np.arange(BANDS, dtype=np.uint64)
    for completion in completions:
        hashed = _MINHASH_FACTORS * triples(completion)  # [hash functions, triples]
        minima = hashed.min(axis=1).reshape(HASHES_PER_BAND, BANDS)
        minhashes = minhashes * _MIX[0] + minima[0] * _MIX[1] + minima[1]
    folded = [word.casefold() for word in words]
    numbers_and_symbols = [word for word in folded if not word.isalpha()]  # these have no typos
    common = hash((category, len(completions), *numbers_and_symbols))
    keys = []
    for left_out, minhash in zip(LEFT_OUT_WORDS, minhashes.tolist(), strict=True):
        kept = folded.copy()
        del kept[left_out]
        keys.append(hash((common, minhash, *kept)))
    return keys
