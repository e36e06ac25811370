"""Word overlap between a text and its references, from 0 to 1: BLEU, chrF, ROUGE and SQuAD's scores."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from alignkit.core.errors import require
from alignkit.evaluation.repetition import UNSPACED

#: The ROUGE metrics, each with its name in rouge-score.
ROUGES = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}
#: Self-BLEU grows with the number of texts that each is compared with, so that number is fixed.
SELF_BLEU_PEERS = 100

_SENTENCE_METRICS = {"bleu": BLEU(effective_order=True), "chrf": CHRF()}
_NON_LATIN_WORD = re.compile(r"[^\W\x00-\u024f\u1e00-\u1eff]+")
_ARTICLES = ("a", "an", "the")


def require_rouge() -> None:
    """Raise with the install command if rouge-score is missing."""
    require("rouge_score", "metrics", "ROUGE")


def sentence_score(metric: str, text: str, references: Sequence[str]) -> float:
    """One text's `bleu` or `chrf`, or the F-measure of one of `ROUGES` against its closest reference."""
    text = _spaced(text)
    references = [_spaced(reference) for reference in references]
    if metric in ROUGES:
        scores = _rouge_scorer(metric).score_multi(map(_in_ascii, references), _in_ascii(text))
        return float(scores[ROUGES[metric]].fmeasure)
    return float(_SENTENCE_METRICS[metric].sentence_score(text, references).score) / 100


def bleu_counts(text: str, references: Sequence[str]) -> list[int]:
    """What corpus BLEU sums over its texts: two lengths, then the matching and the total n-grams of four orders."""
    spaced_references = [_spaced(reference) for reference in references]
    score: Any = _SENTENCE_METRICS["bleu"].sentence_score(_spaced(text), spaced_references)
    return [score.sys_len, score.ref_len, *score.counts, *score.totals]


def corpus_bleu(counts: np.ndarray) -> float:
    """Corpus BLEU from the sum of the texts' `bleu_counts`."""
    length, reference_length, *ngram_counts = map(round, counts.tolist())
    matching = ngram_counts[:4]
    total = ngram_counts[4:]
    return float(BLEU.compute_bleu(matching, total, length, reference_length, "exp").score) / 100


def self_bleu(texts: Sequence[str]) -> list[float]:
    """Each text's BLEU against the texts that follow it, wrapping around at the end."""
    peer_count = min(len(texts) - 1, SELF_BLEU_PEERS)
    scores = []
    for index, text in enumerate(texts):
        peers = [texts[(index + offset) % len(texts)] for offset in range(1, peer_count + 1)]
        scores.append(sentence_score("bleu", text, peers))
    return scores


def pooled_bleu(references: Sequence[str]) -> Callable[[str], float]:
    """A function that gives a text's BLEU against all the references at once. It counts their n-grams only once."""
    metric = BLEU(effective_order=True, force=True, references=[[_spaced(text)] for text in references])
    return lambda text: float(metric.corpus_score([_spaced(text)], None).score) / 100


def squad_scores(text: str, references: Sequence[str]) -> tuple[float, float, float]:
    """Exact match, word F1, and whether the text contains the reference, each for the reference that suits it best.

    Letter case, punctuation and articles do not count.
    """
    words = _normalised_words(text)
    is_equal = False
    best_f1 = 0.0
    contains_reference = False
    for reference in references:
        reference_words = _normalised_words(reference)
        if words == reference_words:
            is_equal = True
            best_f1 = 1.0
        else:
            shared = (Counter(words) & Counter(reference_words)).total()
            best_f1 = max(best_f1, 2 * shared / (len(words) + len(reference_words)))
        if f" {' '.join(reference_words)} " in f" {' '.join(words)} ":
            contains_reference = True
    return float(is_equal), best_f1, float(contains_reference)


def _normalised_words(text: str) -> list[str]:
    without_punctuation = re.sub(r"[^\w\s]|_", "", text.lower())
    return [word for word in without_punctuation.split() if word not in _ARTICLES]


def _spaced(text: str) -> str:
    """Make a word of each character of the scripts that are written without spaces."""
    return re.sub(f"([{UNSPACED}])", r" \1 ", text)


def _in_ascii(text: str) -> str:
    """rouge-score discards all but a-z and digits, so a word of another script gets a stand-in."""
    return _NON_LATIN_WORD.sub(lambda word: f" {word[0].lower().encode().hex()}0 ", text)


@cache
def _rouge_scorer(metric: str) -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # it comes with the `metrics` extra

    return RougeScorer([ROUGES[metric]], use_stemmer=True)
