"""Measure what a model could learn from pairs instead of the preference, and find preferences that it cannot learn."""

from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise, permutations

import numpy as np

from alignkit.curation.records import Record
from alignkit.data.conversation import text_of
from alignkit.evaluation.intervals import Estimate, win_rate


class LengthBias:
    """Measures how often the longer of two completions is the preferred one."""

    def __init__(self) -> None:
        #: For each pair, the winner's characters less the loser's.
        self._length_differences: list[int] = []
        self._prompt_keys: list[int] = []

    def add(self, record: Record) -> None:
        """Count every two completions of the record that have unequal scores."""
        scores = record.example.scores or ()
        lengths = [len(text_of(completion)) for completion in record.example.answers]
        scored_lengths = zip(scores, lengths, strict=False)
        for (score, length), (other_score, other_length) in permutations(scored_lengths, 2):
            if score > other_score:
                self._length_differences.append(length - other_length)
                self._prompt_keys.append(record.prompt_key)

    def estimate(self) -> Estimate | None:
        """The share of pairs that the completion with more characters wins. Equal lengths count half."""
        if not self._length_differences:
            return None
        _, clusters = np.unique(self._prompt_keys, return_inverse=True)  # one prompt's pairs are not independent
        return win_rate(np.array(self._length_differences), clusters)


class Cycles:
    """Finds prompts where A beats B, B beats C and C beats A. No reward model can fit those pairs."""

    def __init__(self) -> None:
        #: For each prompt, the origin of each pair of a winner and a loser.
        self._origins: dict[int, dict[tuple[int, int], str]] = defaultdict(dict)

    def add(self, pair: Record) -> None:
        """Take note of a preference pair."""
        winner, loser = pair.completion_keys
        self._origins[pair.prompt_key][winner, loser] = pair.origin

    def __iter__(self) -> Iterator[list[str]]:
        """For each prompt that has a cycle, the origins of the pairs in it."""
        for origins in self._origins.values():
            if len(origins) < 3:
                continue
            sorter = TopologicalSorter[int]()
            for winner, loser in origins:
                is_contradicted = (loser, winner) in origins  # that is a finding of its own
                if not is_contradicted:
                    sorter.add(loser, winner)
            try:
                sorter.prepare()
            except CycleError as error:
                cycle = error.args[1]
                yield [origins[pair] for pair in pairwise(cycle)]
