"""Random edits of a completion, drawn as Norouzi et al. (2016) draw them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from alignkit.core.groups import Answer


def edited(
    completion: Answer, positions: Sequence[int], vocabulary: Sequence[int], cost: float, hamming: bool, random: Random
) -> tuple[Answer, int]:
    """Draw a copy of `completion` in proportion to exp(-cost * edits), and return it with its number of edits.

    Only the tokens at `positions` are touched. Under Hamming distance the distribution is exact. Under edit distance
    it is the paper's approximation, which counts a copy once for each way to reach it, and takes a deletion as the
    substitution of nothing.
    """
    if not positions:
        return completion, 0
    num_substitutions, num_insertions = _draw_counts(len(positions), len(vocabulary), cost, hamming, random)
    substituted = set(random.sample(positions, num_substitutions))
    # An insertion goes before a token that stays, or after the last.
    slots = [position for position in positions if position not in substituted]
    slots.append(positions[-1] + 1)
    insertions = _draw_insertions(slots, num_insertions, random)

    was_scored = set(completion.scored)
    tokens: list[int] = []
    scored = []
    for position, token in enumerate([*completion.tokens, None]):
        for _ in range(insertions[position]):
            scored.append(len(tokens))
            tokens.append(random.choice(vocabulary))
        if position in substituted:
            token = _draw_substitute(token, vocabulary, hamming, random)
        if token is None:
            continue
        if position in was_scored:
            scored.append(len(tokens))
        tokens.append(token)
    mask = None if len(scored) == len(tokens) else tuple(scored)
    return replace(completion, tokens=tuple(tokens), mask=mask), num_substitutions + num_insertions


def _draw_counts(length: int, vocab_size: int, cost: float, hamming: bool, random: Random) -> tuple[int, int]:
    """Draw the numbers of substitutions and insertions, each at most `length`, by the total weight of their copies."""
    substitutions = torch.arange(length + 1, dtype=torch.float64)[:, None]
    insertions = substitutions.T[:, :1] if hamming else substitutions.T
    choices_per_edit = vocab_size - 1 if hamming else vocab_size
    # weight(s, i) = C(length, s) * C(length - s + i, i) * (choices_per_edit * exp(-cost))^(s + i)
    log_substitution_ways = _log_choose(torch.tensor(float(length), dtype=torch.float64), substitutions)
    log_insertion_ways = _log_choose(length - substitutions + insertions, insertions)
    log_edit_weight = (substitutions + insertions) * (math.log(choices_per_edit) - cost)
    probabilities = (log_substitution_ways + log_insertion_ways + log_edit_weight).flatten().softmax(0)
    index = int(torch.searchsorted(probabilities.cumsum(0), random.random()))
    return divmod(min(index, len(probabilities) - 1), insertions.shape[1])


def _draw_insertions(slots: list[int], count: int, random: Random) -> Counter[int]:
    """Draw how many tokens are inserted at each slot. By "stars and bars", every multiset of slots is as likely."""
    stars = sorted(random.sample(range(len(slots) + count - 1), count))
    return Counter(slots[star - stars_before] for stars_before, star in enumerate(stars))


def _draw_substitute(token: int | None, vocabulary: Sequence[int], hamming: bool, random: Random) -> int | None:
    """Draw another token. Under edit distance, the token's own share goes to deleting it, which gives None."""
    while True:
        substitute = random.choice(vocabulary)
        if substitute != token:
            return substitute
        if not hamming:
            return None


def _log_choose(n: Tensor, k: Tensor) -> Tensor:
    return (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
