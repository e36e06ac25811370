import torch
from pydantic import Field

from alignkit.core.batch import Batch
from alignkit.core.groups import Group
from alignkit.core.terms import Loss, Terms, answers, tokens
from alignkit.methods.likelihood.sft import SFT
from alignkit.models.policy import Policy
from alignkit.research.contrastive.losses import state_contrast


class SimCTG(SFT):
    """SimCTG (Su et al., 2022): SFT that also keeps the hidden states of an answer's tokens apart."""

    paper = "2202.06417"

    margin: float = Field(0.5, ge=0, le=2)
    """How far below 1 the cosine between two states should be; the paper's rho. 0 is SFT."""

    def objective(self, model: Policy, batch: Batch) -> Terms:
        scores = model.score(batch)
        contrast = [state_contrast(states, self.margin) for states in scores.hidden.split(batch.lengths.tolist())]
        return {
            "nll_loss": Loss(-scores.token_logp, tokens),
            "contrastive_loss": Loss(torch.stack(contrast), answers, over=_token_pairs),
        }


def _token_pairs(group: Group) -> int:
    return sum(len(answer.scored) * (len(answer.scored) - 1) for answer in group.answers)
