from dataclasses import replace

from pydantic import PositiveFloat

from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group
from alignkit.core.terms import Loss, Term, Terms, pairs
from alignkit.engine.learner import Update
from alignkit.engine.method import Updates
from alignkit.engine.run import Run
from alignkit.losses.preference import bradley_terry, log_odds
from alignkit.methods.preference.pairwise import PairwiseMethod, chosen_tokens, pair_metrics
from alignkit.models.policy import Policy


class ORPO(PairwiseMethod):
    """Odds Ratio Preference Optimization (Hong et al., 2024): SFT and preference in one stage, with no reference."""

    paper = "2403.07691"
    learning_rates = (5e-5, 5e-6)

    beta: PositiveFloat = 0.1
    """The weight of the odds-ratio term; the paper's lambda."""
    completion_only_loss: bool = False
    """Leave the prompt out of the cross-entropy term. TRL has it in."""

    def updates(self, batch: Batch, run: Run) -> Updates:
        yield Update(run.policy, batch, self.objective)

    def objective(self, model: Policy, batch: Batch) -> Terms:
        # Each prompt is scored as one more answer to its own first token; the tree holds its tokens only once.
        with_prompt = [] if self.completion_only_loss else [i for i, g in enumerate(batch.groups) if g.prompt[1:]]
        prompts = [Group(g.prompt[:1], (Answer(g.prompt[1:]),)) for g in (batch.groups[i] for i in with_prompt)]
        logp, scored = model.score(replace(batch, groups=[*batch.groups, *prompts])).logp.tensor_split(
            [len(batch.answers)]
        )
        prompt_logp = logp.new_zeros(len(batch))
        prompt_logp[with_prompt] = scored

        nll = -(logp + prompt_logp[batch.owners])[batch.winners]  # [pairs]
        mean_logp = logp / batch.lengths
        margin = batch.margins(log_odds(mean_logp))
        return pair_metrics(batch, self.beta * mean_logp, mean_logp) | {
            "nll_loss": Loss(
                nll, pairs, over=chosen_tokens if self.completion_only_loss else _prompt_and_chosen_tokens
            ),
            "log_odds_ratio": Loss(-bradley_terry(margin), pairs, weight=-self.beta),
            "log_odds_chosen": Term(margin, pairs),
        }


def _prompt_and_chosen_tokens(group: Group) -> int:
    return chosen_tokens(group) + pairs(group) * (len(group.prompt) - 1)
