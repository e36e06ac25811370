from dataclasses import replace

from pydantic import NonNegativeFloat, PositiveInt

from alignkit.core.groups import Tokens
from alignkit.decoding.decoder import Context
from alignkit.models.policy import Policy
from alignkit.models.prefix_cache import PrefixCache
from alignkit.research.search.neurologic import Hypothesis, NeuroLogic, in_turns

#: The log-probability of a phrase for which an answer has no room left.
OUT_OF_REACH = -30.0


class NeuroLogicAStar(NeuroLogic):
    """NeuroLogic that looks ahead to how soon a candidate could meet another clause (Lu et al., 2022)."""

    lookahead: PositiveInt = 5
    """Places at which a wanted phrase might begin: after the candidate, and along its greedy continuation."""
    lookahead_weight: NonNegativeFloat = 0.25
    """The factor of the highest log-probability that a wanted phrase has at any of them."""
    shortlist: PositiveInt = 2
    """Candidates that are looked ahead from, for each beam."""

    @property
    def width(self) -> int:
        return self.num_beams * self.shortlist

    def ranked(
        self, policy: Policy, context: Context, memory: PrefixCache, pools: list[list[Hypothesis]]
    ) -> list[list[Hypothesis]]:
        pools = [in_turns(pool)[: self.width] for pool in pools]
        prospects = iter(self.prospects(policy, context, memory, [hypothesis for pool in pools for hypothesis in pool]))
        return [[self._raised(hypothesis, next(prospects)) for hypothesis in pool] for pool in pools]

    def prospects(self, policy: Policy, context: Context, memory: PrefixCache, pool: list[Hypothesis]) -> list[float]:
        """For each candidate, that highest log-probability; 0 if it lacks no phrase."""
        best = [OUT_OF_REACH if hypothesis.missing else 0.0 for hypothesis in pool]
        rolling = {i: h.tokens for i, h in enumerate(pool) if h.missing and not h.ended}
        #: Phrases of several tokens: the candidate, the text with their first token, the rest, and log p so far.
        begun: list[tuple[int, Tokens, Tokens, float]] = []
        for _ in range(self.lookahead):
            if not rolling:
                break
            texts = [pool[i].goal.request.prompt + tokens for i, tokens in rolling.items()]
            logp = policy.head().logits(memory.states(texts)).log_softmax(-1).cpu()
            for (i, tokens), text, own in zip(list(rolling.items()), texts, logp, strict=True):
                request = pool[i].goal.request
                phrases = [p[0] for p in pool[i].missing if p and len(tokens) + len(p[0]) <= self.token_limit(request)]
                for phrase, value in zip(phrases, own[[phrase[0] for phrase in phrases]].tolist(), strict=True):
                    if phrase[1:]:
                        begun.append((i, text + phrase[:1], phrase[1:], value))
                    else:
                        best[i] = max(best[i], value)
                rolling[i] = (*tokens, int(own.argmax()))
                if self.ended(context, request, rolling[i]):
                    del rolling[i]
        # The rest of a phrase can only lower its log-probability, so most need not be read.
        if begun := [entry for entry in begun if entry[3] > best[entry[0]]]:
            rests = policy.continued(memory, [(text, rest) for _, text, rest, _ in begun]).tolist()
            for (i, *_, value), rest_value in zip(begun, rests, strict=True):
                best[i] = max(best[i], value + rest_value)
        return best

    def _raised(self, hypothesis: Hypothesis, prospect: float) -> Hypothesis:
        """The prospect is added to the answer's log-probability, and so is scaled like it."""
        scale = self.lookahead_weight / len(hypothesis.tokens) ** self.length_penalty
        return replace(hypothesis, rank=hypothesis.rank + scale * prospect)
