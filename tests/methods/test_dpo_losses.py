"""DPO's variants against TRL's `DPOTrainer`. TRL reads the pairs at once, and alignkit in several micro-batches."""

import re
from typing import get_args

import pytest
import torch
from trl import DPOConfig, DPOTrainer

import alignkit
from alignkit import UserError
from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group
from alignkit.losses import dpo as variants
from alignkit.methods.preference.dpo import DPO, LossType
from alignkit.methods.preference.shared_length import cut_to_shared_length, sum_to_shared_length
from tests.methods.test_against_trl import ROWS, assert_agree, ours, theirs
from tests.support import runs, tiny

MARGIN_LOSSES = ["sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "udpo", "discopop"]
CASES = [
    {"loss_type": ["sigmoid_norm"], "beta": 2.0},
    {"loss_type": ["udpo"], "label_smoothing": 0.3},
    {"loss_type": ["exo_pair"], "label_smoothing": 0.01},
    {"loss_type": ["discopop"], "discopop_tau": 0.4},
    {"loss_type": ["nca_pair"]},
    {"loss_type": ["bco_pair"]},
    {"loss_type": ["sppo_hard"], "loss_weights": [0.02]},
    {"loss_type": ["apo_zero"]},
    {"loss_type": ["apo_down"]},
    {"loss_type": ["aot"], "label_smoothing": 0.1},
    {"loss_type": ["aot_unpaired"], "label_smoothing": 0.1},
    {"loss_type": ["aot", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 0.5], "ld_alpha": 0.3},
    {"loss_type": MARGIN_LOSSES, "f_divergence_type": "js_divergence", "ld_alpha": 0.0},
    {"loss_type": ["sigmoid"], "f_divergence_type": "forward_kl", "beta": 0.01},
    {"loss_type": ["sigmoid"], "f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.7},
    {"loss_type": ["sigmoid", "apo_zero"], "loss_weights": [300.0, 200.0], "use_weighting": True},
]


@pytest.mark.parametrize("options", CASES, ids=lambda options: "+".join([*options["loss_type"], *list(options)[1:]]))
def test_the_loss_and_its_gradient_are_trls(options, llama):
    rows = tiny.pairs(ROWS)
    options = {"beta": 0.3} | options
    assert_agree(ours(llama, rows, {"name": "dpo", **options}), theirs(llama, rows, DPOTrainer, DPOConfig, **options))


def test_every_loss_of_the_installed_trl_is_here_and_is_compared():
    described = DPOConfig.__dataclass_fields__["loss_type"].metadata["help"]
    compared = {name for options in CASES for name in options["loss_type"]}
    assert set(re.findall(r"`'(\w+)'`", described)) == set(get_args(LossType)) == compared


def test_a_sorting_loss_with_all_weights_trained_does_not_depend_on_the_micro_batches(recipe):
    recipe["method"] |= {"loss_type": "aot_unpaired", "ld_alpha": 0.5}
    recipe["model"]["lora"] = None
    recipe["data"]["eval"] = tiny.write_rows("held_out.jsonl", tiny.pairs(5, seed=3))
    whole = alignkit.train(recipe, {"output_dir": "whole", "train.micro_batch_tokens": 10_000})
    by_row = alignkit.train(recipe, {"output_dir": "by_row", "train.micro_batch_tokens": 1})
    runs.assert_same_run("by_row", "whole", atol=1e-4)
    assert by_row["eval"]["aot_unpaired_loss"] == pytest.approx(whole["eval"]["aot_unpaired_loss"], abs=1e-3)


def test_each_pair_of_a_ranking_has_its_own_shared_length_which_counts_scored_tokens():
    best = Answer((1, 2, 3, 4, 5), mask=(0, 3, 4), score=2)
    batch = Batch([Group((0,), (best, Answer((6,), score=1), Answer((7, 8), score=0)))])
    cut = [answer.tokens for answer in cut_to_shared_length(batch).answers]
    assert cut == [(1,), (6,), (1, 2, 3, 4), (7, 8), (6,), (7,)]
    assert sum_to_shared_length(batch, batch.targets.float()).tolist() == [[1, 6], [1 + 4, 7 + 8], [6, 7]]


@pytest.mark.parametrize(
    "loss",
    [lambda m: variants.discopop(m, 0.05), lambda m: variants.exo(m, 1e-3), lambda m: variants.udpo(m, 0.4)],
    ids=["discopop", "exo", "udpo"],
)
def test_extreme_margins_have_finite_losses_and_gradients(loss):
    margin = torch.tensor([-1e4, -100.0, 0.0, 100.0, 1e4], requires_grad=True)
    values = loss(margin)
    values.sum().backward()
    assert values.isfinite().all() and margin.grad.isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": ["hinge", "hinge"], "loss_weights": [1]}, "each loss_type once"),
        ({"loss_type": ["aot", "aot_unpaired"]}, "Keep one"),
        ({"loss_type": "exo_pair"}, "without label_smoothing"),
        ({"loss_type": "apo_zero", "label_smoothing": 0.1}, "label_smoothing acts only"),
        ({"loss_type": ["sigmoid", "nca_pair"], "f_divergence_type": "forward_kl"}, "`nca_pair` is none"),
        ({"loss_type": "aot", "use_weighting": True}, "`aot` has one loss"),
        ({"loss_type": ["sigmoid", "sft"], "use_weighting": True}, "`sft` has one loss"),
        ({"discopop_tau": 0.1}, "discopop_tau acts only"),
        ({"f_alpha_divergence_coef": 0.1}, "f_alpha_divergence_coef acts only"),
        ({"loss_type": "sft", "ld_alpha": 0.5}, "ld_alpha does not act"),
        ({"ld_alpha": 1.5}, "method.ld_alpha"),
    ],
)
def test_options_that_make_no_sense_together_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        DPO.parse(options, "method")
