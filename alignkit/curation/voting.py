"""What the votes say as a whole: majorities, agreement, and ratings of models and answers."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import permutations
from typing import Any

from alignkit.curation.records import Record, whole_text
from alignkit.data.conversation import as_json
from alignkit.data.formats.annotations import RESULTS, majority
from alignkit.data.reading.files import Row
from alignkit.evaluation.elo import Vote, elo_ratings


class Agreement:
    """It counts every vote, also on rows that are dropped later."""

    def __init__(self) -> None:
        self.votes, self._majorities = Counter[float](), Counter[float]()
        #: Krippendorff's coincidences: how often two annotators of one comparison gave these results.
        self._coincidences: dict[tuple[float, float], float] = defaultdict(float)
        self._games: list[Vote] = []
        self._by_prompt: dict[int, list[Vote]] = defaultdict(list)

    def add(self, record: Record) -> None:
        if not (votes := record.votes):
            return
        self.votes.update(votes)
        self._majorities[majority(votes)] += 1
        counts = Counter(votes)
        for a, b in [*permutations(counts, 2), *zip(counts, counts, strict=True)] if len(votes) > 1 else ():
            self._coincidences[a, b] += counts[a] * (counts[b] - (a == b)) / (len(votes) - 1)
        if votes.models and len(set(votes.models)) == 2:
            self._games += [(*votes.models, vote) for vote in votes]
        first, second = map(str, record.answer_keys)
        if first != second:
            self._by_prompt[record.prompt_key] += [(first, second, vote) for vote in votes]

    def summary(self) -> dict[str, Any] | None:
        if not self.votes:
            return None
        summary: dict[str, Any] = {
            "votes": {side: self.votes[result] for side, result in RESULTS.items()},
            "majorities": {side: self._majorities[result] for side, result in RESULTS.items()},
        }
        if total := sum(self._coincidences.values()):
            agreement = sum(weight for (a, b), weight in self._coincidences.items() if a == b) / total
            margins = [sum(w for (a, _), w in self._coincidences.items() if a == value) for value in RESULTS.values()]
            by_chance = sum(margin * (margin - 1) for margin in margins) / (total * (total - 1))
            alpha = (agreement - by_chance) / (1 - by_chance) if by_chance < 1 - 1e-12 else None
            summary |= {"agreement": agreement, "krippendorff_alpha": alpha}
        if self._games:
            summary["model_ratings"] = dict(sorted(elo_ratings(self._games).items(), key=lambda r: -r[1]["value"]))
        return summary

    def answer_ratings(self, records: Iterator[Record]) -> Iterator[Row]:
        """Each answer's rating among the answers to its prompt, once. `records` are those that were added."""
        ratings = {key: elo_ratings(games) for key, games in self._by_prompt.items()}
        for record in records:
            for key, answer in zip(record.answer_keys, record.example.answers, strict=True):
                if rating := ratings.get(record.prompt_key, {}).pop(str(key), None):
                    yield {"prompt": as_json(record.example.prompt), "completion": whole_text(answer), "rating": rating}
