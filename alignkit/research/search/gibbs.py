from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from alignkit.config.fields import Share
from alignkit.core.errors import UserError
from alignkit.core.groups import Tokens
from alignkit.data.conversation import text_of
from alignkit.data.formats.parsing import parse_row
from alignkit.decoding.decoder import Completion, Context, Decoder, Request
from alignkit.decoding.guide import Draft, Guide
from alignkit.decoding.sample import draw
from alignkit.models.policy import Policy
from alignkit.models.prefix_cache import PrefixCache


class Chains:
    """A batch of texts under revision, and the density that they are drawn from."""

    def __init__(self, options: "Gibbs", policy: Policy, context: Context, requests: Sequence[Request]) -> None:
        self.requests, self.drafts = zip(*(options.drafted(context, request) for request in requests), strict=True)
        self.texts: list[Tokens] = list(self.drafts)
        self._options, self._policy, self._context = options, policy, context
        self._cache = PrefixCache(policy, [request.prompt for request in self.requests])
        self._guide, self._end = Guide(options, context, self.requests), min(context.stop_tokens)
        self._plain = torch.tensor(context.plain_tokens, device=policy.device)

    def weigh(self, texts: Sequence[Draft], place: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """log p from `place` on, less the cost of the edits; the scorers' part; and whether they all accept. [texts]"""
        options, weights = self._options, self._guide.weights
        pairs = [(self.requests[i].prompt + text[:place], text[place:]) for i, text in texts]
        edits = torch.tensor([sum(a != b for a, b in zip(text, self.drafts[i], strict=True)) for i, text in texts])
        fluency = self._policy.continued(self._cache, pairs).cpu() - options.edit_penalty * edits
        logits = self._guide.logits([(i, (*text, self._end)) for i, text in texts]) * weights.sign()
        accepted = ((logits.sigmoid() >= options.threshold) | (weights == 0)).all(1)
        return fluency, options.alpha * F.logsigmoid(logits) @ weights.abs(), accepted

    def conditional(self, rows: list[int], place: int) -> list[tuple[list[Tokens], Tensor, Tensor]]:
        """For each row: its text with each shortlisted token at `place`, their log-weights, and the verdicts."""
        starts = [self.requests[i].prompt + self.texts[i][:place] for i in rows]
        logits = self._policy.head().logits(self._cache.states(starts))[:, self._plain]
        shortlists = self._plain[logits.topk(min(self._options.top_k, len(self._plain))).indices].tolist()
        variants = []
        for i, shortlist in zip(rows, shortlists, strict=True):
            text, tokens = self.texts[i], sorted({*shortlist, self.texts[i][place], self.drafts[i][place]})
            variants.append([(*text[:place], token, *text[place + 1 :]) for token in tokens])
        fluency, verdict, accepted = self.weigh(
            [(i, t) for i, own in zip(rows, variants, strict=True) for t in own], place
        )
        self._cache.keep([*starts, *(request.prompt for request in self.requests)])
        sizes = list(map(len, variants))
        return list(zip(variants, (fluency + verdict).split(sizes), accepted.split(sizes), strict=True))


class Gibbs(Decoder):
    """Redraw a given text's tokens, one at a time, until every source of the `reward` accepts it (Su et al., 2018)."""

    random = guided = True
    trains = False
    reads = ("completion", "text")

    num_sweeps: PositiveInt = 4
    """The most passes over a text. It stops after the first in which it was accepted."""
    burn_in: NonNegativeInt = 0
    """Passes whose texts do not count. With 0, a text that is accepted already stays as it is."""
    top_k: PositiveInt = 16
    """The shortlist for a place: this many of the model's likeliest tokens, beside the present and the given one."""
    threshold: Share = 0.8
    """The probability that each source must give. One with a negative `weight` must give it to the opposite."""
    alpha: NonNegativeFloat = 3.0
    """The exponent of the sources' probabilities in the density, times each one's `weight`."""
    edit_penalty: NonNegativeFloat = 6.0
    """What each token that differs from the given text costs, in nats."""

    @property
    def width(self) -> int:
        return 2 * self.top_k

    def check_evaluation_rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
        if not all("completion" in row for row in rows):
            raise UserError(
                "`gibbs` is measured on what it makes of each row's `completion`. Write the rows as "
                '{"prompt": "", "completion": TEXT}.'
            )

    def evaluation_notes(self, name: str, metrics: Collection[str]) -> list[str]:
        return [f"{name} revises the references, so likeness to them shows only how much it keeps."]

    def drafted(self, context: Context, request: Request) -> tuple[Request, Tokens]:
        """The text to revise is the row's `completion`; or else its prompt, which then has nothing before it."""
        tokenizer, row = context.tokenizer, dict(request.row)
        if "completion" in row:
            text = text_of(parse_row(row, ["prompt_completion"]).answers[0])
        elif isinstance(text := row.get("text") or row["prompt"], str):
            start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
            request = replace(request, prompt=(start,), row=row | {"prompt": ""})
        else:
            raise UserError("has no text to revise. Give it a `completion`.")
        if not text.strip():
            raise UserError("has an empty text to revise. Fill or remove it.")
        return request, context.continuing(text, "\n")

    def check_request(self, context: Context, request: Request) -> None:
        request, draft = self.drafted(context, request)
        if len(draft) > self.token_limit(request):
            raise UserError(
                f"has {len(draft)} tokens to revise, and room for {self.token_limit(request)}. "
                "Raise decoder.max_new_tokens, "
                "or shorten it."
            )

    def decode(self, policy: Policy, context: Context, requests: Sequence[Request]) -> list[Completion]:
        chains = Chains(self, policy, context, requests)
        generators = [torch.Generator().manual_seed(request.seed) for request in requests]
        verdicts = [False] * len(requests) if self.burn_in else chains.weigh(list(enumerate(chains.drafts)))[2].tolist()
        accepted = [{draft} if verdict else set() for draft, verdict in zip(chains.drafts, verdicts, strict=True)]
        for sweep in range(self.burn_in + self.num_sweeps):
            active = [i for i, texts in enumerate(accepted) if not texts]
            for place in range(max((len(chains.texts[i]) for i in active), default=0)):
                rows = [i for i in active if place < len(chains.texts[i])]
                for i, (variants, weights, passes) in zip(rows, chains.conditional(rows, place), strict=True):
                    pick = int(draw(weights[None], [generators[i]]))
                    chains.texts[i] = variants[pick]
                    accepted[i] |= {variants[pick]} if passes[pick] and sweep >= self.burn_in else set()
        return [self._result(context, chains, i, sorted(texts)) for i, texts in enumerate(accepted)]

    def _result(self, context: Context, chains: Chains, row: int, accepted: list[Tokens]) -> Completion:
        """The likeliest text that was accepted, or else the last."""
        prompt, text = chains.requests[row].prompt, chains.texts[row]
        if accepted:
            text = accepted[int(chains.weigh([(row, own) for own in accepted])[0].argmax())]
        columns = {"draft": context.text(prompt, chains.drafts[row]), "accepted": bool(accepted)}
        return Completion(text, context.text(prompt, text), True, columns=columns)
