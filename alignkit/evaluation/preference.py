"""Preference accuracy during training, from the margins that a method has computed."""

from collections.abc import Iterable

import numpy as np

from alignkit.core.groups import Group
from alignkit.evaluation.intervals import Estimate, win_rate


def preference_accuracy(groups: Iterable[Group], margins: np.ndarray) -> dict[str, Estimate]:
    """The share of `margins` [pairs] that are positive, and the accuracy of always choosing the longer completion."""
    cluster_of_prompt: dict[int, int] = {}
    clusters = []
    extra_characters = []
    for group in groups:
        for winner, loser in group.pairs:
            clusters.append(cluster_of_prompt.setdefault(group.prompt_key, len(cluster_of_prompt)))
            extra_characters.append(group.answers[winner].characters - group.answers[loser].characters)
    return {
        "preference_accuracy": win_rate(margins, np.array(clusters)),
        "longer_answer_accuracy": win_rate(np.array(extra_characters), np.array(clusters)),
    }
