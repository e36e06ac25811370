"""Random edits of an answer, drawn as Norouzi et al. (2016) draw them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from alignkit.core.groups import Answer


def edited(
    answer: Answer, places: Sequence[int], vocabulary: Sequence[int], cost: float, hamming: bool, random: Random
) -> tuple[Answer, int]:
    """A copy drawn in proportion to exp(-cost x edits), and its edits. Only the tokens at `places` are touched.

    Under Hamming distance that is exact. Under edit distance it is the paper's approximation, which counts a copy
    once for each way to reach it, and takes a deletion as the substitution of nothing.
    """
    if not places:
        return answer, 0
    substitutions, insertions = _counts(len(places), len(vocabulary), cost, hamming, random)
    changed = set(random.sample(places, substitutions))
    # An insertion goes before a token that stays, or after the last. Every multiset of these gaps is as likely.
    gaps = [*(place for place in places if place not in changed), places[-1] + 1]
    stars = sorted(random.sample(range(len(gaps) + insertions - 1), insertions))
    inserted = Counter(gaps[star - i] for i, star in enumerate(stars))

    scored, items = set(answer.scored), list[tuple[int, bool]]()
    for place, token in enumerate([*answer.tokens, None]):
        items += [(random.choice(vocabulary), True) for _ in range(inserted[place])]
        if place in changed:
            drawn = token
            while drawn == token:
                drawn = random.choice(vocabulary)
                if drawn == token and not hamming:
                    drawn = None  # the token's own share goes to deleting it
            token = drawn
        items += [] if token is None else [(token, place in scored)]
    mask = tuple(i for i, (_, is_scored) in enumerate(items) if is_scored)
    copy = replace(answer, tokens=tuple(token for token, _ in items), mask=None if len(mask) == len(items) else mask)
    return copy, substitutions + insertions


def _counts(length: int, size: int, cost: float, hamming: bool, random: Random) -> tuple[int, int]:
    """Substitutions and insertions, each at most `length`, in proportion to the copies that they can make."""
    s = torch.arange(length + 1, dtype=torch.float64)[:, None]
    i = s.T[:, :1] if hamming else s.T
    ways = _log_choose(torch.tensor(float(length), dtype=s.dtype), s) + _log_choose(length - s + i, i)
    weights = (ways + (s + i) * (math.log(size - hamming) - cost)).flatten().softmax(0)
    drawn = min(int(torch.searchsorted(weights.cumsum(0), random.random())), len(weights) - 1)
    return divmod(drawn, i.shape[1])


def _log_choose(n: Tensor, k: Tensor) -> Tensor:
    return (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
