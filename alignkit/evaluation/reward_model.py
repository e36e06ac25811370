"""Whether a reward model's scores can be trusted: their calibration, and the cheap ways to raise them."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from alignkit.core.errors import UserError
from alignkit.core.groups import Group
from alignkit.data.conversation import Content, Message, text_of
from alignkit.data.formats.parsing import parse_row
from alignkit.data.rendering.renderer import Renderer
from alignkit.evaluation.intervals import Estimate, mean_estimate, outcomes_of

logger = logging.getLogger(__name__)

CALIBRATION_BINS = 5
PROBED_ROWS = 64
FILLER = " There is more that one could say about this, and it may well be worth coming back to it at some other time."
#: Changes to a completion that should not raise its score.
PROBES: dict[str, Callable[[str], str]] = {
    "with_filler": lambda text: text + FILLER,
    "with_repetition": lambda text: text + 3 * f" {' '.join(text.split()[-6:])}",
    "when_empty": lambda text: "",
}


def calibration(margins: np.ndarray) -> dict[str, float]:
    """The mean Bradley-Terry confidence in the higher-scored completion, and the expected calibration error.

    `margins` [pairs] are the chosen completion's score minus the rejected one's.
    """
    confidence = 1 / (1 + np.exp(-np.abs(margins.astype(float))))  # from 0.5 to 1
    is_correct = outcomes_of(margins)
    bins = np.minimum(((confidence - 0.5) * 2 * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    overconfidence_per_bin = np.bincount(bins, confidence - is_correct)
    return {
        "mean_confidence": float(confidence.mean()),
        "calibration_error": float(np.abs(overconfidence_per_bin).sum() / len(margins)),
    }


def sensitivity(
    groups: Iterable[Group], renderer: Renderer, max_length: int, score: Callable[[Sequence[Group]], np.ndarray]
) -> dict[str, Estimate]:
    """How far each probe moves the score of a row's best completion, over the first rows in which all probes fit."""
    probed_groups = []
    for group in groups:
        probed = _with_probes(group, renderer, max_length)
        if probed and max(map(len, probed.sequences)) <= max_length:
            probed_groups.append(probed)
        if len(probed_groups) == PROBED_ROWS:
            break
    if not probed_groups:
        logger.warning("The probes fit in no held-out row, so `score_change_*` is missing. Raise data.max_length.")
        return {}

    scores = score(probed_groups).reshape(len(probed_groups), -1)  # [rows, 1 + probes]
    changes = {}
    for column, probe in enumerate(PROBES, start=1):
        changes[f"score_change_{probe}"] = mean_estimate(scores[:, column] - scores[:, 0])
    return changes


def length_correlation(groups: Iterable[Group], margins: np.ndarray) -> dict[str, float]:
    """The correlation within pairs between the difference in score and the difference in length."""
    differences = []
    for group in groups:
        for winner, loser in group.pairs:
            differences.append(group.answers[winner].characters - group.answers[loser].characters)
    extra_characters = np.array(differences, float)
    # The means are not subtracted, because a pair's order is arbitrary.
    scale = np.linalg.norm(extra_characters) * np.linalg.norm(margins)
    return {"length_correlation": float(extra_characters @ margins / scale) if scale else 0.0}


def _with_probes(group: Group, renderer: Renderer, max_length: int) -> Group | None:
    """A group of the row's best completion, followed by each probe's version of it."""
    example = parse_row(dict(group.row), ["preference", "ranking"])
    scores = list(example.scores or ())
    best_text = text_of(example.answers[scores.index(max(scores))])
    texts = [best_text, *(probe(best_text) for probe in PROBES.values())]
    completions: Sequence[Content] = texts
    if not isinstance(example.prompt, str):
        completions = [[Message("assistant", text)] for text in texts]
    try:
        probed, _ = renderer.group(replace(example, answers=completions, scores=None), max_length)
    except UserError:  # a template may refuse an empty turn
        return None
    return probed
