import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from alignkit.core.groups import Tokens
from alignkit.decoding.decoder import Completion, Context, Decoder, Request
from alignkit.decoding.guide import Draft, Guide
from alignkit.models.policy import Policy
from alignkit.models.prefix_cache import PrefixCache


@dataclass(eq=False)
class Node:
    tokens: Tokens = ()
    prior: float = 1.0
    #: Simulations that reached it, the one that first scored it included.
    visits: int = 0
    #: The highest D at it or below.
    value: float = 0.0
    ended: bool = False
    children: list["Node"] = field(default_factory=list)

    def visited(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.visited() if child.visits else ()


#: One prompt's search. It asks for a node's `children`, as tokens with their priors, or for its `value`.
Search = Generator[tuple[Literal["children", "value"], Tokens], Any, None]


class CoopMCTS(Decoder):
    """Monte Carlo tree search for the answer with the highest D, the model being the prior (Scialom et al., 2021)."""

    guided = asks_prefixes = True

    num_simulations: PositiveInt = 50
    """Descents of the tree before each token is chosen."""
    c_puct: NonNegativeFloat = 3.0
    """The weight of the model's probabilities against D."""
    temperature: PositiveFloat = 1.0
    """Divides the model's logits."""
    top_p: float = Field(0.95, gt=0, le=1)
    """A node's children are the fewest likeliest tokens that hold this share of the probability."""
    top_k: PositiveInt = 50
    """The most children of a node."""

    @property
    def width(self) -> int:
        return 2 + self.num_simulations // 10

    def search(self, context: Context, request: Request, roots: list[Node]) -> Search:
        """Append the chosen child to `roots`, token by token. It keeps its subtree."""
        while not (root := roots[-1]).ended:
            for _ in range(self.num_simulations):
                yield from self.simulate(context, request, root)
            roots.append(max(root.children, key=lambda child: (child.visits, child.value, child.prior)))
            root.children = []

    def simulate(self, context: Context, request: Request, root: Node) -> Search:
        path = [node := root]
        while node.visits and not node.ended:
            if not node.children:  # only now: most leaves are never visited twice
                node.children = [Node((*node.tokens, token), prior) for token, prior in (yield "children", node.tokens)]
            pull = self.c_puct * math.sqrt(node.visits)
            path.append(node := max(node.children, key=lambda c: c.value + pull * c.prior / (1 + c.visits)))
        if not node.visits:
            node.value, node.ended = (yield "value", node.tokens), self.ended(context, request, node.tokens)
        for ancestor in path:
            ancestor.visits += 1
            ancestor.value = max(ancestor.value, node.value)

    def children(self, logits: Tensor) -> list[list[tuple[int, float]]]:
        """Each row's tokens with their priors. [rows, vocabulary]"""
        p, tokens = (logits / self.temperature).softmax(-1).topk(min(self.top_k, logits.shape[1]))
        p = p * (p.cumsum(1) - p < self.top_p)
        rows = zip(tokens.tolist(), (p / p.sum(1, keepdim=True)).tolist(), strict=True)
        return [[(token, prior) for token, prior in zip(*row, strict=True) if prior] for row in rows]

    def decode(self, policy: Policy, context: Context, requests: Sequence[Request]) -> list[Completion]:
        """All prompts' searches run in turns, so that each model answers their questions in one pass."""
        cache, guide = PrefixCache(policy, [request.prompt for request in requests]), Guide(self, context, requests)
        head = policy.head()

        def children(drafts: list[Draft]) -> list[Any]:
            texts = [requests[i].prompt + tokens for i, tokens in drafts]
            return self.children(self.penalised(head.logits(cache.states(texts)), texts))

        def values(drafts: list[Draft]) -> list[Any]:
            return torch.sigmoid(guide(drafts).double()).tolist()

        roots = [[Node(visits=1)] for _ in requests]
        searches = [self.search(context, *pair) for pair in zip(requests, roots, strict=True)]
        waiting = dict(enumerate(map(next, searches)))
        while waiting:
            for kind, answer in [("children", children), ("value", values)] * self.num_simulations:
                drafts = [(i, tokens) for i, (asked, tokens) in waiting.items() if asked == kind]
                for (i, _), reply in zip(drafts, answer(drafts) if drafts else (), strict=True):
                    try:
                        waiting[i] = searches[i].send(reply)
                    except StopIteration:
                        del waiting[i]
            alive = [(i, node.tokens) for i in waiting for node in roots[i][-1].visited()]
            cache.keep(requests[i].prompt + tokens for i, tokens in alive)
            guide.keep(alive)
        return [self.completion(context, request, own[-1].tokens) for request, own in zip(requests, roots, strict=True)]
