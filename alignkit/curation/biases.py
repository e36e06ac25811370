"""What a model could learn from the pairs in the preference's place, and what it cannot learn at all."""

from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import permutations

import numpy as np

from alignkit.curation.records import Record
from alignkit.data.conversation import text_of
from alignkit.evaluation.intervals import Estimate, win_rate


class LengthBias:
    def __init__(self) -> None:
        self._margins: list[int] = []
        self._prompts: list[int] = []

    def add(self, record: Record) -> None:
        answers = zip(record.example.scores or (), (len(text_of(a)) for a in record.example.answers), strict=False)
        for (score, length), (other_score, other_length) in permutations(answers, 2):
            if score > other_score:
                self._margins.append(length - other_length)
                self._prompts.append(record.prompt_key)

    def estimate(self) -> Estimate | None:
        """The share of pairs that the answer with more characters wins; equal lengths count half."""
        clusters = np.unique(self._prompts, return_inverse=True)[1]
        return win_rate(np.array(self._margins), clusters) if self._margins else None


class Cycles:
    """A beats B, B beats C and C beats A: no reward fits that."""

    def __init__(self) -> None:
        self._pairs: dict[int, dict[tuple[int, ...], str]] = defaultdict(dict)

    def add(self, pair: Record) -> None:
        self._pairs[pair.prompt_key][tuple(pair.answer_keys)] = pair.origin

    def __iter__(self) -> Iterator[list[str]]:
        """For each prompt that has a cycle, the places of its pairs. Two pairs that contradict are none."""
        for pairs in (pairs for pairs in self._pairs.values() if len(pairs) > 2):
            sorter = TopologicalSorter[int]()
            for winner, loser in (pair for pair in pairs if pair[::-1] not in pairs):
                sorter.add(loser, winner)
            try:
                sorter.prepare()
            except CycleError as error:
                yield [pairs[pair] for pair in zip(error.args[1], error.args[1][1:], strict=False)]
