from dataclasses import replace
from itertools import accumulate

import torch
from pydantic import Field, NonNegativeFloat

from alignkit.config.schema import ComponentConfig
from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group
from alignkit.core.terms import Loss, Terms, rows
from alignkit.data.selection import ANSWERED, RowNeeds
from alignkit.decoding.beam import Beam
from alignkit.decoding.consensus import token_bleu
from alignkit.engine.learner import Update
from alignkit.engine.method import Method, Updates
from alignkit.engine.run import Run
from alignkit.models.policy import Policy
from alignkit.research.contrastive.losses import ranked_hinge
from alignkit.research.contrastive.projection import ProjectedLM, similarities


class CoNT(Method):
    """Contrastive Neural Text generation (An et al., 2022): SFT that also learns to rank the model's own beams."""

    paper = "2205.14690"
    learning_rates = (1e-4, 2e-5)
    default_decoder = ComponentConfig.parse(
        {"name": "beam", "num_beams": 12, "num_beam_groups": None, "max_new_tokens": 64}
    )
    decoder_classes = (Beam,)
    trained_kind = ProjectedLM

    num_candidates: int = Field(16, ge=2)
    """Answers ranked for a row: its own, then its beams, then the answers of the round's other rows."""
    margin: NonNegativeFloat = 0.01
    """The lead in similarity that is asked for each place of lead in rank."""
    min_gap: NonNegativeFloat = 0.01
    """Candidates whose BLEU-2, from 0 to 1, differs by no more than this are not compared."""

    @property
    def rows(self) -> RowNeeds:
        return RowNeeds(ANSWERED, answers="best", prompted=True)

    def updates(self, batch: Batch, run: Run) -> Updates:
        groups = []
        for i, (group, completion) in enumerate(zip(batch.groups, run.generate(batch), strict=True)):
            own, room = group.answers[-1], run.max_length - len(group.prompt)
            others = [g.answers[-1].tokens[:room] for g in (*batch.groups[i + 1 :], *batch.groups[:i])]
            pool = [t for t in dict.fromkeys([*completion.candidates, *others]) if t != own.tokens]
            wanted = [own.tokens[j] for j in own.content(run.stop_tokens)]
            rated = [
                replace(answer, score=token_bleu([answer.tokens[j] for j in answer.content(run.stop_tokens)], wanted))
                for answer in map(Answer, pool[: self.num_candidates - 1])
            ]
            groups.append(replace(group, answers=(own, *sorted(rated, key=lambda answer: -answer.score))))
        yield Update(run.policy, Batch(groups), self.objective)

    def objective(self, model: Policy, batch: Batch) -> Terms:
        similarity, (hidden, paths) = similarities(model, batch)  # [answers]
        sizes = [len(group.answers) for group in batch.groups]
        ranked = zip(similarity.split(sizes), batch.scores.split(sizes), strict=True)
        own = replace(batch, groups=[replace(group, answers=group.answers[:1]) for group in batch.groups])
        scores = model.score(own, states=(hidden, [paths[first] for first in accumulate(sizes[:-1], initial=0)]))
        return {
            "nll_loss": Loss(-scores.token_logp, _own_tokens),
            "contrastive_loss": Loss(torch.stack([ranked_hinge(*r, self.margin, self.min_gap) for r in ranked]), rows),
        }


def _own_tokens(group: Group) -> int:
    return len(group.answers[0].scored)
