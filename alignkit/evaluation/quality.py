"""Metrics of how near a system comes to human text."""

from functools import partial
from itertools import islice
from unittest.mock import patch

import numpy as np

from alignkit.evaluation import degeneration, overlap
from alignkit.evaluation.bootstrap import RESAMPLES, MetricValue
from alignkit.evaluation.candidates import Candidate, ModelCandidate
from alignkit.evaluation.context import EvaluationContext, MetricValues, answered

#: Each takes a clustering.
MAUVE_RESAMPLES = 40


def perplexity(system: ModelCandidate, bench: EvaluationContext) -> MetricValues:
    """Of the references, a token. It compares only models with one tokenizer."""
    table = np.column_stack([system.predictions["nll"], system.predictions["tokens"]])
    return {"perplexity": bench.bootstrap.of_totals(table, perplexity_of_totals)}


def sample_perplexity(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """Of the answers under `fluency_model`. Loops score well on it, so `diversity` and `distinct_2` come with it."""
    texts = answered(system)
    table = bench.spread(list(texts), bench.reader([(bench.cases[place], text) for place, text in texts.items()]))
    figures = {"sample_perplexity": bench.bootstrap.of_totals(table, perplexity_of_totals)}
    return figures | degeneration.diversity(system, bench) | degeneration.distinct(2, system, bench)


def token_accuracy(system: ModelCandidate, bench: EvaluationContext) -> MetricValues:
    """How often the likeliest next token is the reference's."""
    return {"token_accuracy": bench.bootstrap.ratio(system.predictions["right"], system.predictions["tokens"])}


def coherence(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """The cosine between the embeddings of prompt and answer; 0 for a blank answer. Loops score well on it."""
    texts = answered(system)
    prompts = bench.sentence_embedder([bench.cases[place].prompt_text for place in texts])
    cosines = (prompts * bench.sentence_embedder(list(texts.values()))).sum(1)
    values = cosines * [bool(text.strip()) for text in texts.values()]
    return {"coherence": bench.bootstrap.mean(bench.spread(list(texts), values))}


def mauve(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """How alike the answers and the references are as distributions (Pillutla et al., 2021)."""
    cases = {place: case for place, case in enumerate(bench.cases) if case.references}
    leads = [case.asked.prompt if isinstance(case.asked.prompt, str) else "" for case in cases.values()]
    texts = answered(system)
    human, written = (
        bench.mauve_embedder([lead + text for lead, text in zip(leads, side, strict=True)])
        for side in ([case.references[0] for case in cases.values()], [texts[place] for place in cases])
    )
    value = _mauve(human, written)
    draws = (np.repeat(np.arange(len(cases)), weights[list(cases)]) for weights in bench.bootstrap.weights)
    again = np.array([_mauve(human[rows], written[rows]) for rows in islice(draws, MAUVE_RESAMPLES)])
    # Repeated rows make clusters of their own, which lowers MAUVE. So only the resamples' spread is used.
    replicates = np.pad((again - again.mean() + value).clip(0, 1), (0, RESAMPLES - len(again)), constant_values=np.nan)
    return {"mauve": MetricValue(value, replicates, len(cases))}


def bleu(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """sacrebleu's corpus BLEU against the references, from 0 to 1."""
    texts = {place: text for place, text in answered(system).items() if bench.references[place]}
    counts = [overlap.bleu_counts(text, bench.references[place]) for place, text in texts.items()]
    return {"bleu": bench.bootstrap.of_totals(bench.spread(list(texts), counts), overlap.corpus_bleu)}


def self_bleu(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """Each answer's BLEU against 100 of the others. Lower is more diverse."""
    texts = answered(system)
    if len(texts) < 2:
        return {}
    return {"self_bleu": bench.bootstrap.mean(bench.spread(list(texts), overlap.self_bleu(list(texts.values()))))}


def rouge(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """ROUGE-1, -2 and -L against the nearest reference: F-measures, with stemming."""
    texts = {place: text for place, text in answered(system).items() if bench.references[place]}
    figures = {}
    for name in overlap.ROUGES:
        scores = [overlap.sentence_score(name, text, bench.references[place]) for place, text in texts.items()]
        figures[name] = bench.bootstrap.mean(bench.spread(list(texts), scores))
    return figures


def exact_match(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """SQuAD's, against any reference; with `word_f1`, and `contains_answer` for answers in whole sentences."""
    texts = {place: text for place, text in answered(system).items() if bench.references[place]}
    scores = bench.spread(
        list(texts), [overlap.answer_scores(t, bench.references[place]) for place, t in texts.items()]
    )
    share, mean = bench.bootstrap.share, bench.bootstrap.mean
    return {"exact_match": share(scores[:, 0]), "word_f1": mean(scores[:, 1]), "contains_answer": share(scores[:, 2])}


def coverage(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """The share of its row's `constraints` that an answer meets; and `all_met`, of answers that meet them all."""
    texts = answered(system).items()
    met = {place: own.met(text) for place, text in texts if (own := bench.cases[place].constraints)}
    shares = bench.spread(list(met), [np.mean(own) for own in met.values()])
    return {"coverage": bench.bootstrap.mean(shares), "all_met": bench.bootstrap.share(np.floor(shares))}


def perplexity_of_totals(totals: np.ndarray) -> float:
    """`totals` are a summed negative log-likelihood and the number of its tokens."""
    return float(np.exp(totals[0] / totals[1]))


def _mauve(human: np.ndarray, written: np.ndarray) -> float:
    import faiss  # both come with an extra
    from mauve import compute_mauve

    # MAUVE has 20 texts a cluster by design. Faiss wants 39, and would print a warning at every resample.
    with patch.object(faiss, "Kmeans", partial(faiss.Kmeans, min_points_per_centroid=1)):
        return float(compute_mauve(human, written).mauve)
