"""Elo ratings from votes between pairs of named models."""

import math
from collections.abc import Sequence

import numpy as np

from alignkit.evaluation.intervals import Estimate, Z

#: The first model, the second, and the first one's outcome: 1, 0, or 0.5 for a tie.
Vote = tuple[str, str, float]

#: Rating points for each unit of log-odds.
SCALE = 400 / math.log(10)
#: The mean of all ratings.
MEAN = 1000
#: Tied games imagined for each model, against all others alike, so that one that never lost has a finite rating.
PRIOR_GAMES = 0.5
MAX_NEWTON_STEPS = 200


def elo_ratings(votes: Sequence[Vote]) -> dict[str, Estimate]:
    """Each model's rating: the Bradley-Terry fit on Elo's scale, which does not depend on the votes' order.

    Intervals come from the likelihood's curvature, because a bootstrap would give three unanimous votes none.
    """
    names = sorted({vote[0] for vote in votes} | {vote[1] for vote in votes})
    index_of = {name: index for index, name in enumerate(names)}
    wins = np.zeros((len(names), len(names)))  # of the row's model against the column's
    for first, second, outcome in votes:
        wins[index_of[first], index_of[second]] += outcome
        wins[index_of[second], index_of[first]] += 1 - outcome
    prior_wins = (1 - np.eye(len(names))) * PRIOR_GAMES / (2 * (len(names) - 1))

    strengths, covariance = _fit_bradley_terry(wins + prior_wins)
    values = (MEAN + SCALE * strengths).tolist()
    radii = (Z * SCALE * np.sqrt(covariance.diagonal())).tolist()
    game_counts = (wins + wins.T).sum(1)

    ratings = {}
    for name, value, radius, games in zip(names, values, radii, game_counts, strict=True):
        ratings[name] = Estimate(value=value, low=value - radius, high=value + radius, count=round(games))
    return ratings


def _fit_bradley_terry(wins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Newton's method on `wins` [models, models]. Returns strengths in log-odds, of mean 0, and their covariance."""
    size = len(wins)
    games = wins + wins.T
    strengths = np.zeros(size)
    for _ in range(MAX_NEWTON_STEPS):
        # P(i beats j) = sigmoid(strength_i - strength_j)
        win_probability = 1 / (1 + np.exp(strengths - strengths[:, None]))
        gradient = (wins - games * win_probability).sum(1)
        variances = games * win_probability * (1 - win_probability)
        information = np.diag(variances.sum(1)) - variances
        # Only differences of strengths matter, so the matrix is singular. This is its pseudo-inverse.
        covariance = np.linalg.inv(information + 1 / size) - 1 / size
        step = covariance @ gradient
        largest_change = np.abs(step).max()
        strengths += step / max(largest_change, 1)
        if largest_change < 1e-6:
            break
    return strengths, covariance
