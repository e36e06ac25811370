from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from alignkit.core.errors import UserError
from alignkit.core.groups import Tokens
from alignkit.decoding.decoder import Completion, Context, Request, suffix_of
from alignkit.decoding.session import Session
from alignkit.models.policy import Policy
from alignkit.research.search.constrained import Constrained, spellings

#: The shares of the steps at which the noise falls, and its standard deviations.
SWITCHES, NOISE = (0.025, 0.25, 0.5, 0.75), (1.0, 0.5, 0.1, 0.05, 0.01)


@dataclass(frozen=True)
class Task:
    #: For each clause, its phrases' tokens.
    keywords: list[list[Tokens]]
    suffix: Tokens


class COLD(Constrained):
    """Langevin dynamics on soft tokens, towards the row's `constraints` and its `suffix` (Qin et al., 2022)."""

    random = True

    length: PositiveInt = 10
    """Tokens that are optimised. They are the whole gap before a `suffix`; without one, the answer goes on greedily."""
    num_steps: PositiveInt = 2000
    """Steps of Adam, each followed by noise that falls over the run."""
    learning_rate: PositiveFloat = 0.1
    """Adam's, on the logits."""
    noise_scale: NonNegativeFloat = 1.0
    """Multiplies the noise."""
    constraint_weight: NonNegativeFloat = 1.0
    """The weight of keywords and suffix in the energy, against fluency."""
    top_k: PositiveInt = 5
    """Fluency counts this many of the model's likeliest tokens, and the answer takes one of them or of a keyword."""

    @property
    def width(self) -> int:
        return 4 * self.length  # a soft token holds several distributions

    def check_request(self, context: Context, request: Request) -> None:
        if self.clauses(request).forbids:
            raise UserError("`cold` cannot forbid a phrase. Use `neurologic`.")
        task = self.task(context, request)
        if any(min(map(len, phrases)) > self._size for phrases in task.keywords):
            raise UserError(f"has a phrase of more than {self._size} tokens. Raise decoder.length.")
        if (needed := len(request.prompt) + self._size + len(task.suffix)) > (request.max_length or needed):
            raise UserError(f"needs {needed} tokens, and the model's context has {request.max_length}. Shorten it.")

    def task(self, context: Context, request: Request) -> Task:
        keywords = [[spellings(context, p.text)[0] for p in clause] for clause in self.clauses(request).clauses]
        return Task(keywords, context.continuing(suffix_of(request)) if suffix_of(request) else ())

    def decode(self, policy: Policy, context: Context, requests: Sequence[Request]) -> list[Completion]:
        tasks = [self.task(context, request) for request in requests]
        session = Session(policy, [request.prompt for request in requests])
        # An answer must not end before its keywords or its suffix.
        barred = torch.zeros_like(session.logits, dtype=torch.bool)
        barred[:, sorted(context.stop_tokens)] = barred.new_tensor([[bool(t.keywords or t.suffix)] for t in tasks])
        soft = self._greedy_logits(session.copy(), barred).requires_grad_()
        optimizer = torch.optim.Adam([soft], self.learning_rate, fused=True)
        generators = [torch.Generator(policy.device).manual_seed(request.seed) for request in requests]
        table = policy.embed(torch.arange(soft.shape[2], device=policy.device))
        for step in range(self.num_steps):
            with torch.enable_grad():
                (soft.grad,) = torch.autograd.grad(self.energy(policy, session, table, soft, tasks, barred).sum(), soft)
            optimizer.step()
            spread = self.noise_scale * NOISE[bisect_right(SWITCHES, step / self.num_steps)]
            for row, generator in zip(soft, generators, strict=True):
                row += spread * torch.randn(row.shape, generator=generator, device=row.device)
        answers = self._discretised(context, requests, session, soft, tasks, barred)
        completions = [self.judged(context, *pair) for pair in zip(requests, answers, strict=True)]
        return [replace(c, finished=c.finished or bool(t.suffix)) for c, t in zip(completions, tasks, strict=True)]

    def energy(
        self, policy: Policy, session: Session, table: Tensor, soft: Tensor, tasks: list[Task], barred: Tensor
    ) -> Tensor:
        """[rows, length, vocabulary] -> [rows]"""
        logq, head, size = soft.log_softmax(-1), policy.head(), soft.shape[1]
        suffixes = pad_sequence([torch.tensor(t.suffix).long() for t in tasks], True, -1).to(soft.device)
        real = F.pad(suffixes >= 0, (size, 0), value=True)
        with torch.set_grad_enabled(bool(suffixes.numel())):  # fluency sends no gradient through the model
            embedded = torch.cat([logq.exp().to(table.dtype) @ table, table[suffixes.clamp(min=0)]], 1)
            states = session.states_after(embedded, real)
        with torch.no_grad():
            logits = torch.cat([session.logits[:, None], head.logits(states[:, : size - 1])], 1)
            values, tokens = logits.masked_fill_(barred[:, None], -torch.inf).topk(min(self.top_k, logits.shape[2]))
        fluency = -(values.softmax(-1) * logq.gather(2, tokens)).sum(2).mean(1)
        constraints = torch.stack([_keyword_cost(own, task.keywords) for own, task in zip(logq, tasks, strict=True)])
        if suffixes.numel():
            nll = F.cross_entropy(head.logits(states[:, size - 1 : -1]).mT, suffixes, ignore_index=-1, reduction="none")
            constraints = constraints + nll.sum(1) / real[:, size:].sum(1).clamp(min=1)
        return fluency + self.constraint_weight * constraints

    @property
    def _size(self) -> int:
        return min(self.length, self.max_new_tokens)

    def _greedy_logits(self, session: Session, barred: Tensor) -> Tensor:
        logits = [session.logits]
        while len(logits) < self._size:
            session.append(logits[-1].masked_fill(barred, -torch.inf).argmax(1).tolist())
            logits.append(session.logits)
        return torch.stack(logits, 1)

    def _discretised(
        self,
        context: Context,
        requests: Sequence[Request],
        session: Session,
        soft: Tensor,
        tasks: list[Task],
        barred: Tensor,
    ) -> list[Tokens]:
        answers: list[Tokens] = [() for _ in requests]
        active = list(range(len(requests)))
        while active:
            place = len(answers[active[0]])
            logits = self.penalised(session.logits, (requests[i].prompt + answers[i] for i in active))
            for i, own in zip(active, logits, strict=True):
                if place < self._size:
                    values, likeliest = own.masked_fill(barred[i], -torch.inf).topk(min(self.top_k, len(own)))
                    keywords = [token for phrases in tasks[i].keywords for phrase in phrases for token in phrase]
                    allowed = [*likeliest[values.isfinite()].tolist(), *keywords] or likeliest.tolist()
                    answers[i] += (allowed[int(soft[i, place, allowed].argmax())],)
                else:
                    answers[i] += (int(own.argmax()),)
            over = [
                self.ended(context, requests[i], answers[i]) or (tasks[i].suffix and place + 1 == self._size)
                for i in active
            ]
            rows = [row for row, ended in enumerate(over) if not ended]
            if active := [active[row] for row in rows]:
                session.select(rows)
                session.append([answers[i][-1] for i in active])
        return answers


def _keyword_cost(logq: Tensor, keywords: list[list[Tokens]]) -> Tensor:
    """For each clause, -log of how often its phrases are expected to appear, counted up to once."""
    tokens = sorted({token for phrases in keywords for phrase in phrases for token in phrase})
    cost, logq = logq.new_zeros(()), logq[:, tokens]  # once, since each lookup's gradient is a vocabulary wide
    for phrases in keywords:
        fitting = (list(map(tokens.index, phrase)) for phrase in phrases if len(phrase) <= len(logq))
        starts = [logq[:, own].unfold(0, len(own), 1).diagonal(dim1=1, dim2=2).sum(1) for own in fitting]
        cost = cost - torch.cat(starts).logsumexp(0).clamp(max=0) / len(keywords)
    return cost
