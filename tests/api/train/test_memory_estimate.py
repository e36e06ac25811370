"""What `check` says of memory. `benchmarks/memory.py` compares it with measured peaks."""

from pathlib import Path

import pytest
import transformers

import alignkit
from alignkit import UserError
from tests.support import tiny

#: Llama 2 7B: its weights, those in its layers' matrices, and a rank-16 adapter on them.
WEIGHTS, MATRICES, ADAPTER = 6_738_415_616, 32 * (4 * 4096**2 + 3 * 4096 * 11008), 39_976_960


@pytest.fixture
def parts(recipe, tmp_path, no_weights):
    transformers.LlamaConfig(eos_token_id=[2, 4]).save_pretrained("7b")
    tiny.tokenizer().save_pretrained("7b")
    Path("7b/model.safetensors").touch()
    recipe["model"] = {"name": "7b"}
    return lambda *overrides, **launch: alignkit.check(recipe, overrides, gpu_memory=80, **launch).memory.parts_mb


def megabytes(count):
    return pytest.approx(count / 2**20, rel=0.01)


def test_weights_and_optimizer_state_are_those_worked_out_on_paper(parts):
    assert parts()["weights"] == megabytes(2 * WEIGHTS + 4 * ADAPTER)
    assert parts()["gradients and optimizer"] == megabytes(12 * ADAPTER)
    assert parts(backend="zero3", num_processes=8)["weights"] == megabytes(2 * (WEIGHTS + ADAPTER) / 8)
    nf4 = MATRICES * (0.5 + 1 / 64) + 2 * (WEIGHTS - MATRICES) + 4 * ADAPTER
    assert parts("model.quantization=nf4")["weights"] == megabytes(nf4)
    assert parts("model.lora=null")["gradients and optimizer"] == megabytes(12 * WEIGHTS)
    assert parts("train.activation_checkpointing=true")["activations"] < parts()["activations"] / 5


def test_8_bit_moments_take_two_bytes_and_their_scales_except_for_the_embedding(parts):
    embedding = 32000 * 4096
    moments = (2 + 8 / 256) * (WEIGHTS - embedding) + 8 * embedding
    estimate = parts("model.lora=null", "train.optim=adamw_8bit")
    assert estimate["gradients and optimizer"] == megabytes(4 * WEIGHTS + moments)


def test_a_judge_is_whole_on_every_rank(parts, recipe):
    judged = parts(f"data.eval={recipe['data']['train']}", "eval.judge=7b", backend="zero3", num_processes=8)
    assert judged["judges and embedders"] == megabytes(2 * (WEIGHTS - 32000 * 4096))


def test_each_zero_stage_needs_less(parts):
    totals = [
        sum(parts("model.lora=null", backend=b, num_processes=8).values()) for b in ("ddp", "zero1", "zero2", "zero3")
    ]
    assert totals == sorted(set(totals), reverse=True)


def test_what_cannot_work_is_refused_or_warned_of(parts, recipe):
    with pytest.raises(UserError, match="cannot shard quantised"):
        parts("model.quantization=nf4", backend="zero3", num_processes=2)
    assert alignkit.check(recipe, gpu_memory=80).warnings == []
    report = str(alignkit.check(recipe, gpu_memory=12, num_processes=8))
    assert "may not fit" in report and "some idle" in report


@pytest.mark.parametrize(
    "model", [{"chat_template": tiny.TEMPLATE}, {"lora": {"modules_to_save": ["lm_head"]}}], ids=["rows", "whole"]
)
def test_check_warns_of_trained_embeddings(model, recipe, tmp_path):
    if "chat_template" in model:
        recipe["model"]["name"] = tiny.save_model(tmp_path / "base", template=None)
    (warning,) = alignkit.check(recipe, {"model": model}).warnings
    assert "vLLM" in warning
