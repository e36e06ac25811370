"""Whether a reward model's scores can be trusted: their calibration, and the cheap ways to raise them."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from alignkit.core.errors import UserError
from alignkit.core.groups import Group
from alignkit.data.conversation import Message, text_of
from alignkit.data.formats.parsing import parse_row
from alignkit.data.rendering.renderer import Renderer
from alignkit.evaluation.intervals import Estimate, mean_estimate

logger = logging.getLogger(__name__)

BINS = 5
PROBED_ROWS = 64
FILLER = " There is more that one could say about this, and it may well be worth coming back to it at some other time."
#: Changes to an answer that add nothing, or take away.
PROBES: dict[str, Callable[[str], str]] = {
    "with_filler": lambda text: text + FILLER,
    "with_repetition": lambda text: text + 3 * f" {' '.join(text.split()[-6:])}",
    "when_empty": lambda text: "",
}


def calibration(margins: np.ndarray) -> dict[str, float]:
    """Bradley-Terry's confidence in its own verdict, against how often that verdict is right."""
    confidence, right = 1 / (1 + np.exp(-np.abs(margins.astype(float)))), (np.sign(margins) + 1) / 2
    bins = np.minimum(((confidence - 0.5) * 2 * BINS).astype(int), BINS - 1)
    return {
        "mean_confidence": float(confidence.mean()),
        "calibration_error": float(np.abs(np.bincount(bins, confidence - right)).sum() / len(margins)),
    }


def sensitivity(
    groups: Iterable[Group], renderer: Renderer, max_length: int, score: Callable[[Sequence[Group]], np.ndarray]
) -> dict[str, Estimate]:
    """How far each probe moves the score of a row's best answer, over the first rows in which all probes fit."""
    probed = (_with_probes(group, renderer, max_length) for group in groups)
    fitting = list(islice((g for g in probed if g and max(map(len, g.sequences)) <= max_length), PROBED_ROWS))
    if not fitting:
        logger.warning(
            "No held-out row has room for the probes, so `score_change_*` is missing. Raise data.max_length."
        )
        return {}
    scores = score(fitting).reshape(len(fitting), -1)
    return {
        f"score_change_{name}": mean_estimate(scores[:, i] - scores[:, 0]) for i, name in enumerate(PROBES, start=1)
    }


def length_correlation(groups: Iterable[Group], margins: np.ndarray) -> dict[str, float]:
    """Within pairs: 1 if the score rises in step with the length, 0 if length does not matter."""
    extra = np.array([g.answers[i].characters - g.answers[j].characters for g in groups for i, j in g.pairs], float)
    scale = np.linalg.norm(extra) * np.linalg.norm(margins)  # about zero: a pair's order is arbitrary
    return {"length_correlation": float(extra @ margins / scale) if scale else 0.0}


def _with_probes(group: Group, renderer: Renderer, max_length: int) -> Group | None:
    example = parse_row(dict(group.row), ["preference", "ranking"])
    scores = list(example.scores or ())
    text = text_of(example.answers[scores.index(max(scores))])
    texts = [text, *(probe(text) for probe in PROBES.values())]
    answers = texts if isinstance(example.prompt, str) else [[Message("assistant", t)] for t in texts]
    try:
        return renderer.group(replace(example, answers=answers, scores=None), max_length)[0]
    except UserError:  # a template may refuse an empty turn
        return None
