"""Metrics of loops, repetition and length. An empty answer counts like any other."""

import numpy as np

from alignkit.evaluation import repetition
from alignkit.evaluation.candidates import Candidate, ModelCandidate
from alignkit.evaluation.context import EvaluationContext, MetricValues, answered


def loop_rate(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """The share of answers that end in a loop of tokens."""
    looping = bench.each(system, lambda text: repetition.ends_in_loop(bench.split(text)))
    return {"loop_rate": bench.bootstrap.share(looping)}


def seq_rep(n: int, system: Candidate, bench: EvaluationContext) -> MetricValues:
    """The share of an answer's n-grams that occurred in it before, on tokens and on words."""
    on_tokens = bench.each(system, lambda text: repetition.seq_rep(bench.split(text), n))
    on_words = bench.each(system, lambda text: repetition.seq_rep(text.split(), n))
    return {f"seq_rep_{n}": bench.bootstrap.mean(on_tokens), f"seq_rep_{n}_words": bench.bootstrap.mean(on_words)}


def rep(system: ModelCandidate, bench: EvaluationContext) -> MetricValues:
    """How often the likeliest next token of a reference repeats a recent one; as `wrep`, wrongly."""
    sums = system.predictions
    return {name: bench.bootstrap.ratio(sums[name], sums["tokens"]) for name in ("rep", "wrep")}


def distinct(n: int, system: Candidate, bench: EvaluationContext) -> MetricValues:
    """Distinct n-grams of words over all n-grams, pooled over the answers."""
    # Counting anew on a resample would take its repeated rows for repeated text, so each row keeps its share.
    texts = answered(system)
    table = bench.spread(list(texts), repetition.distinct_shares([text.split() for text in texts.values()], n))
    return {f"distinct_{n}": bench.bootstrap.of_totals(table, lambda totals: totals[0] / max(totals[1], 1))}


def diversity(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """The product of 1 - seq-rep-n on words, for n from 2 to 4."""
    columns = [bench.each(system, lambda text: repetition.seq_rep(text.split(), n)) for n in (2, 3, 4)]  # noqa: B023
    table = np.column_stack([*columns, np.ones(len(bench.cases))])
    return {"diversity": bench.bootstrap.of_totals(table, lambda totals: np.prod(1 - totals[:3] / totals[3]))}


def length(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """An answer's tokens, and the share of answers that are blank."""
    return {
        "length": bench.bootstrap.mean(bench.each(system, lambda text: len(bench.split(text)))),
        "empty_rate": bench.bootstrap.share(bench.each(system, lambda text: not text.strip())),
    }


def stop_rate(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """The share of answers that end by themselves, and not at the limit."""
    return {"stop_rate": bench.bootstrap.share(np.array(system.finished, dtype=float))}
