"""A reward model that starts from a classifier with two labels, on two processes."""

import pytest

import alignkit
from tests.models.test_loading import save_classifier
from tests.support import runs
from tests.support.launching import launch_jobs, strict_zero

pytestmark = pytest.mark.distributed

CASES = {
    "causal": {"model.name": "llama"},
    "causal_full": {"model.name": "llama", "model.lora": None},
    "encoder": {"model.name": "bert"},
    "encoder_full": {"model.name": "bert", "model.lora": None},
}


@pytest.mark.slow
def test_zero3_draws_the_same_new_head_as_one_process(recipe):
    recipe["method"] = {"name": "reward_model"}
    for architecture in ("llama", "bert"):
        save_classifier(architecture, architecture, labels=2)
    jobs = [
        {"case": case, "recipe": recipe, "overrides": overrides | {"output_dir": f"two/{case}"}}
        for case, overrides in CASES.items()
    ]
    assert launch_jobs(strict_zero(3), jobs) == {}

    for case, overrides in CASES.items():
        alignkit.train(recipe, overrides | {"output_dir": f"one/{case}"})
        summary = runs.summary(f"two/{case}")
        assert (summary["backend"], summary["world_size"]) == ("zero3", 2)
        runs.assert_same_run(f"two/{case}", f"one/{case}", all_learn=False)
