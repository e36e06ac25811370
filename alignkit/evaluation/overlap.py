"""BLEU, chrF and ROUGE, by sacrebleu and rouge-score, from 0 to 1."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from alignkit.core.errors import require
from alignkit.evaluation.repetition import UNSPACED

ROUGES = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}
#: Self-BLEU grows with the number of texts that each is compared with, so that number is fixed.
SELF_BLEU_PEERS = 100

_SENTENCE = {"bleu": BLEU(effective_order=True), "chrf": CHRF()}


def require_rouge() -> None:
    require("rouge_score", "metrics", "ROUGE")


def sentence_score(metric: str, text: str, references: Sequence[str]) -> float:
    """`bleu`, `chrf`, or the F-measure of one of `ROUGES` against the nearest reference."""
    text, references = _spaced(text), list(map(_spaced, references))
    if metric in ROUGES:
        return float(_rouge(metric).score_multi(map(_in_ascii, references), _in_ascii(text))[ROUGES[metric]].fmeasure)
    return float(_SENTENCE[metric].sentence_score(text, references).score) / 100


def bleu_counts(text: str, references: Sequence[str]) -> list[int]:
    """What corpus BLEU adds up over its rows."""
    score: Any = _SENTENCE["bleu"].sentence_score(_spaced(text), list(map(_spaced, references)))
    return [score.sys_len, score.ref_len, *score.counts, *score.totals]


def corpus_bleu(counts: np.ndarray) -> float:
    length, reference_length, *ngrams = map(round, counts.tolist())
    return float(BLEU.compute_bleu(ngrams[:4], ngrams[4:], length, reference_length, "exp").score) / 100


def self_bleu(texts: Sequence[str]) -> list[float]:
    """Each text against the next ones, in a circle."""
    peers = range(1, min(len(texts), SELF_BLEU_PEERS + 1))
    return [sentence_score("bleu", text, [texts[(i + k) % len(texts)] for k in peers]) for i, text in enumerate(texts)]


def pooled_bleu(references: Sequence[str]) -> Callable[[str], float]:
    """A text's BLEU against all these at once. Their n-grams are counted once."""
    metric = BLEU(effective_order=True, force=True, references=[[_spaced(text)] for text in references])
    return lambda text: float(metric.corpus_score([_spaced(text)], None).score) / 100


def _spaced(text: str) -> str:
    return re.sub(f"([{UNSPACED}])", r" \1 ", text)


def _in_ascii(text: str) -> str:
    """rouge-score discards all but a-z and digits, so a word of another script gets a stand-in."""
    return re.sub(r"[^\W\x00-\u024f\u1e00-\u1eff]+", lambda word: f" {word[0].lower().encode().hex()}0 ", text)


@cache
def _rouge(metric: str) -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # an extra

    return RougeScorer([ROUGES[metric]], use_stemmer=True)


def answer_scores(text: str, references: Sequence[str]) -> list[float]:
    """Equality, word F1 and containment, each against the best reference. Case, marks and articles do not count."""

    def words(text: str) -> list[str]:
        return [word for word in re.sub(r"[^\w\s]|_", "", text.lower()).split() if word not in ("a", "an", "the")]

    said, scores = words(text), []
    for wanted in map(words, references):
        f1 = 2 * (Counter(said) & Counter(wanted)).total() / max(len(said) + len(wanted), 1)
        scores.append([said == wanted, max(f1, said == wanted), f" {' '.join(wanted)} " in f" {' '.join(said)} "])
    return [float(max(column)) for column in zip(*scores, strict=True)]
