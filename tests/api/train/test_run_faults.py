"""Faults that once ended a run with a wrong result and no error, or lost a run that could have gone on."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate.tracking import TensorBoardTracker
from safetensors.torch import load_file, save_file

import alignkit
from alignkit import UserError
from alignkit.api.infer import commands as inference
from alignkit.api.train import training_rows
from alignkit.core.files import atomic
from alignkit.engine.tensor_files import is_whole, save_tensors
from tests.support import runs, tiny

PROMPTS = [{"prompt": "the red cat"}, {"prompt": "a blue dog"}]
ROWS = [row | {"completion": " runs"} for row in PROMPTS]
SHORT = ["decoder.max_new_tokens=4"]


# Two commands with one output


def test_a_second_writer_is_refused_and_no_lock_is_left():
    target = Path("out/rows.jsonl")
    with atomic(target) as scratch:
        scratch.write_text("first")
        with pytest.raises(UserError, match="another job is writing"), atomic(target):
            pass
    with pytest.raises(UserError, match="exists"), atomic(target, overwrite=False):
        pass
    assert runs.snapshot("out") == {target: b"first"}


def test_what_a_killed_writer_left_blocks_nobody():
    Path("out/.folder.partial").mkdir(parents=True)
    Path("out/.folder.lock").touch()
    with atomic(Path("out/folder")) as scratch:
        scratch.mkdir()
    assert list(Path("out").iterdir()) == [Path("out/folder")]


def test_a_second_generate_leaves_the_first_one_s_journal_alone(llama):
    first = inference.stream_generations(llama, PROMPTS, SHORT, "out/rows.jsonl", False)
    rows = [next(first)]
    journal = Path("out/rows.jsonl.unfinished").read_bytes()
    with pytest.raises(UserError, match="another job is writing"):
        alignkit.generate(llama, ["other"], SHORT, out="out/rows.jsonl", overwrite=True)
    with pytest.raises(UserError, match="another job is writing"):
        alignkit.score(llama, ROWS, out="out/rows.jsonl")
    assert Path("out/rows.jsonl.unfinished").read_bytes() == journal
    rows += first
    assert list(Path("out").iterdir()) == [Path("out/rows.jsonl")]
    assert list(map(json.loads, Path("out/rows.jsonl").read_bytes().splitlines())) == rows


def test_merge_is_refused_while_another_job_writes_its_folder(recipe):
    alignkit.train(recipe)
    with atomic(Path("merged")) as scratch:
        scratch.mkdir()
        with pytest.raises(UserError, match="another job is writing"):
            alignkit.merge("run", out="merged")


# The reference model in bfloat16


def first_step(recipe, overrides):
    alignkit.train(recipe, {"model.dtype": "bfloat16", "train.max_steps": 1} | overrides)
    return runs.metrics(overrides.get("output_dir", "run"))[0]


def test_bfloat16_dpo_starts_at_ln_2_whatever_the_cache_holds(recipe):
    variants = [
        {},
        {"model.lora": None},
        {"model.lora.use_dora": True},
        {"model.lora.modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
        {"model.name": "run0"},
        {"model.name": "run0", "model.lora": None},
        {"model.name": "run3", "model.lora.modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
    ]
    losses = [first_step(recipe, variant | {"output_dir": f"run{i}"})["loss"] for i, variant in enumerate(variants)]
    assert losses == pytest.approx([math.log(2)] * len(variants), abs=1e-6)


@pytest.mark.parametrize("case", ["ppo", "grpo", "gpt2", "from an adapter"])
def test_bfloat16_without_lora_starts_at_a_kl_of_zero(case, recipe, online, tmp_path):
    overrides = {"model.lora": None}
    if case == "grpo":
        overrides["method"] = {"name": "grpo", "beta": 0.1, "num_generations": 2}
    elif case == "gpt2":
        overrides["model.name"] = tiny.save_model(tmp_path / "gpt2", "gpt2")
    elif case == "from an adapter":
        overrides["model.name"] = alignkit.train(recipe, ["output_dir=start"])["output_dir"]
    assert first_step(online, overrides)["objective/kl"] == pytest.approx(0, abs=1e-6)


# A user's code that ends early

USER_CODE = """
from alignkit.extend import PairwiseMethod, StepwiseDecoder, Update

def leave():
    raise {error}

class InObjective(PairwiseMethod):
    def updates(self, batch, run):
        yield Update(run.policy, batch, self.objective)

    def objective(self, model, batch):
        leave()

class InUpdates(InObjective):
    def updates(self, batch, run):
        leave()
        yield

class InCheck(InObjective):
    def check_backbone(self, files, limit):
        leave()

class InStep(StepwiseDecoder):
    def step(self, session, logits, generators):
        leave()

def metric(completions, **kwargs):
    leave()
"""


@pytest.mark.parametrize("error", ["StopIteration()", "SystemExit(0)"])
def test_user_code_that_ends_early_is_an_error(error, recipe, llama):
    Path("own.py").write_text(USER_CODE.format(error=error))
    Path("script.py").write_text(f"raise {error}")
    raised = f"raised {error.partition('(')[0]}"
    for method in ("own.py:InObjective", "own.py:InUpdates", "own.py:InCheck", "script.py:Method"):
        with pytest.raises(UserError, match=raised):
            alignkit.train(recipe, {"method.name": method})
        assert not Path("run/adapter").exists()
        shutil.rmtree("run", ignore_errors=True)
    with pytest.raises(UserError, match=rf"`leave` {raised}.*own\.py, line 5"):
        alignkit.generate(llama, PROMPTS, ["decoder.name=own.py:InStep"])
    with pytest.raises(UserError, match=raised):
        alignkit.eval(llama, PROMPTS, [*SHORT, "metrics=own.py:metric"], out="eval")


# Weights that are not finite


@pytest.mark.parametrize("optim", ["adamw_torch", "sgd"])
def test_a_last_step_that_overflows_is_an_error(optim, recipe):
    with pytest.raises(UserError, match=r"weights are not finite after a step with a learning rate of 1e\+38"):
        alignkit.train(recipe, {"train.learning_rate": 1e38, "train.max_steps": 1, "train.optim": optim})
    assert not Path("run/adapter").exists() and not Path("run/checkpoints").exists()


def spoilt(llama, change):
    shutil.copytree(llama, "spoilt")
    weights = load_file("spoilt/model.safetensors")
    change(weights)
    save_file(weights, "spoilt/model.safetensors", {"format": "pt"})
    return "spoilt"


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"])
def test_one_nan_weight_stops_every_command(name, llama):
    model = spoilt(llama, lambda weights: weights[name][-1, -1:].fill_(math.nan))
    for command in (
        lambda: alignkit.generate(model, PROMPTS, SHORT),
        lambda: alignkit.score(model, ROWS),
        lambda: alignkit.eval(model, PROMPTS, SHORT, out="eval"),
    ):
        with pytest.raises(UserError, match=rf"{name} of \S*spoilt is not finite"):
            command()


@pytest.mark.parametrize("decoder", ["greedy", "sample"])
def test_finite_weights_that_overflow_on_one_token_are_an_error(decoder, tmp_path):
    model = tiny.save_model(tmp_path / "gpt2", "gpt2")
    position = len(tiny.tokenizer()(PROMPTS[0]["prompt"])["input_ids"]) + 8  # past the prompt and the trials
    model = spoilt(model, lambda weights: weights["transformer.wpe.weight"][position].fill_(3e38))
    with pytest.raises(UserError, match=r"outputs of \S*spoilt are not finite"):
        alignkit.generate(model, PROMPTS[:1], [f"decoder.name={decoder}", "decoder.max_new_tokens=12"])
    with pytest.raises(UserError, match=r"outputs of \S*spoilt are not finite"):
        alignkit.score(model, [PROMPTS[0] | {"completion": " runs" * 12}])


# Damaged checkpoints


def test_one_changed_digit_in_a_checkpoint_s_state_counts_as_damage(recipe, caplog):
    with runs.stopped_after(3):
        alignkit.train(recipe, ["train.save_steps=1"])
    state = Path("run/checkpoints/step-00000002/state.json")
    state.write_text(state.read_text().replace('"policy": 2', '"policy": 7'))
    alignkit.train("run")
    assert "damaged (state.json): resuming from step-00000001" in caplog.text
    alignkit.train(recipe, ["output_dir=whole"])
    runs.assert_same_run("run", "whole")


@pytest.mark.parametrize(("old", "new"), [(b"F32", b"I32"), (b"lora_A", b"lora_B"), (b"\x80\x3f", b"\x81\x3f")])
def test_one_changed_byte_in_a_tensor_s_type_name_or_value_counts_as_damage(old, new):
    path = Path("weights.safetensors")
    save_tensors({"lora_A": torch.ones(1)}, path)
    assert is_whole(path)
    path.write_bytes(path.read_bytes().replace(old, new))
    assert not is_whole(path)


# Trackers


def test_a_tracker_that_raises_gives_a_warning_and_is_asked_again(recipe, monkeypatch, caplog):
    logged = []

    def log(self, values, step):
        if step < 3:
            raise ConnectionError("the server is down")
        logged.append(step)

    monkeypatch.setattr(TensorBoardTracker, "log", log)
    monkeypatch.setattr(TensorBoardTracker, "finish", lambda self: 1 / 0)
    assert alignkit.train(recipe, ["train.report_to=tensorboard"])["steps"] == len(runs.metrics("run")) == 3
    assert logged == [3]
    assert caplog.text.count("tensorboard failed (the server is down)") == 1


def test_mlflow_gets_the_recipe_and_the_name_and_continues_its_run(recipe, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow = pytest.importorskip("mlflow")
    with runs.stopped_after(2):
        alignkit.train(recipe, ["train.report_to=mlflow", "train.save_steps=1"])
    alignkit.train(recipe, ["train.report_to=mlflow"])
    (run,) = mlflow.search_runs(experiment_names=["alignkit"], output_format="list")
    assert run.info.run_name == "run"
    assert (run.data.params["method.name"], run.data.params["train.learning_rate"]) == ("dpo", "0.005")
    assert run.data.metrics["train/loss"] == runs.metrics("run")[-1]["loss"]


# The Hub


def test_the_recorded_commit_is_loaded_when_main_moves_during_tokenising(on_hub, hub, llama, tmp_path, monkeypatch):
    other, seen = tiny.save_model(tmp_path / "other", seed=1, eos_token_id=3), SimpleNamespace()
    tokenise = training_rows.tokenise

    def move_main_and_tokenise(*arguments):
        seen.commit = hub.move_main("org/base", other)
        return tokenise(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(training_rows, "tokenise", move_main_and_tokenise)
        assert alignkit.train(on_hub)["model_revision"] == seen.commit != hub.repos["org/base"].sha
    alignkit.train(on_hub, {"model.name": llama, "output_dir": "local"})
    runs.assert_same_run("run", "local")
    assert json.loads(Path("run/adapter/generation_config.json").read_text())["eos_token_id"] == [2, 4]


def test_a_public_push_to_a_private_repository_says_that_it_stays_private(on_hub, hub, caplog):
    alignkit.train(on_hub, ["hub.repo_id=me/adapter"])
    assert alignkit.push("run", "me/adapter", private=False)["private"] is hub.repos["me/adapter"].private is True
    assert caplog.text.count("hf repos settings me/adapter --repo-type model --no-private") == 1
    assert alignkit.push("run", "me/other", private=False)["private"] is hub.repos["me/other"].private is False
