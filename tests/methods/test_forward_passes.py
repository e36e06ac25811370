"""A method makes no forward pass, and loads no model, that its loss does not need."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

import alignkit
from alignkit.engine.reference import Reference
from alignkit.engine.trainer import Trainer
from alignkit.extend import GRPO
from alignkit.models.policy import Policy
from tests.support import runs

TWO_STEPS = {"train.max_steps": 2, "train.micro_batch_tokens": 10_000, "decoder.max_new_tokens": 3}


@contextmanager
def counted_passes():
    """Count the scoring passes of the training steps: the `reference` model's, and the policy's by their gradient."""
    counts = Counter()
    models = []
    score, running, apply_updates = Policy.score, Reference.running, Trainer._apply_updates

    def count_score(self, *arguments, **options):
        if models:
            counts["trained" if torch.is_grad_enabled() else models[-1]] += 1
        return score(self, *arguments, **options)

    @contextmanager
    def using(model):
        models.append(model)
        yield
        models.pop()

    @contextmanager
    def run_reference(self):
        with using("reference" if models else None), running(self) as runner:
            yield runner

    def run_step(self, *arguments):
        with using("policy"):
            return apply_updates(self, *arguments)

    with (
        patch.object(Policy, "score", count_score),
        patch.object(Reference, "running", run_reference),
        patch.object(Trainer, "_apply_updates", run_step),
    ):
        yield counts
    del counts[None]


@pytest.mark.parametrize(
    ("method", "passes_of_a_step"),
    [
        ({"name": "grpo"}, {"trained": 1}),
        ({"name": "grpo", "beta": 0.1}, {"trained": 1, "reference": 1}),
        ({"name": "rloo", "beta": 0}, {"trained": 1}),
        ({"name": "rloo", "beta": 0, "num_iterations": 2}, {"trained": 2, "policy": 1}),
        ({"name": "rloo"}, {"trained": 1, "policy": 1, "reference": 1}),
        ({"name": "ppo", "kl_coef": 0, "adap_kl_ctrl": True}, {"trained": 2, "policy": 1}),
    ],
    ids=str,
)
def test_a_step_makes_only_the_passes_that_it_needs_and_equals_one_that_makes_all(method, passes_of_a_step, online):
    options = TWO_STEPS | {"method": method | {"num_generations": 3}}
    with counted_passes() as counts:
        alignkit.train(online, options)
    assert counts == {name: 2 * count for name, count in passes_of_a_step.items()}

    # A KL limit that is never reached takes the policy's and the reference model's pass before each step.
    with counted_passes() as counts:
        alignkit.train(online, options | {"method.max_kl": 1e6, "output_dir": "all"})
    assert counts == {"trained": 2 * passes_of_a_step["trained"], "policy": 2, "reference": 2}
    runs.assert_same_run("run", "all")
    line, full_line = runs.metrics("run")[1], runs.metrics("all")[1]
    assert abs(full_line["objective/kl"]) > 1e-3
    if "reference" not in passes_of_a_step:
        del full_line["objective/kl"]
    assert line == pytest.approx(full_line, abs=1e-5)


@pytest.mark.parametrize("method", [{"name": "ppo", "kl_coef": 0}, {"name": "rloo", "beta": 0}], ids=str)
def test_without_a_kl_penalty_no_frozen_copy_is_loaded(method, online):
    with runs.recorded() as seen:
        alignkit.train(online, TWO_STEPS | {"method": method, "model.lora": None})
    assert "reference" not in seen.run.policy.network.auxiliary


def test_an_estimator_of_ones_own_gets_the_log_probabilities_of_both_models(online):
    class KLInAdvantages(GRPO):
        def compute_advantages(self, rewards, batch, run):
            kl = batch.sum(batch["old_logp"] - batch["reference_logp"])
            run.log({"own_kl": kl.mean()})
            return super().compute_advantages(rewards - kl, batch, run)

    method = KLInAdvantages(beta=0.1, num_generations=3)
    alignkit.train(online | {"method": method}, TWO_STEPS)
    line = runs.metrics("run")[1]
    assert line["own_kl"] == line["objective/kl"] != 0
