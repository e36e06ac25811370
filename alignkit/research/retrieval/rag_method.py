from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Literal

import torch

from alignkit.config.schema import ComponentConfig, Eval, Recipe, UnnamedConfig
from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group
from alignkit.core.terms import Loss, Term, Terms, answers, rows
from alignkit.data.selection import ANSWERED, RowNeeds
from alignkit.engine.component import Component, Setup
from alignkit.engine.learner import Update
from alignkit.engine.method import Method, Updates
from alignkit.engine.run import Run
from alignkit.models.policy import Policy
from alignkit.research.retrieval.component import RetrieverComponent
from alignkit.research.retrieval.losses import marginal_nll
from alignkit.research.retrieval.prompts import Retrieving, asked, query_of
from alignkit.research.retrieval.retriever import RETRIEVER


class RAGMethod(Retrieving, Method):
    """Retrieval-augmented generation (Lewis et al., 2020): train generator and query encoder on a frozen index."""

    paper = "2005.11401"
    learning_rates = (2e-4, 2e-5)
    example_options: ClassVar[Mapping[str, str]] = {"index": "index"}

    mode: Literal["sequence", "token"] = "sequence"
    """Marginalise over the passages once for the whole answer, or for each of its tokens."""

    @property
    def rows(self) -> RowNeeds:
        return RowNeeds(ANSWERED, answers="best", keep_row=True, prompted=True)

    def create_components(self, setup: Setup) -> list[Component]:
        return [RetrieverComponent(setup, self)]

    def evaluation_options(self, recipe: Recipe) -> Eval:
        """The run's evaluation retrieves as its training does, unless the recipe names another decoder."""
        asked = recipe.eval.decoder
        if asked.name != "rag" and not isinstance(asked, UnnamedConfig):
            return recipe.eval
        decoder = ComponentConfig(name="rag", **self.model_dump() | asked.options)
        return recipe.eval.model_copy(update={"decoder": decoder})

    @classmethod
    def usage_example(cls, name: str, trust_remote_code: bool) -> str:
        return (
            "import alignkit\n\n"
            f'name = "{name}"\n'
            'alignkit.index("path/to/documents", {"encoder": "the/encoder/of/its/training"}, out="index")\n'
            'print(alignkit.generate(name, ["A question"], {"decoder": {"name": "rag", "index": "index"}}))'
        )

    def updates(self, batch: Batch, run: Run) -> Updates:
        index = run.component(RetrieverComponent).index
        queries = run.policy.measure(batch, _queries)["queries"].values
        numbers = index.search(queries.numpy(), self.num_passages)
        groups = [self._reading(*row, run) for row in zip(batch.groups, numbers.tolist(), strict=True)]
        vectors = torch.from_numpy(index.vectors(numbers.ravel()))
        yield Update(run.policy, Batch(groups).attach(answers, passage=vectors), self.objective)

    def objective(self, model: Policy, batch: Batch) -> Terms:
        queries = _queries(model, batch)["queries"].values  # [rows, hidden]
        cosines = (batch["passage"] * queries[batch.owners]).sum(1).view(len(batch), -1)  # [rows, passages]
        weights = (cosines / self.retrieval_temperature).log_softmax(1)
        logp = model.score(batch).token_logp.split([len(g.answers) * _answer_tokens(g) for g in batch.groups])
        nll = [
            marginal_nll(w, own.view(len(w), -1), self.mode == "token") for w, own in zip(weights, logp, strict=True)
        ]
        return {
            "loss": Loss(torch.stack(nll), rows, over=_answer_tokens),
            "retrieval/entropy": Term(-(weights.exp() * weights).sum(1), rows),
        }

    def _reading(self, group: Group, numbers: list[int], run: Run) -> Group:
        """One sequence for each passage, in which the answer alone is scored. Passages get at least half the room."""
        index = run.component(RetrieverComponent).index
        example, own = asked(group.row), group.answers[-1]
        answer = own.cut((run.max_length - len(group.prompt) + 1) // 2) or own
        # Where a token merges across the prompt's end, the answer begins with it.
        merged = max(len(run.renderer.prompt(example)) - len(group.prompt), 0)
        texts = []
        for number in numbers:
            passage, most = index.passage(number).titled, run.max_length - len(answer.tokens)
            prompt = run.renderer.prompt(self.augmented(run.renderer, example, [passage], most)[0])
            prompt = prompt[: max(len(prompt) - merged, 1)]
            texts.append((prompt + answer.tokens, [len(prompt) + i for i in answer.scored]))
        return replace(group, prompt=(), answers=tuple(Answer(text, tuple(mask)) for text, mask in texts))


def _queries(model: Policy, batch: Batch) -> Terms:
    return {"queries": Term(model.auxiliary[RETRIEVER]([query_of(group.row) for group in batch.groups]), rows)}


def _answer_tokens(group: Group) -> int:
    return len(group.answers[0].scored)
