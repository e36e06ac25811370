"""Metrics of what a system prefers, and of how it is judged."""

from dataclasses import replace

import numpy as np

from alignkit.evaluation.bootstrap import MetricValue
from alignkit.evaluation.candidates import Candidate, ModelCandidate
from alignkit.evaluation.context import EvaluationContext, MetricValues, answered_turns
from alignkit.evaluation.judges import length_controlled


def preference_accuracy(system: ModelCandidate, bench: EvaluationContext) -> MetricValues:
    """The share of held-out pairs ranked right, a tie counting half, beside the longer-answer baseline."""
    places, batch = system.compared
    owners = np.array(places, dtype=int)[batch.owners[batch.winners].numpy()]

    def accuracy(values: np.ndarray) -> MetricValue:
        wins = (np.sign(values[batch.winners.numpy()] - values[batch.losers.numpy()]) + 1) / 2
        totals = (np.bincount(owners, weights, len(bench.cases)) for weights in (wins, np.ones(len(wins))))
        return replace(bench.bootstrap.share(*totals), count=len(wins))

    scores = system.scores(batch)
    if system.start is None:  # a reward model
        figures = {"preference_accuracy": accuracy(scores)}
    else:
        gain = scores - (scores if system.start is system else system.start.scores(batch))
        figures = {"preference_accuracy": accuracy(gain), "likelihood_accuracy": accuracy(scores)}
    return figures | {"longer_answer_accuracy": accuracy(np.array([answer.characters for answer in batch.answers]))}


def reward(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """The mean reward of an answer."""
    turns = answered_turns(system)
    scores = bench.reward.scores([(bench.cases[place], turn) for place, turn in turns.items()])
    return {"reward": bench.bootstrap.mean(bench.spread(list(turns), scores))}


def kl(system: ModelCandidate, bench: EvaluationContext) -> MetricValues:
    """The KL divergence from the starting model, in nats an answer, on the model's own samples."""
    return {"kl": bench.bootstrap.mean(np.zeros(len(bench.cases)) if system.start is system else system.kl())}


def win_rate(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """Wins under the `judge` against the first system, a tie counting half; also at equal length."""
    theirs = answered_turns(bench.opponent)
    matches = {place: (bench.cases[place], turn, theirs[place]) for place, turn in answered_turns(system).items()}
    results = bench.spread(list(matches), [0.5] * len(matches))
    if differing := {place: match for place, match in matches.items() if match[1] != match[2]}:
        results[list(differing)] = bench.judge(list(differing.values()))
    judged = ~np.isnan(results)
    extra = bench.spread(list(matches), [len(ours.text) - len(other.text) for _, ours, other in matches.values()])[
        judged
    ]
    return {
        "win_rate": bench.bootstrap.share(results),
        "tie_rate": bench.bootstrap.mean(np.where(judged, results == 0.5, np.nan)),
        "length_controlled_win_rate": bench.bootstrap.weighted(
            lambda weights: length_controlled(results[judged], extra, weights[judged]), int(judged.sum())
        ),
    }
