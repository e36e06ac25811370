"""Running out of memory on one process: the work is done again in smaller pieces, with the same result."""

import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import alignkit
from alignkit import UserError
from alignkit.core.ranks import Ranks
from alignkit.decoding.sample import Sample
from alignkit.distributed.context import DistributedContext
from alignkit.methods.preference.dpo import DPO
from alignkit.models.out_of_memory import generate_in_batches, is_out_of_memory
from alignkit.models.policy import Policy
from tests.support import runs, short_of_memory
from tests.support.short_of_memory import fail

LIMITED = f"{short_of_memory.__file__}:Limited"
LIMITED_PPO = f"{short_of_memory.__file__}:LimitedPPO"


def checkpoints():
    return sorted(path.name for path in Path("run/checkpoints").glob("*"))


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_step_is_done_again_with_a_smaller_budget(recipe, in_backward, caplog):
    recipe["train"]["activation_checkpointing"] = in_backward
    assert "lowered_budgets" not in alignkit.train(recipe, {"output_dir": "whole"})
    method = {"name": LIMITED, "limit": 150, "first_step": 1, "in_backward": in_backward}
    summary = alignkit.train(recipe | {"method": method})
    runs.assert_same_run("run", "whole")
    budget = summary["micro_batch_tokens"]
    assert budget <= 150
    assert runs.summary("run")["lowered_budgets"] == {"micro_batch_tokens": budget}
    assert caplog.text.count(f"Going on with micro_batch_tokens={budget},") == 1


def test_the_second_try_has_the_dropout_of_a_run_with_that_budget(recipe):
    recipe["model"]["lora"]["lora_dropout"] = 0.3
    recipe["train"]["max_steps"] = 1
    budget = alignkit.train(recipe | {"method": {"name": LIMITED, "limit": 150}})["micro_batch_tokens"]
    alignkit.train(recipe, {"train.micro_batch_tokens": budget, "output_dir": "small"})
    torch.testing.assert_close(runs.weights("run"), runs.weights("small"), atol=1e-7, rtol=0)


def test_the_failed_pass_is_freed_before_the_next(recipe, monkeypatch):
    activations = []
    is_freed = []

    def objective(self, model, batch, original=DPO.objective):
        is_freed.extend(activation() is None for activation in activations)
        terms = original(self, model, batch)
        if not activations:
            cycle = [model.last_states([(3, 4)])]
            cycle.append(cycle)
            activations.append(weakref.ref(cycle[0]))
            fail()
        return terms

    monkeypatch.setattr(DPO, "objective", objective)
    alignkit.train(recipe, ["train.max_steps=1"])
    assert is_freed and all(is_freed)


def test_the_failed_pass_is_freed_before_the_ranks_hear_of_it(recipe, monkeypatch):
    events = []

    def all_reduce(self, values, original=DistributedContext.all_reduce):
        if values.tolist() == [1]:
            events.append("failure reported")
        return original(self, values)

    monkeypatch.setattr(DistributedContext, "all_reduce", all_reduce)
    monkeypatch.setattr("alignkit.models.out_of_memory._free_failed_pass", lambda: events.append("freed"))
    alignkit.train(recipe | {"method": {"name": LIMITED, "limit": 150}}, ["train.max_steps=1"])
    assert events[:2] == ["freed", "failure reported"]


def test_generation_and_passes_without_gradients_recover(online):
    online["train"] |= {"max_steps": 2, "global_batch_size": 8}
    alignkit.train(online, {"output_dir": "whole"})
    summary = alignkit.train(online | {"method": {"name": LIMITED_PPO, "limit": 60}})
    assert set(summary["lowered_budgets"]) == {"generation_tokens", "micro_batch_tokens"}
    assert runs.samples("run") == runs.samples("whole")
    runs.assert_same_run("run", "whole", atol=3e-5)


def test_the_generate_command_recovers(llama, monkeypatch):
    prompts = ["one", "two words", "three more words", "a", "the last prompt"]
    options = {"decoder": {"name": "sample", "max_new_tokens": 5}}
    expected = alignkit.generate(llama, prompts, options)

    def decode(self, policy, context, requests, original=Sample.decode):
        return fail() if len(requests) > 2 else original(self, policy, context, requests)

    monkeypatch.setattr(Sample, "decode", decode)
    assert alignkit.generate(llama, prompts, options) == expected
    monkeypatch.setattr(Sample, "decode", fail)
    with pytest.raises(UserError, match=r"one prompt alone does not fit.*Lower decoder\.max_new_tokens"):
        alignkit.generate(llama, prompts, options)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=12).map(sorted), st.integers(50, 300))
def test_every_request_is_generated_once_and_in_order(sizes, capacity):
    runner = SimpleNamespace(host=SimpleNamespace(lowered_budgets={}, generates_alone=True), ranks=Ranks())
    keys = list(range(len(sizes)))

    def generate(batch):
        return fail() if len(batch) * sizes[batch[-1]] > capacity else batch

    results = generate_in_batches(runner, [keys[:7], keys[7:]], sizes.__getitem__, generate)
    assert [key for _, batch in results for key in batch] == keys


def test_a_row_that_does_not_fit_alone_is_named_and_the_last_step_is_saved(recipe, monkeypatch):
    def score(self, *args, original=Policy.score, **kwargs):
        if Path("run/metrics.jsonl").exists() and len(runs.metrics("run")) == 2:
            fail()
        return original(self, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(UserError) as error:
        patch.setattr(Policy, "score", score)
        alignkit.train(recipe)
    error.match(r"not fit alone \(\S+pairs\.jsonl, line \d+\).* lower data\.max_length\..* Step 2 is saved\.")
    assert checkpoints() == ["step-00000002"]
    alignkit.train(recipe)
    alignkit.train(recipe, {"output_dir": "whole"})
    runs.assert_same_run("run", "whole")


def test_an_optimizer_step_that_fails_is_neither_done_again_nor_saved(recipe, monkeypatch):
    calls = []

    def step(self, original=torch.optim.AdamW.step):
        calls.append(original(self))
        if len(calls) == 2:
            fail()

    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    with pytest.raises(UserError, match="optimizer's state does not fit"):
        alignkit.train(recipe)
    assert len(calls) == 2
    assert checkpoints() == []


def test_what_counts_as_running_out_of_memory():
    with pytest.raises(RuntimeError) as on_cpu:
        torch.empty(1 << 58, dtype=torch.uint8)
    assert is_out_of_memory(on_cpu.value)
    assert is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
    assert not is_out_of_memory(UserError("The reward function raised 'out of memory'."))
