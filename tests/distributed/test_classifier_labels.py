"""A reward model that starts from a classifier with two labels, on two processes."""

import pytest
import torch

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
        torch.testing.assert_close(runs.weights(f"two/{case}"), runs.weights(f"one/{case}"), atol=1e-4, rtol=0)
        losses = [[line["loss"] for line in runs.metrics(f"{folder}/{case}")] for folder in ("two", "one")]
        assert losses[0] == pytest.approx(losses[1], abs=1e-4)
