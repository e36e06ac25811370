"""One of two processes runs out of memory, or overflows float16."""

import re
from pathlib import Path

import pytest

import alignkit
from tests.support import runs, short_of_memory
from tests.support.launching import CONFIGS, accelerate, launch_jobs, started, strict_zero

pytestmark = pytest.mark.distributed

LIMITED = {"name": f"{short_of_memory.__file__}:Limited", "limit": 100, "first_step": 1}
LIMITED_PPO = {"name": f"{short_of_memory.__file__}:LimitedPPO", "limit": 60}
OVERFLOWING = {"name": f"{short_of_memory.__file__}:Overflowing", "max_scale": 1000}


def job(case, recipe, overrides):
    return {"case": case, "recipe": recipe, "overrides": overrides | {"output_dir": case}}


def assert_float16_follows_one_process(recipe):
    alignkit.train(recipe, {"model.dtype": "float16", "output_dir": "one_float16"})
    for line, expected in zip(runs.metrics("float16"), runs.metrics("one_float16"), strict=True):
        assert line["loss_scale"] == 512
        assert line["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.02)


def test_under_ddp_the_ranks_recover_together(recipe, online):
    recipe["train"] |= {"global_batch_size": 8, "max_steps": 3}
    jobs = [
        job("dpo", recipe | {"method": LIMITED}, {}),
        job("ppo", online | {"method": LIMITED_PPO}, {"train.max_steps": 1}),
        job("float16", recipe | {"method": OVERFLOWING}, {"model.dtype": "float16"}),
    ]
    assert launch_jobs(CONFIGS / "ddp.yaml", jobs) == {}
    assert (runs.summary("dpo")["backend"], runs.summary("dpo")["world_size"]) == ("ddp", 2)
    assert runs.summary("dpo")["micro_batch_tokens"] < 512
    assert runs.summary("ppo")["lowered_budgets"]["micro_batch_tokens"] < 512

    alignkit.train(recipe, {"output_dir": "one_dpo"})
    runs.assert_same_run("dpo", "one_dpo", atol=3e-5)
    alignkit.train(online, {"output_dir": "one_ppo", "train.max_steps": 1})
    runs.assert_same_run("ppo", "one_ppo", atol=3e-5)
    assert_float16_follows_one_process(recipe)


@pytest.mark.parametrize(
    "backend", ["zero3", pytest.param("zero2", marks=pytest.mark.slow), pytest.param("fsdp", marks=pytest.mark.slow)]
)
def test_sharded_ranks_save_the_last_step_and_name_a_budget_that_works(recipe, backend):
    recipe["train"] |= {"global_batch_size": 5, "max_steps": 3}
    runs.write_recipe("recipe.yaml", recipe | {"method": LIMITED | {"first_step": 2}})
    config = CONFIGS / "fsdp.yaml" if backend == "fsdp" else strict_zero(int(backend[-1]))
    with started(accelerate(config, "-m", "alignkit", "train", "recipe.yaml")) as launcher:
        assert launcher.finish(240) != 0
        log = launcher.log()
    advice = re.search(r"rank 1: Out of memory\..* with (train\.micro_batch_tokens=\d+) .* Step 2 is saved\.", log)
    assert advice, log[-5000:]
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000002"]

    assert "lowered_budgets" not in alignkit.train("recipe.yaml", [advice[1]])
    alignkit.train(recipe, {"output_dir": "whole"})
    runs.assert_same_run("run", "whole", atol=3e-5)


@pytest.mark.slow
def test_float16_under_fsdp(recipe):
    jobs = [job("float16", recipe | {"method": OVERFLOWING}, {"model.dtype": "float16"})]
    assert launch_jobs(CONFIGS / "fsdp.yaml", jobs) == {}
    assert (runs.summary("float16")["backend"], runs.summary("float16")["world_size"]) == ("fsdp", 2)
    assert_float16_follows_one_process(recipe)


@pytest.mark.slow
def test_a_failure_in_the_gradient_exchange_saves_the_last_step(recipe):
    runs.write_recipe("recipe.yaml", recipe | {"method": f"{short_of_memory.__file__}:FailingExchange"})
    with started(accelerate(CONFIGS / "ddp.yaml", "-m", "alignkit", "train", "recipe.yaml")) as launcher:
        assert launcher.finish(240) != 0
        log = launcher.log()
    assert re.search(r"rank 1: Out of memory\..* Step 1 is saved\.", log), log[-5000:]
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000001"]
