"""The metric `perplexity_bound`, for diffusion models that have a bound on their likelihood."""

from random import Random

import numpy as np
import torch

from alignkit.core.batch import Batch
from alignkit.core.hashing import derive_seed
from alignkit.core.terms import rows, tokens
from alignkit.data.formats.parsing import last_turn_of
from alignkit.evaluation.candidates import Candidate, ModelCandidate
from alignkit.evaluation.context import EvaluationContext, MetricValues
from alignkit.evaluation.metrics import AppliesTo, Metric
from alignkit.evaluation.quality import perplexity_of_totals
from alignkit.research.diffusion.kind import DiffusionModel

#: How often each reference is noised.
DRAWS = 8


def perplexity_bound(candidate: ModelCandidate, context: EvaluationContext) -> MetricValues:
    """An upper bound on a diffusion model's `perplexity`, from 8 noisings of each reference."""
    return {"perplexity_bound": context.bootstrap.of_totals(_bounds(candidate), perplexity_of_totals)}


def _bounds(candidate: ModelCandidate) -> np.ndarray:
    """The bound on each reference's negative log-likelihood, and its number of tokens. [examples, 2]"""
    assert isinstance(candidate.kind, DiffusionModel) and candidate.decoding_context is not None
    process = candidate.kind.config.process
    length = candidate.kind.config.length
    stop_tokens = candidate.decoding_context.stop_tokens
    # A reference that was cut sooner than in training would be filled with a token that does not end it.
    last_turns = [last_turn_of(example.gold) if example.gold else None for example in candidate.examples]
    indices, batch = candidate.batch_of(last_turns, length)
    filled = Batch([process.filled(group, length, stop_tokens) for group in batch.groups])

    totals = torch.zeros(len(batch))
    for draw in range(DRAWS):
        seeds = [derive_seed(candidate.seed, index, draw) for index in indices]
        # Each draw takes its time from its own slice of [0, 1], which lowers the variance.
        times = torch.tensor([(draw + Random(seed).random()) / DRAWS for seed in seeds], dtype=torch.float64)
        noised = filled.attach(rows, seed=torch.tensor(seeds), time=times)
        with candidate.running() as runner:
            totals += filled.sum(runner.compute(noised, process.bound, per=tokens)) / DRAWS

    token_counts = [len(process.filled(group, 0, stop_tokens).answers[0].tokens) for group in batch.groups]
    table = np.full((len(candidate.examples), 2), np.nan)
    table[indices] = np.column_stack([totals, token_counts])
    return table


def _has_bound(candidate: Candidate) -> bool:
    if not isinstance(candidate, ModelCandidate) or not isinstance(candidate.kind, DiffusionModel):
        return False
    return candidate.kind.config.process.has_bound


PERPLEXITY_BOUND = Metric(
    perplexity_bound, AppliesTo("a model of categorical diffusion", _has_bound), needs="references"
)
