from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from alignkit.core.groups import Tokens
from alignkit.decoding.decoder import Completion, Context, Request
from alignkit.evaluation.constraints import Constraints
from alignkit.models.policy import Policy
from alignkit.models.prefix_cache import PrefixCache
from alignkit.research.search.constrained import Constrained, spellings


@dataclass(frozen=True)
class Goal:
    request: Request
    constraints: Constraints
    #: For each clause, its wanted phrases' tokens: one list for each phrase, the usual spelling first. The
    #: others may only open the answer.
    wanted: list[list[list[Tokens]]]
    #: Tokens that end a word.
    closers: Tokens


@dataclass(frozen=True)
class Hypothesis:
    goal: Goal
    met: tuple[bool, ...]
    tokens: Tokens = ()
    text: str = ""
    logp: float = 0.0
    ended: bool = False
    #: What it is chosen by, among those that meet the same clauses.
    rank: float = 0.0
    #: Whether it ends in a forbidden word, and so survives only if that word grows into another.
    at_risk: bool = False

    @property
    def whole(self) -> Tokens:
        return self.goal.request.prompt + self.tokens

    @property
    def missing(self) -> list[list[Tokens]]:
        """The phrases that would meet another clause."""
        return [
            phrase for met, phrases in zip(self.met, self.goal.wanted, strict=True) if not met for phrase in phrases
        ]

    def begun(self) -> Iterator[tuple[Tokens, int]]:
        """Their spellings, each with every number of its tokens that the answer ends in, from 0."""
        for usual, *openings in filter(None, self.missing):
            yield from ((usual, n) for n in range(len(usual)) if not n or self.tokens[-n:] == usual[:n])
            size = len(self.tokens)
            yield from ((own, size) for own in openings if size < len(own) and own[:size] == self.tokens)

    @property
    def progress(self) -> float:
        """The largest share of such a phrase."""
        return 0 if self.ended else max((n / len(spelling) for spelling, n in self.begun()), default=0)


class NeuroLogic(Constrained):
    """Beam search that keeps answers at every stage of meeting the row's `constraints` (Lu et al., 2021)."""

    num_beams: PositiveInt = 20
    """Continuations kept at each step."""
    length_penalty: NonNegativeFloat = 1.0
    """Answers are compared by log-probability over length to this power."""
    num_candidates: PositiveInt | None = None
    """Consider only this many of a step's likeliest candidates; by default, all."""
    tolerance: NonNegativeInt = 2
    """Drop a candidate that meets more than this many clauses fewer than the best."""

    @property
    def width(self) -> int:
        return self.num_beams

    def decode(self, policy: Policy, context: Context, requests: Sequence[Request]) -> list[Completion]:
        memory, head = PrefixCache(policy, [request.prompt for request in requests]), policy.head()
        stop = context.continuing(".")
        piece = cache(lambda token: context.text(stop, (token,)))
        goals = [self._goal(context, request) for request in requests]
        live = [Hypothesis(goal, goal.constraints.met("")) for goal in goals]
        done: dict[int, list[Hypothesis]] = {id(goal): [] for goal in goals}
        while live:
            texts = [hypothesis.whole for hypothesis in live]
            logp = self.penalised(head.logits(memory.states(texts)).log_softmax(-1), texts).cpu()
            memory.keep(texts)
            rows = groupby(zip(live, logp, strict=True), key=lambda row: id(row[0].goal))
            pools = [self._pruned([c for row in own for c in self._extended(context, piece, *row)]) for _, own in rows]
            live = []
            for pool in filter(None, self.ranked(policy, context, memory, pools)):
                beam, finished = in_turns(pool)[: self.num_beams], done[id(pool[0].goal)]
                finished += [hypothesis for hypothesis in beam if hypothesis.ended]
                if sum(all(hypothesis.met) for hypothesis in finished) < self.num_beams:
                    live += [hypothesis for hypothesis in beam if not hypothesis.ended]
        return [self._best(context, goal.request, done[id(goal)]) for goal in goals]

    def ranked(
        self, policy: Policy, context: Context, memory: PrefixCache, pools: list[list[Hypothesis]]
    ) -> list[list[Hypothesis]]:
        """Each request's candidates, with their final rank."""
        return pools

    def _goal(self, context: Context, request: Request) -> Goal:
        constraints = self.clauses(request)
        spelt = partial(spellings, context, unspaced=not constraints.after_word)
        wanted = [[spelt(phrase.text) for phrase in clause if phrase.wanted] for clause in constraints.clauses]
        return Goal(request, constraints, wanted, context.continuing(".")[:1] * any(wanted))

    def _extended(
        self, context: Context, piece: Callable[[int], str], parent: Hypothesis, logp: Tensor
    ) -> Iterator[Hypothesis]:
        """By the likeliest tokens, and by those that advance a wanted phrase. None breaks a clause for good."""
        request, constraints = parent.goal.request, parent.goal.constraints
        # Each forbidden phrase may take the place of a few likely tokens.
        likeliest = logp.topk(min(self.num_beams + 2 * sum(parent.met), len(logp))).indices.tolist()
        advancing = (spelling[n] for spelling, n in parent.begun())
        # A phrase at the end counts only if the next token does not lengthen its last word.
        proposed = list(dict.fromkeys([*likeliest, *advancing, *parent.goal.closers]))
        for token, gain in zip(proposed, logp[proposed].tolist(), strict=True):
            tokens, text = (*parent.tokens, token), parent.text + piece(token)
            if (ended := self.ended(context, request, tokens)) or "\ufffd" in text:  # a character may span tokens
                text = self.completion(context, request, tokens).text
            if gain > -float("inf") and not constraints.broken(met := constraints.met(text, ended)):
                total = parent.logp + gain
                likelihood = total / len(tokens) ** self.length_penalty
                at_risk = constraints.forbids and constraints.broken(constraints.met(text))
                yield Hypothesis(parent.goal, met, tokens, text, total, ended, likelihood, at_risk)

    def _pruned(self, pool: list[Hypothesis]) -> list[Hypothesis]:
        pool = sorted(pool, key=lambda hypothesis: -hypothesis.logp)[: self.num_candidates]
        most = max((sum(hypothesis.met) for hypothesis in pool), default=0)
        return [hypothesis for hypothesis in pool if sum(hypothesis.met) >= most - self.tolerance]

    def _likelihood(self, hypothesis: Hypothesis) -> float:
        return float(hypothesis.logp / len(hypothesis.tokens) ** self.length_penalty)

    def _best(self, context: Context, request: Request, finished: list[Hypothesis]) -> Completion:
        """If every way ran into a forbidden phrase, the answer is empty."""
        best = max(finished, key=lambda hypothesis: (sum(hypothesis.met), self._likelihood(hypothesis)), default=None)
        return self.judged(context, request, best.tokens if best else (min(context.stop_tokens),))


def in_turns(pool: list[Hypothesis]) -> list[Hypothesis]:
    """The best for each set of met clauses, then the second best for each, and so on.

    Before them all comes the one that is furthest into another phrase, among those that meet the most clauses. So
    even a narrow beam finishes a phrase of many unlikely tokens. After them all come those at risk.
    """
    pool = sorted(pool, key=lambda hypothesis: (-sum(hypothesis.met), -hypothesis.rank))
    leaders = (hypothesis for hypothesis in pool if sum(hypothesis.met) == sum(pool[0].met))
    furthest = max(leaders, key=lambda hypothesis: hypothesis.progress, default=None)
    taken, turns = Counter[tuple[bool, ...]](), []
    for hypothesis in pool:
        leads = hypothesis is furthest and hypothesis.progress > 0
        turns.append((-1 if leads else len(pool) if hypothesis.at_risk else taken[hypothesis.met], hypothesis))
        taken[hypothesis.met] += not (leads or hypothesis.at_risk)
    return [hypothesis for _, hypothesis in sorted(turns, key=lambda turn: turn[0])]
