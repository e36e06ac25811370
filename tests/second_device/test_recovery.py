"""A device that really runs out of memory, and one without native bfloat16."""

from contextlib import nullcontext

import pytest
import torch

import alignkit
from alignkit import UserError
from alignkit.api.train.precision import model_options
from alignkit.config.schema import Recipe
from alignkit.core.ranks import Ranks
from alignkit.engine.trainer import Trainer
from tests.second_device.device import second_device
from tests.support import runs

T4 = (7, 5)


@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_a_run_fits_itself_into_two_thirds_of_the_memory(recipe, online, method, monkeypatch):
    if method == "grpo":
        recipe = online | {"method": {"name": "grpo", "num_generations": 4}}
    recipe["train"] |= {"global_batch_size": 10, "max_steps": 2, "micro_batch_tokens": 4096}
    needed = []

    def train(self, original=Trainer.train):
        at_rest = device.allocated
        device.reset_peak()
        if needed:
            device.capacity = at_rest + needed[0] * 2 // 3
        original(self)
        needed.append(device.peak - at_rest)

    monkeypatch.setattr(Trainer, "train", train)
    with second_device() as device:
        assert "lowered_budgets" not in alignkit.train(recipe, {"output_dir": "whole"})
        summary = alignkit.train(recipe)
    assert summary["micro_batch_tokens"] == summary["lowered_budgets"]["micro_batch_tokens"] < 4096
    runs.assert_same_run("run", "whole", atol=3e-5)


def test_auto_is_float16_on_a_t4_and_follows_float32(recipe):
    recipe["train"]["max_steps"] = 1
    alignkit.train(recipe, {"output_dir": "float32"})
    with second_device(capability=T4):
        assert alignkit.train(recipe, {"model.dtype": "auto"})["dtype"] == "float16"
    assert runs.metrics("run")[0]["grad_norm"] == pytest.approx(runs.metrics("float32")[0]["grad_norm"], rel=0.02)


@pytest.mark.parametrize(("began_on_t4", "dtype"), [(False, "float32"), (True, "float16")])
def test_a_resumed_run_on_a_t4_keeps_the_precision_that_it_began_in(recipe, began_on_t4, dtype):
    recipe["model"]["dtype"] = "auto"
    recipe["train"]["save_steps"] = 1
    with second_device(capability=T4) if began_on_t4 else nullcontext(), runs.stopped_after(2):
        alignkit.train(recipe)
    with second_device(capability=T4):
        assert alignkit.train(recipe)["dtype"] == dtype


def test_zero_takes_float32_on_a_t4_and_refuses_float16(recipe, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    ranks = Ranks()
    ranks.device = torch.device("cuda")
    with second_device(capability=T4):
        recipe["model"]["dtype"] = "auto"
        assert model_options(Recipe.parse(recipe), ranks).dtype == "float32"
        recipe["model"]["dtype"] = "float16"
        with pytest.raises(UserError, match=r"float16 does not work under ZeRO.* Launch with DDP or FSDP"):
            model_options(Recipe.parse(recipe), ranks)
