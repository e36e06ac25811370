"""`generate`, `score`, `eval` and `merge` take CUDA's branches, and give the results of the CPU."""

import math

import pytest
import torch
from safetensors.torch import load_file

import alignkit
from tests.recorded import cases, storage
from tests.recorded.comparing import assert_close
from tests.second_device.device import second_device
from tests.second_device.training import train, with_the_rest_slow
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("in_cases_folder")

#: The common decoders, and one of each research family that has any.
DECODERS = [
    "greedy",
    "sample",
    "beam",
    "best_of_n",
    "contrastive_search",
    "neurologic",
    "das_global",
    "rag",
    "diffusion",
]


def generate(name, dtype):
    case = cases.DECODERS[name]
    overrides = {"decoder": {"name": name, **case["options"]}, "reward": case["reward"], "model.dtype": dtype}
    return alignkit.generate(case["model"], case["rows"], overrides)


def scores(run, dtype):
    return torch.tensor([row["scores"] for row in alignkit.score(run, tiny.pairs(4, seed=2), {"model.dtype": dtype})])


@pytest.mark.parametrize("name", with_the_rest_slow(cases.DECODERS, DECODERS))
def test_a_decoder_writes_the_cpus_text_in_float32_and_runs_in_bfloat16(name):
    cases.make_what_is_named(cases.DECODERS[name])
    with second_device() as device:
        idle = device.peak
        assert_close(generate(name, "float32"), storage.read("decoders")[name])
        assert device.peak > idle
        assert [bool(row["completion"]) for row in generate(name, "bfloat16")] == [True, True]


@pytest.mark.parametrize("case", ["dpo", "reward_model"])
def test_what_bfloat16_exports_gives_the_same_scores_on_both_devices(case, tmp_path):
    with second_device():
        train(case, tmp_path / "run", {"model.dtype": "bfloat16"})
        in_float32, in_bfloat16 = scores(tmp_path / "run", "float32"), scores(tmp_path / "run", "auto")
    expected = scores(tmp_path / "run", "float32")
    torch.testing.assert_close(in_float32, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(in_bfloat16, expected, atol=0.1, rtol=0.01)
    assert not torch.equal(in_bfloat16, in_float32)


def test_merging_gives_the_weights_of_the_cpu(tmp_path):
    run = cases.finished_run("dpo")
    alignkit.merge(run, out=tmp_path / "cpu", dtype="float32")
    with second_device():
        alignkit.merge(run, out=tmp_path / "device", dtype="float32")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("device", "cpu")))


def test_eval_measures_in_bfloat16_what_the_cpu_does(tmp_path):
    models = {"base": "model", "tuned": str(cases.finished_run("dpo"))}
    overrides = {
        "metrics": ["seq_rep_1", "perplexity", "kl", "reward", "preference_accuracy", "coherence", "sample_perplexity"],
        "reward": str(cases.finished_run("reward_model")),
        "coherence_model": "encoder",
        "fluency_model": "model",
        "decoder": {"max_new_tokens": 4},
    }

    def measure(folder):
        systems = alignkit.eval(models, "held_out.jsonl", overrides, out=tmp_path / folder)["systems"]
        return {name: metric["value"] for name, metric in systems["tuned"]["figures"].items()}

    expected = measure("cpu")
    with second_device():
        actual = measure("device")
    assert set(actual) == set(expected) >= set(overrides["metrics"])
    assert all(map(math.isfinite, actual.values()))
    # Rounding may change what is generated, but hardly the likelihood of given text.
    assert actual["perplexity"] == pytest.approx(expected["perplexity"], rel=0.02)
    assert actual["perplexity"] != expected["perplexity"]
