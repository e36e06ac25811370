"""Added tokens on two processes."""

from pathlib import Path

import pytest

import alignkit
from tests.models.test_added_tokens import SIZE, TOKENS, planned
from tests.support import runs, tiny
from tests.support.launching import CONFIGS, launch_jobs, strict_zero

pytestmark = pytest.mark.distributed

CASES = {
    "untied": {},
    "tied": {"model.name": "tied"},
    "full": {"model.name": "tied", "model.lora": None},
    "spare_rows": {"model.name": "spare", "model.lora": None},
    "reward_model": {"method": "reward_model"},
    "grpo": {"method": {"name": "grpo", "num_generations": 2}, "reward": "rm", "decoder.max_new_tokens": 3},
}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero3"])
def test_two_processes_train_the_same_rows_as_one(backend, recipe):
    recipe["model"]["add_tokens"] = TOKENS
    recipe["data"]["train"] = tiny.write_rows("planned.jsonl", planned(7))
    recipe["train"]["save_steps"] = 1
    tiny.save_model("tied", tie_word_embeddings=True)
    tiny.save_model("spare", vocab_size=SIZE + 8)
    alignkit.train(recipe, {"method": "reward_model", "output_dir": "rm"})

    jobs = [
        {"case": case, "recipe": recipe, "overrides": overrides | {"output_dir": f"two/{case}"}}
        for case, overrides in CASES.items()
    ]
    jobs.insert(0, jobs[0] | {"stop": 2})  # the first case is stopped and resumed
    config = strict_zero(3) if backend == "zero3" else CONFIGS / f"{backend}.yaml"
    assert launch_jobs(config, jobs, ALIGNKIT_CACHE=str(Path("cold").resolve())) == {}

    for case, overrides in CASES.items():
        alignkit.train(recipe, overrides | {"output_dir": f"one/{case}"})
        summary = runs.summary(f"two/{case}")
        assert (summary["backend"], summary["world_size"]) == (backend, 2)
        runs.assert_same_run(f"two/{case}", f"one/{case}")
