from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from random import Random

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from alignkit.config.schema import Eval, Recipe
from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.groups import Answer, Group, Tokens
from alignkit.core.terms import Terms, tokens
from alignkit.data.selection import RowNeeds
from alignkit.engine.coupling import replayed, with_feature_gradients
from alignkit.engine.learner import Update
from alignkit.engine.method import Method, Updates
from alignkit.engine.run import Run
from alignkit.evaluation.metrics import implied_metrics
from alignkit.models.embedder import scored_states
from alignkit.models.kinds import MaskedLM, ModelKind
from alignkit.models.locate import ModelSource
from alignkit.models.network import Network
from alignkit.models.tokenizer import context_length
from alignkit.research.retrieval.losses import retrieval_nll

#: For each phrase, the sequences that have it, each with the place where it starts.
Occurrences = dict[Tokens, list[tuple[int, int]]]


@dataclass(frozen=True)
class Gap:
    sequence: int
    start: int
    phrase: Tokens


class NPMMethod(Method):
    """The nonparametric masked model (Min et al., 2023): point a gap's two masks at the same phrase in other texts."""

    paper = "2212.01349"
    learning_rates = (5e-4, 3e-5)
    trained_kind = MaskedLM

    sequence_tokens: int = Field(128, ge=2)
    """A text is cut into sequences of this many tokens, which then share its names and terms."""
    max_phrase_tokens: PositiveInt = 10
    """The longest phrase that is hidden. Longer ones are preferred."""
    mask_rate: float = Field(0.15, gt=0, le=0.5)
    """The share of a sequence's tokens that are hidden."""

    @property
    def rows(self) -> RowNeeds:
        return RowNeeds(("text",), answers="best")

    def create_model_kind(self, recipe: Recipe, source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> ModelKind:
        source.require_masked_model()
        limit = context_length(source, tokenizer)
        if limit and self.sequence_tokens * (1 + self.mask_rate) + 3 > limit:
            raise UserError(
                f"method.sequence_tokens: with its masks, that passes the model's {limit} tokens. Lower it."
            )
        return MaskedLM()

    def evaluation_options(self, recipe: Recipe) -> Eval:
        if recipe.eval.metrics or implied_metrics(recipe.eval):
            raise UserError("eval: this model answers only from an index of its own. Use `alignkit eval` afterwards.")
        return recipe.eval

    @classmethod
    def usage_example(cls, name: str, trust_remote_code: bool) -> str:
        row = '{"prompt": "Before the gap", "suffix": " after it."}'
        decoder = '{"decoder": {"name": "npm", "index": "index"}}'
        return (
            "import alignkit\n\n"
            f'name = "{name}"\n'
            'alignkit.index("path/to/documents", {"encoder": name, "unit": "token"}, out="index")\n'
            f"print(alignkit.generate(name, [{row}], {decoder}))"
        )

    def updates(self, batch: Batch, run: Run) -> Updates:
        texts = [(group, text) for group in batch.groups for text in self._sequences(group, run)]
        occurrences = self.shared_phrases([text for _, text in texts])
        gaps = self.gaps([text for _, text in texts], occurrences, Random(run.seed("gaps")))
        clean = [replace(group, prompt=(), answers=(_framed(text, range(len(text)), run),)) for group, text in texts]
        masked = [replace(g, answers=(_masked(texts[i][1], gaps[i], run),)) for i, g in enumerate(clean) if gaps[i]]
        read, sizes = Batch([*clean, *masked]), [len(text) for _, text in texts]
        states = run.policy.measure(read, scored_states)["states"].values
        flat = [gap for own in gaps for gap in own]
        run.log({"gaps": len(flat)})
        coupled = with_feature_gradients(
            read, states, lambda states: self.loss(states, sizes, flat, occurrences), tokens
        )
        yield Update(run.policy, coupled, self.objective)

    def objective(self, model: Network, batch: Batch) -> Terms:
        return {"loss": replayed(batch, scored_states(model, batch)["states"].values)}

    def loss(self, states: Tensor, sizes: list[int], gaps: list[Gap], occurrences: Occurrences) -> Tensor:
        """`states` are those of all sequences' tokens, then each gap's two."""
        keys, queries = states.split([sum(sizes), 2 * len(gaps)])
        firsts, positive = list(accumulate(sizes, initial=0)), torch.zeros(len(queries), len(keys), dtype=torch.bool)
        for i, gap in enumerate(gaps):
            starts = torch.tensor([firsts[sequence] + start for sequence, start in occurrences[gap.phrase]])
            positive[2 * i, starts] = positive[2 * i + 1, starts + len(gap.phrase) - 1] = True
        own = torch.tensor([gap.sequence for gap in gaps]).repeat_interleave(2)
        elsewhere = own[:, None] != torch.repeat_interleave(torch.tensor(sizes))
        return retrieval_nll(queries, keys, positive, elsewhere).sum() / max(len(queries), 1)

    def shared_phrases(self, texts: list[Tokens]) -> Occurrences:
        found: Occurrences = defaultdict(list)
        for i, text in enumerate(texts):
            for start in range(len(text)):
                for end in range(start + 1, min(start + self.max_phrase_tokens, len(text)) + 1):
                    found[text[start:end]].append((i, start))
        return {phrase: places for phrase, places in found.items() if places[0][0] != places[-1][0]}

    def gaps(self, texts: list[Tokens], occurrences: Occurrences, random: Random) -> list[list[Gap]]:
        """For each sequence, in order. A phrase's chance grows with its length, and falls with its frequency."""
        candidates = [Gap(i, start, phrase) for phrase, places in occurrences.items() for i, start in places]
        candidates.sort(key=lambda gap: random.expovariate(len(gap.phrase) / len(occurrences[gap.phrase])))
        chosen, hidden = [list[Gap]() for _ in texts], [set[int]() for _ in texts]
        for gap in candidates:
            taken, end = hidden[gap.sequence], gap.start + len(gap.phrase)
            if len(taken) < self.mask_rate * len(texts[gap.sequence]) and taken.isdisjoint(
                range(gap.start - 1, end + 1)
            ):
                taken.update(range(gap.start, end))
                chosen[gap.sequence].append(gap)
        return [sorted(own, key=lambda gap: gap.start) for own in chosen]

    def _sequences(self, group: Group, run: Run) -> Iterator[Tokens]:
        answer = group.answers[-1]
        text = tuple(answer.tokens[i] for i in answer.content(run.stop_tokens)) or answer.tokens
        return (text[start : start + self.sequence_tokens] for start in range(0, len(text), self.sequence_tokens))


def _masked(text: Tokens, gaps: list[Gap], run: Run) -> Answer:
    """Two masks stand for each phrase, and are what is read."""
    tokens, places, done = list[int](), list[int](), 0
    for gap in gaps:
        tokens += [*text[done : gap.start], *[run.context.tokenizer.mask_token_id] * 2]
        places += [len(tokens) - 2, len(tokens) - 1]
        done = gap.start + len(gap.phrase)
    return _framed((*tokens, *text[done:]), places, run)


def _framed(text: Tokens, read: range | list[int], run: Run) -> Answer:
    tokenizer = run.context.tokenizer
    return Answer((tokenizer.cls_token_id, *text, tokenizer.sep_token_id), tuple(place + 1 for place in read))
