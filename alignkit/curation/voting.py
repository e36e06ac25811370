"""Summarise votes: majorities, the annotators' agreement, and ratings of models and completions."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from typing import Any

from alignkit.curation.records import Record, whole_text
from alignkit.data.conversation import as_json
from alignkit.data.formats.annotations import RESULTS, majority
from alignkit.data.reading.files import Row
from alignkit.evaluation.elo import Vote, elo_ratings


class Agreement:
    """Collects the votes of all records, also of those that are rejected later."""

    def __init__(self) -> None:
        #: How often the first completion had each result.
        self.votes = Counter[float]()
        self._majorities = Counter[float]()
        #: Krippendorff's coincidence matrix: how often two annotators of one comparison gave these results.
        self._coincidences: dict[tuple[float, float], float] = defaultdict(float)
        self._model_votes: list[Vote] = []
        self._completion_votes_by_prompt: dict[int, list[Vote]] = defaultdict(list)

    def add(self, record: Record) -> None:
        """Count the record's votes, if it has any."""
        votes = record.votes
        if not votes:
            return
        self.votes.update(votes)
        self._majorities[majority(votes)] += 1
        if len(votes) > 1:
            self._add_coincidences(votes)
        if votes.models and votes.models[0] != votes.models[1]:
            self._model_votes += [(*votes.models, vote) for vote in votes]
        first, second = map(str, record.completion_keys)
        if first != second:
            self._completion_votes_by_prompt[record.prompt_key] += [(first, second, vote) for vote in votes]

    def summary(self) -> dict[str, Any] | None:
        """The `votes` of a manifest or an audit, or None if there were no votes."""
        if not self.votes:
            return None
        summary: dict[str, Any] = {
            "votes": {side: self.votes[result] for side, result in RESULTS.items()},
            "majorities": {side: self._majorities[result] for side, result in RESULTS.items()},
        }
        if self._coincidences:
            summary["agreement"], summary["krippendorff_alpha"] = self._agreement_and_alpha()
        if self._model_votes:
            ratings = elo_ratings(self._model_votes)
            best_first = sorted(ratings, key=lambda model: -ratings[model]["value"])
            summary["model_ratings"] = {model: ratings[model] for model in best_first}
        return summary

    def completion_ratings(self, records: Iterable[Record]) -> Iterator[Row]:
        """Each completion's rating among those of its prompt, once. `records` are those that were added."""
        ratings_by_prompt = {key: elo_ratings(votes) for key, votes in self._completion_votes_by_prompt.items()}
        for record in records:
            unwritten = ratings_by_prompt.get(record.prompt_key, {})
            for key, completion in zip(record.completion_keys, record.example.answers, strict=True):
                if rating := unwritten.pop(str(key), None):
                    prompt = as_json(record.example.prompt)
                    yield {"prompt": prompt, "completion": whole_text(completion), "rating": rating}

    def _add_coincidences(self, votes: Sequence[float]) -> None:
        """Each ordered pair of two annotators counts 1 / (annotators - 1), so that every vote has the weight 1."""
        counts = Counter(votes)
        other_annotators = len(votes) - 1
        for result, other_result in permutations(counts, 2):
            self._coincidences[result, other_result] += counts[result] * counts[other_result] / other_annotators
        for result, count in counts.items():
            self._coincidences[result, result] += count * (count - 1) / other_annotators

    def _agreement_and_alpha(self) -> tuple[float, float | None]:
        """The share of agreeing pairs of votes, and Krippendorff's alpha, which is None if all votes are the same."""
        total = sum(self._coincidences.values())
        agreeing = sum(weight for (result, other), weight in self._coincidences.items() if result == other)
        observed = agreeing / total

        agreeing_by_chance = 0.0
        for result in RESULTS.values():
            marginal = sum(weight for pair, weight in self._coincidences.items() if pair[0] == result)
            agreeing_by_chance += marginal * (marginal - 1)
        expected = agreeing_by_chance / (total * (total - 1))
        if expected >= 1 - 1e-12:
            return observed, None
        # alpha = (p_observed - p_expected) / (1 - p_expected)
        return observed, (observed - expected) / (1 - expected)
