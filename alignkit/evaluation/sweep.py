"""The temperature sweep (Caccia et al., 2020): quality against diversity, as a curve for each model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from alignkit.decoding.sample import Sample
from alignkit.evaluation import overlap, quality
from alignkit.evaluation.candidates import ModelCandidate
from alignkit.evaluation.context import EvaluationContext


def sweep(system: ModelCandidate, temperatures: Sequence[float], bench: EvaluationContext) -> list[dict[str, Any]]:
    """A sampler keeps its other options. Any other decoder gives way to plain sampling."""
    assert system.decoder is not None
    limits = system.decoder.model_dump(include={"max_new_tokens", "stop_strings"})
    decoder = system.decoder.for_temperature_sweep() or Sample(**limits)
    bleu, points = overlap.pooled_bleu([text for case in bench.cases for text in case.references]), []
    for temperature in sorted(set(temperatures)):
        cooled = replace(system, decoder=decoder.model_copy(update={"temperature": temperature}))
        figures = {"pooled_bleu": bench.bootstrap.mean(bench.each(cooled, bleu)), **quality.self_bleu(cooled, bench)}
        points.append({"temperature": temperature, **{name: figure.estimate() for name, figure in figures.items()}})
    return points
