"""Measures of how much a sequence of tokens or words repeats itself."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import fmean

#: Tokens or words.
Items = Sequence[Hashable]

#: Pairs of (repeats, tokens): a text ends in a loop if its end repeats a phrase that often, over that many tokens.
LOOPS = ((3, 12), (2, 32))
#: rep and wrep are averaged over these numbers of preceding tokens, as in Welleck et al. (2020).
WINDOWS = (16, 32, 128, 512)

#: Scripts that put no spaces between words: kana and Han.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_LETTER = rf"[^\W{UNSPACED}]"
#: Stands for a token where there is no tokenizer: a word, or else any character but a single space. A run too long
#: to be a word falls into its characters, so that a loop of digits shows.
PIECE = re.compile(rf"(?<!{_LETTER}){_LETTER}{{1,20}}(?!{_LETTER})|[^ ]| (?= )")


def ngrams(items: Items, n: int) -> list[tuple[Hashable, ...]]:
    """All runs of n consecutive items, in order."""
    return [tuple(items[start : start + n]) for start in range(len(items) - n + 1)]


def seq_rep(items: Items, n: int = 4) -> float:
    """The share of a sequence's n-grams that occurred in it before (Welleck et al., 2020)."""
    all_ngrams = ngrams(items, n)
    if not all_ngrams:
        return 0.0
    return 1 - len(set(all_ngrams)) / len(all_ngrams)


def in_repeated_ngrams(items: Items, n: int) -> list[bool]:
    """Whether each item lies in an n-gram that has occurred before."""
    is_repeated = [False] * len(items)
    seen = set()
    for start, ngram in enumerate(ngrams(items, n)):
        if ngram in seen:
            is_repeated[start : start + n] = [True] * n
        seen.add(ngram)
    return is_repeated


def ends_in_loop(items: Items) -> bool:
    """Whether the sequence ends in a phrase that is repeated as one of `LOOPS` says."""
    for period in range(1, len(items) // 2 + 1):
        span = period  # grows to the length of the longest ending that has this period
        while span < len(items) and items[-span - 1] == items[-span - 1 + period]:
            span += 1
        if any(span >= max(repeats * period, min_span) for repeats, min_span in LOOPS):
            return True
    return False


def distinct_shares(texts: Sequence[Items], n: int) -> list[tuple[float, int]]:
    """For each text, its share of all texts' distinct n-grams, and its number of n-grams.

    Each of an n-gram's k occurrences counts 1/k, so the shares add up to the number of distinct n-grams.
    """
    ngrams_by_text = [ngrams(text, n) for text in texts]
    occurrences: Counter[tuple[Hashable, ...]] = Counter()
    for text_ngrams in ngrams_by_text:
        occurrences.update(text_ngrams)
    shares = []
    for text_ngrams in ngrams_by_text:
        share = sum(1 / occurrences[ngram] for ngram in text_ngrams)
        shares.append((share, len(text_ngrams)))
    return shares


def repeated_predictions(sequence: Items, predictions: dict[int, Hashable]) -> tuple[float, float]:
    """How many predicted tokens repeat a recent token of the sequence, and how many of those are also wrong.

    `predictions` are by position. Both counts are averaged over `WINDOWS`.
    """
    last_position: dict[Hashable, int] = {}
    repeats = 0.0
    wrong_repeats = 0.0
    for position, token in enumerate(sequence):
        if position in predictions and predictions[position] in last_position:
            predicted = predictions[position]
            distance = position - last_position[predicted]
            share_of_windows = fmean(distance <= window for window in WINDOWS)
            repeats += share_of_windows
            if predicted != token:
                wrong_repeats += share_of_windows
        last_position[token] = position
    return repeats, wrong_repeats
