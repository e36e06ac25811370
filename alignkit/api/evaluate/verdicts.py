"""The verdict on each candidate of `alignkit eval`, beside the first."""

from typing import Any

from alignkit.evaluation import warning_signs
from alignkit.evaluation.candidates import Candidate, ModelCandidate, has_completions
from alignkit.evaluation.context import EvaluationContext, MetricValues
from alignkit.evaluation.metrics import measure
from alignkit.evaluation.verdict import HEALTH_METRICS, ReferenceLengths, compare


def health_values(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """The metrics that a verdict always has if there are completions, whichever metrics were asked for."""
    if candidate.is_references or not has_completions(candidate):
        return {}
    return measure(candidate, HEALTH_METRICS, context)


def verdict_on(
    candidate: Candidate,
    values: MetricValues,
    baseline: Candidate,
    baseline_values: MetricValues,
    context: EvaluationContext,
) -> dict[str, Any]:
    """The `verdict` and the `warnings` of a candidate's record in `eval.json`."""
    if _vocabulary_size(candidate) != _vocabulary_size(baseline):
        baseline_values = {name: value for name, value in baseline_values.items() if name != "perplexity"}
    token_limit = None
    if isinstance(candidate, ModelCandidate) and candidate.decoder:
        token_limit = candidate.decoder.max_new_tokens
    lengths = [len(context.splitter(example.references[0])) for example in context.examples if example.references]
    references = ReferenceLengths.of(lengths, token_limit)

    changes = compare(baseline_values, values, context.bootstrap.prompt_count, references)
    has_pairs = any(example.preference for example in context.examples)
    estimates = {name: value.estimate() for name, value in values.items()}
    warnings = [
        *warning_signs.warnings_about_changes(changes, references, has_pairs),
        *warning_signs.warnings_about_accuracy(estimates),
    ]
    return {"verdict": {"changes": changes}, "warnings": warnings}


def _vocabulary_size(candidate: Candidate) -> int | None:
    """It leaves out added tokens, which do not change how other text is split."""
    return candidate.renderer.tokenizer.vocab_size if isinstance(candidate, ModelCandidate) else None
