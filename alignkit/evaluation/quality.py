"""Metrics of how close a candidate comes to human text."""

import numpy as np

from alignkit.evaluation import degeneration, overlap
from alignkit.evaluation.bootstrap import RESAMPLES, MetricValue
from alignkit.evaluation.candidates import Candidate, ModelCandidate, texts_by_index
from alignkit.evaluation.context import EvaluationContext, MetricValues
from alignkit.evaluation.mauve_score import mauve_score

#: MAUVE uses only this many of the resamples, since each takes a clustering.
MAUVE_RESAMPLES = 40


def perplexity(candidate: ModelCandidate, context: EvaluationContext) -> MetricValues:
    """The per-token perplexity of the references, which compares only between models with the same tokenizer."""
    totals = candidate.predictions
    table = np.column_stack([totals.nll, totals.token_count])
    return {"perplexity": context.bootstrap.of_totals(table, perplexity_of_totals)}


def sample_perplexity(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """The perplexity of the completions under `fluency_model`.

    Loops score well on it, so `diversity` and `distinct_2` come with it.
    """
    texts = texts_by_index(candidate)
    totals = context.fluency_model([(context.examples[index], text) for index, text in texts.items()])
    value = context.bootstrap.of_totals(context.scatter(texts, totals), perplexity_of_totals)
    return {
        "sample_perplexity": value,
        **degeneration.diversity(candidate, context),
        **degeneration.distinct(2, candidate, context),
    }


def token_accuracy(candidate: ModelCandidate, context: EvaluationContext) -> MetricValues:
    """How often the likeliest next token is the reference's."""
    totals = candidate.predictions
    return {"token_accuracy": context.bootstrap.ratio(totals.correct, totals.token_count)}


def coherence(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """The cosine similarity between the embeddings of prompt and completion.

    A blank completion counts as 0. Loops score well on it.
    """
    texts = texts_by_index(candidate)
    prompt_embeddings = context.sentence_embedder([context.examples[index].prompt_text for index in texts])
    completion_embeddings = context.sentence_embedder(list(texts.values()))
    cosines = (prompt_embeddings * completion_embeddings).sum(1)
    is_blank = [not text.strip() for text in texts.values()]
    cosines[is_blank] = 0
    return {"coherence": context.bootstrap.mean(context.scatter(texts, cosines))}


def mauve(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """How alike the completions and the references are as distributions (Pillutla et al., 2021)."""
    texts = texts_by_index(candidate)
    indices = [index for index, example in enumerate(context.examples) if example.references]
    human_texts = []
    generated_texts = []
    for index in indices:
        example = context.examples[index]
        prefix = example.prompt if isinstance(example.prompt, str) else ""
        human_texts.append(prefix + example.references[0])
        generated_texts.append(prefix + texts[index])
    human = context.mauve_embedder(human_texts)
    generated = context.mauve_embedder(generated_texts)
    value = mauve_score(human, generated)

    resampled = np.empty(MAUVE_RESAMPLES)
    for resample, weights in enumerate(context.bootstrap.weights[:MAUVE_RESAMPLES]):
        drawn = np.repeat(np.arange(len(indices)), weights[indices])
        resampled[resample] = mauve_score(human[drawn], generated[drawn])
    # Repeated examples make clusters of their own, which lowers MAUVE. So only the resamples' spread is used.
    replicates = np.full(RESAMPLES, np.nan)
    replicates[:MAUVE_RESAMPLES] = (resampled - resampled.mean() + value).clip(0, 1)
    return {"mauve": MetricValue(value, replicates, len(indices))}


def bleu(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """sacrebleu's corpus BLEU against the references, from 0 to 1."""
    texts = _texts_with_references(candidate, context)
    counts = [overlap.bleu_counts(text, context.references[index]) for index, text in texts.items()]
    return {"bleu": context.bootstrap.of_totals(context.scatter(texts, counts), overlap.corpus_bleu)}


def self_bleu(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """Each completion's BLEU against 100 of the others; lower is more diverse."""
    texts = texts_by_index(candidate)
    if len(texts) < 2:
        return {}
    scores = overlap.self_bleu(list(texts.values()))
    return {"self_bleu": context.bootstrap.mean(context.scatter(texts, scores))}


def rouge(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """The F-measures of ROUGE-1, ROUGE-2 and ROUGE-L against the closest reference, with stemming."""
    texts = _texts_with_references(candidate, context)
    values = {}
    for name in overlap.ROUGES:
        scores = [overlap.sentence_score(name, text, context.references[index]) for index, text in texts.items()]
        values[name] = context.bootstrap.mean(context.scatter(texts, scores))
    return values


def exact_match(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """SQuAD's exact match with any reference; with `word_f1`, and `contains_answer` for whole sentences."""
    texts = _texts_with_references(candidate, context)
    scores = [overlap.squad_scores(text, context.references[index]) for index, text in texts.items()]
    is_equal, word_f1, contains_reference = context.scatter(texts, scores).T
    return {
        "exact_match": context.bootstrap.share(is_equal),
        "word_f1": context.bootstrap.mean(word_f1),
        "contains_answer": context.bootstrap.share(contains_reference),
    }


def coverage(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """The share of its row's `constraints` that a completion meets; `all_met` counts those that meet them all."""
    shares = np.full(len(context.examples), np.nan)
    for index, text in texts_by_index(candidate).items():
        constraints = context.examples[index].constraints
        if constraints:
            shares[index] = np.mean(constraints.met(text))
    all_met = np.floor(shares)  # unlike a comparison with 1, this keeps NaN
    return {"coverage": context.bootstrap.mean(shares), "all_met": context.bootstrap.share(all_met)}


def perplexity_of_totals(totals: np.ndarray) -> float:
    """The perplexity, from a summed negative log-likelihood and the number of its tokens."""
    nll, token_count = totals
    return float(np.exp(nll / token_count))


def _texts_with_references(candidate: Candidate, context: EvaluationContext) -> dict[int, str]:
    return {index: text for index, text in texts_by_index(candidate).items() if context.references[index]}
