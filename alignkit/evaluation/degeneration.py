"""Metrics of loops, repetition and length. A blank completion counts like any other."""

import numpy as np

from alignkit.evaluation import repetition
from alignkit.evaluation.candidates import Candidate, ModelCandidate, texts_by_index
from alignkit.evaluation.context import EvaluationContext, MetricValues


def loop_rate(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """The share of completions that end in a loop of tokens."""
    is_looping = context.per_text(candidate, lambda text: repetition.ends_in_loop(context.splitter(text)))
    return {"loop_rate": context.bootstrap.share(is_looping)}


def seq_rep(n: int, candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """The share of a completion's n-grams that occurred in it before, on tokens and on words."""
    on_tokens = context.per_text(candidate, lambda text: repetition.seq_rep(context.splitter(text), n))
    on_words = _seq_rep_on_words(n, candidate, context)
    return {f"seq_rep_{n}": context.bootstrap.mean(on_tokens), f"seq_rep_{n}_words": context.bootstrap.mean(on_words)}


def rep(candidate: ModelCandidate, context: EvaluationContext) -> MetricValues:
    """How often the likeliest next token of a reference repeats a recent one; `wrep` counts the wrong repeats."""
    totals = candidate.predictions
    return {
        "rep": context.bootstrap.ratio(totals.repeats, totals.token_count),
        "wrep": context.bootstrap.ratio(totals.wrong_repeats, totals.token_count),
    }


def distinct(n: int, candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """Distinct word n-grams divided by all word n-grams, pooled over the completions."""
    texts = texts_by_index(candidate)
    # Counting anew on a resample would take its repeated examples for repeated text, so each example keeps its share.
    shares = repetition.distinct_shares([text.split() for text in texts.values()], n)
    table = context.scatter(texts, shares)  # [examples, 2]
    return {f"distinct_{n}": context.bootstrap.of_totals(table, lambda totals: totals[0] / max(totals[1], 1))}


def diversity(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """The product of 1 - seq-rep-n on words, for n from 2 to 4."""

    def product(totals: np.ndarray) -> float:
        mean_seq_reps = totals[:-1] / totals[-1]
        return float(np.prod(1 - mean_seq_reps))

    seq_reps = [_seq_rep_on_words(n, candidate, context) for n in (2, 3, 4)]
    counts = np.ones(len(context.examples))
    return {"diversity": context.bootstrap.of_totals(np.column_stack([*seq_reps, counts]), product)}


def length(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """The mean number of tokens in a completion, and the share of completions that are blank."""
    lengths = context.per_text(candidate, lambda text: len(context.splitter(text)))
    is_blank = context.per_text(candidate, lambda text: not text.strip())
    return {"length": context.bootstrap.mean(lengths), "empty_rate": context.bootstrap.share(is_blank)}


def stop_rate(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """The share of completions that end before the token limit."""
    return {"stop_rate": context.bootstrap.share(np.array(candidate.finished, dtype=float))}


def _seq_rep_on_words(n: int, candidate: Candidate, context: EvaluationContext) -> np.ndarray:
    return context.per_text(candidate, lambda text: repetition.seq_rep(text.split(), n))
