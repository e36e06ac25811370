"""A checkpoint, or an unfinished run, serves wherever a model is named."""

import gc
import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import alignkit
from alignkit import UserError
from alignkit.hub import checkpoint_export
from alignkit.models.locate import locate
from tests.recorded.comparing import assert_close
from tests.released.write_v1_checkpoints import scores
from tests.support import runs, tiny
from tests.support.launching import launch_jobs, strict_zero

RELEASED = Path(__file__).parents[1] / "released"
TEMPLATE = "export_template.zip"
ROWS = tiny.pairs(2)
#: With a constant learning rate, a run's first steps do not depend on how many follow.
KEEPING_ALL = {"save_steps": 1, "save_total_limit": None, "lr_scheduler_type": "constant", "max_steps": 3}
SLOW = pytest.mark.slow


def step(number, run="run"):
    return f"{run}/checkpoints/step-{number:08d}"


def export_of(name):
    source = locate(name)
    return source.adapter or Path(source.base)


def assert_same_export(actual, expected):
    """The same files, but for the card: configs to the letter, and weights to the bit."""
    names = sorted(path.name for path in expected.iterdir() if path.name != "README.md")
    assert sorted(path.name for path in actual.iterdir()) == names
    for name in names:
        if name.endswith(".safetensors"):
            torch.testing.assert_close(load_file(actual / name), load_file(expected / name), atol=0, rtol=0)
        else:
            assert (actual / name).read_text() == (expected / name).read_text(), name


def assert_last_checkpoint_is_the_export(run, number, can_be_rebuilt=True):
    """With the run's template, and without one, as a run of the first release is."""
    assert_same_export(export_of(step(number, run)), export_of(run))
    Path(run, TEMPLATE).unlink()
    if can_be_rebuilt:
        assert_same_export(export_of(step(number, run)), export_of(run))
    else:
        with pytest.raises(UserError, match="as soon as the run trains again"):
            locate(step(number, run))


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.fixture
def sft(recipe):
    return recipe | {"method": "sft", "train": recipe["train"] | KEEPING_ALL}


@pytest.fixture
def stopped(sft):
    """A run with the checkpoints 1 and 2, of three."""
    with runs.stopped_after(3):
        alignkit.train(sft)
    return sft


@pytest.mark.parametrize("lora", [{}, pytest.param(None, marks=SLOW)], ids=["lora", "full"])
def test_a_checkpoint_is_the_export_of_a_run_that_ended_at_its_step(sft, lora):
    overrides = {} if lora == {} else {"model.lora": None}
    with runs.stopped_after(3):
        alignkit.train(sft, overrides)
    alignkit.train(sft, overrides | {"train.max_steps": 2, "output_dir": "short"})
    before = runs.snapshot("run")
    for name in (step(2), "run", "run/checkpoints"):
        assert_same_export(export_of(name), export_of("short"))
        assert locate(name).fingerprint == locate("short").fingerprint
    assert alignkit.score("run", ROWS) == alignkit.score("short", ROWS) != alignkit.score(step(1), ROWS)
    assert runs.snapshot("run") == before

    plain_class = AutoModelForCausalLM if lora is None else AutoPeftModelForCausalLM
    tokens = torch.tensor([[1, 7, 9, 11]])
    logits = [plain_class.from_pretrained(export_of(name))(tokens).logits for name in ("run", "short")]
    torch.testing.assert_close(*logits, atol=0, rtol=0)


CASES = {
    "dora": {"model.lora.use_dora": True},
    "qlora": {"model.quantization": "nf4"},
    "whole_modules": {"model.name": "tied", "model.lora.modules_to_save": ["embed_tokens", "lm_head"]},
    "new_tokens": {"model.name": "tied", "model.chat_template": tiny.TEMPLATE},
    "added_tokens": {"model.name": "tied", "model.add_tokens": ["<|mark|>"]},
    "added_tokens_full": {"model.lora": None, "model.add_tokens": ["<|mark|>"]},
    "full_tied_bfloat16": {"model.name": "tied", "model.lora": None, "model.dtype": "bfloat16"},
    "full_experts": {"model.name": "mixtral", "model.lora": None},
    "from_config": {"model.lora": None, "model.from_config": {"num_hidden_layers": 1}},
    "reward_model": {"method": "reward_model"},
    "reward_model_full": {"method": "reward_model", "model.lora": None},
    "reward_model_encoder": {"method": "reward_model", "model.name": "bert"},
    "cont": {"method": "cont", "decoder": {"max_new_tokens": 2, "num_beams": 2, "num_beam_groups": 2}},
    "mdlm": runs.small_diffusion("mdlm") | {"data.max_length": 32},
    "soft_masked": runs.small_diffusion("soft_masked") | {"data.max_length": 32},
    "rag": {"method": {"name": "rag", "index": "index", "num_passages": 2}},
}
QUICK_CASES = ("new_tokens", "full_tied_bfloat16", "reward_model", "soft_masked")


@pytest.mark.parametrize("case", [pytest.param(case, marks=[] if case in QUICK_CASES else [SLOW]) for case in CASES])
def test_the_last_checkpoint_of_any_kind_of_model_is_its_export(case, sft):
    name = CASES[case].get("model.name")
    if name == "tied":
        tiny.save_model("tied", template=None if case == "new_tokens" else tiny.TEMPLATE, tie_word_embeddings=True)
    elif name == "mixtral":
        tiny.save_model("mixtral", "mixtral")
    elif name == "bert" or case == "rag":
        tiny.save_encoder("bert")
    if case == "rag":
        options = {"encoder": "bert", "passage_tokens": 8}
        alignkit.index([{"text": "the red cat"}, {"text": "a blue dog"}], options, out="index")
    alignkit.train(sft, CASES[case] | {"train.max_steps": 1})
    assert_last_checkpoint_is_the_export("run", 1, can_be_rebuilt=case not in ("soft_masked", "rag"))


def test_ppo_s_checkpoint_leaves_out_the_critic_and_runs_no_code_of_the_user_s(online):
    alignkit.train(online, {"train.max_steps": 1})
    assert any("critic" in name for name in load_file(f"{step(1)}/policy.weights.safetensors"))
    Path("rewards.py").write_text("raise SystemExit('imported')")
    Path("pairs.jsonl").unlink()
    assert_last_checkpoint_is_the_export("run", 1)


def test_a_checkpoint_of_all_weights_needs_no_other_model(sft):
    tiny.save_model("base")
    alignkit.train(sft, {"model.name": "base", "model.lora": None, "train.max_steps": 1})
    shutil.rmtree("base")
    alignkit.merge(step(1), out="plain")
    torch.testing.assert_close(load_file("plain/model.safetensors"), runs.weights("run"), atol=0, rtol=0)
    Path("run", TEMPLATE).write_bytes(b"half")
    with pytest.raises(UserError, match="only with the model that its run started from"):
        locate(step(1))


@pytest.mark.parametrize("name", ["ppo_value_model", "seqgan", "pipeline"])
def test_a_stopped_run_of_the_release_is_a_model(name, tmp_path):
    shutil.copytree(RELEASED / "v1_runs", tmp_path, dirs_exist_ok=True)
    shutil.copytree(RELEASED / "v1/model", tmp_path / "model")
    source = locate(f"stopped/{name}")
    stored = load_file(source.checkpoint.folder / "policy.weights.safetensors")
    expected = {}
    for key, value in stored.items():
        if key.startswith("model."):
            expected[key.removeprefix("model.").replace(".default", "")] = value
    torch.testing.assert_close(load_file(source.adapter / "adapter_model.safetensors"), expected, atol=0, rtol=0)
    assert alignkit.generate(f"stopped/{name}", ["the cat"], {"decoder.max_new_tokens": 2})
    assert "after step 2" in alignkit.push(f"stopped/{name}", "me/tuned", dry_run=True)["card"]


def test_a_stopped_run_of_the_release_finds_its_moved_reference_model(tmp_path):
    shutil.copytree(RELEASED / "v1", tmp_path, dirs_exist_ok=True)
    systems = alignkit.eval(["stopped", "run"], ROWS, {"metrics": ["preference_accuracy"]}, out="e")["systems"]
    assert [system["starting_model"] for system in systems.values()] == [str(tmp_path / "model")] * 2


def test_a_stored_template_and_a_stored_copy_of_a_checkpoint_give_their_scores(tmp_path):
    shutil.copytree(RELEASED / "v1_checkpoints", tmp_path, dirs_exist_ok=True)
    expected = json.loads(Path("scores.json").read_text())
    assert_close(scores("stopped"), expected["stopped"])
    alignkit.train("recipe.yaml")
    assert_close(scores("stopped"), expected["finished"])


def test_eval_warns_if_the_model_that_a_run_began_from_has_changed(sft, caplog):
    tiny.save_model("base")
    alignkit.train(sft, {"model.name": "base", "model.lora": None, "train.max_steps": 1})
    tiny.save_model("base", seed=1)
    alignkit.eval("run", ROWS, {"metrics": ["preference_accuracy"]}, out="e")
    assert "base has changed since run was trained from it" in caplog.text


def test_damage_and_wrong_names_get_a_message(stopped, caplog):
    caplog.set_level(logging.INFO)
    expected = alignkit.score(step(1), ROWS)
    assert locate("run").checkpoint.step == 2 and "after step 2" in caplog.text

    flip_last_byte(Path(step(2), "policy.weights.safetensors"))
    with pytest.raises(UserError, match=r"weights\.safetensors is damaged.*another checkpoint"):
        locate(step(2))
    assert alignkit.score("run", ROWS) == expected and "An earlier checkpoint is used" in caplog.text

    flip_last_byte(export_of("run") / "adapter_model.safetensors")  # the cache is written again
    Path(step(1), "policy.exp_avg.safetensors").unlink()  # the optimizer's state is not needed
    assert alignkit.score("run", ROWS) == expected

    with pytest.raises(UserError, match="The run has: step-00000001, step-00000002"):
        locate("run/checkpoints/step-2")
    assert alignkit.score(str(shutil.copytree(step(1), "run/kept/step-00000001")), ROWS) == expected
    with pytest.raises(UserError, match="outside its run's folder"):
        locate(str(shutil.copytree(step(1), "elsewhere/kept")))
    Path(step(1), "state.json").write_text("{")
    with pytest.raises(UserError, match="no whole checkpoint"):
        locate("run")
    shutil.rmtree("run/checkpoints")
    with pytest.raises(UserError, match="no checkpoint yet"):
        locate("run")


@pytest.mark.parametrize(("pruned_before", "expected_step"), [("_open_checkpoint", 2), ("_write_entry", 1)])
def test_a_running_run_may_prune_the_checkpoint_that_is_being_read(stopped, pruned_before, expected_step, monkeypatch):
    expected = locate(step(expected_step)).fingerprint
    shutil.rmtree("cache")
    Path(step(2)).rename("next")
    original = getattr(checkpoint_export, pruned_before)

    def save_and_prune_first(*arguments):
        if Path("next").exists():
            Path("next").rename(step(2))
            shutil.rmtree(step(1))
        return original(*arguments)

    monkeypatch.setattr(checkpoint_export, pruned_before, save_and_prune_first)
    assert locate("run").fingerprint == expected


def test_the_cache_is_written_once_and_loses_only_exports_that_are_not_in_use(stopped, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(checkpoint_export, "UNUSED_BYTES", 0)
    with ThreadPoolExecutor(3) as pool:
        sources = list(pool.map(locate, [step(1)] * 3))
    assert caplog.text.count("Exporting") == 1
    first = sources[0].adapter

    shutil.rmtree(export_of(step(2)))
    assert first.exists()
    del sources
    gc.collect()
    assert export_of(step(2)).exists() and not first.exists()


def test_eval_tells_checkpoints_apart_and_gives_them_the_run_s_reference_model(sft, llama):
    alignkit.train(sft)
    models = [step(1), step(3), "run"]
    systems = alignkit.eval(models, ROWS, {"metrics": ["kl"], "decoder.max_new_tokens": 3}, out="e")["systems"]
    assert list(systems) == ["step-00000001", "step-00000003", "run"]
    assert [system["starting_model"] for system in systems.values()] == [llama] * 3
    assert systems["step-00000001"]["checkpoint"] == str(Path(step(1)).resolve())
    assert systems["step-00000001"]["figures"] != systems["step-00000003"]["figures"] == systems["run"]["figures"]


def test_eval_gives_the_reference_model_of_a_checkpoint_the_tokens_that_its_run_added(sft, llama):
    alignkit.train(sft, {"model.add_tokens": ["<|mark|>"], "train.max_steps": 1})
    systems = alignkit.eval([step(1), "run"], ROWS, {"metrics": ["preference_accuracy"]}, out="e")["systems"]
    assert systems["step-00000001"]["starting_model"] == llama
    assert systems["step-00000001"]["figures"] == systems["run"]["figures"]


def test_a_pushed_checkpoint_has_a_true_card_and_the_run_still_pushes_its_result(on_hub, hub):
    on_hub["train"] |= KEEPING_ALL | {"eval_steps": 1}
    on_hub["data"]["eval"] = on_hub["data"]["train"]
    on_hub["hub"] = {"repo_id": "me/tuned"}
    with runs.stopped_after(2):
        alignkit.train(on_hub)
    alignkit.push(step(1), "me/tuned")
    files = hub.repos["me/tuned"].files
    card = files["README.md"].decode()
    assert "saved after step 1." in card and "10 rows" in card and "`org/base`" in card
    assert f"| `loss` | {runs.metrics('run')[0]['eval_loss']:.4g} |" in card
    assert files["recipe.yaml"].startswith(b"# The model is this run's checkpoint after step 1.")
    assert alignkit.score("me/tuned", ROWS) == alignkit.score(step(1), ROWS)
    assert alignkit.merge(step(1), out="merged")["drift"]["max_logit"] < 1e-4
    assert "saved after step 1." in Path("merged/README.md").read_text()

    alignkit.train(on_hub)
    assert "saved after step" not in hub.repos["me/tuned"].files["README.md"].decode()


@pytest.mark.parametrize(
    ("start", "first_lora"), [("run", None), (step(2), {"r": 4, "lora_alpha": 8})], ids=["running-full", "pruned-lora"]
)
def test_a_run_keeps_to_the_checkpoint_that_it_began_from(start, first_lora, sft, recipe, llama):
    first = {"model.lora": first_lora, "train.save_total_limit": 1}
    with runs.stopped_after(3):
        alignkit.train(sft, first)
    start_scores = alignkit.score(start, ROWS)
    second = {"model.name": start, "train.save_steps": 1}
    alignkit.train(recipe, second | {"output_dir": "whole"})
    with runs.stopped_after(2):
        alignkit.train(recipe, second | {"output_dir": "second"})

    alignkit.train(sft, first)
    assert not Path(step(2)).exists()
    shutil.rmtree("cache")
    alignkit.train(recipe, second | {"output_dir": "second"})
    runs.assert_same_run("second", "whole")

    shutil.rmtree("run")
    shutil.rmtree("cache")
    assert alignkit.train("whole")["steps"] == 3
    options = {"metrics": ["preference_accuracy"]}
    reference = alignkit.eval("whole", ROWS, options, out="e")["systems"]["whole"]["starting_model"]
    assert alignkit.score(reference, ROWS) == start_scores
    assert AutoPeftModelForCausalLM.from_pretrained("whole/adapter")
    Path("whole").rename("moved")
    assert alignkit.push("moved", "me/tuned", merged=True, dry_run=True)["drift"]["max_logit"] < 1e-4


@SLOW
def test_a_run_keeps_to_the_reward_model_that_it_began_with(sft, online):
    reward_model = {"method": "reward_model", "output_dir": "rm", "train.save_total_limit": 1}
    with runs.stopped_after(2):
        alignkit.train(sft, reward_model)
    ppo = {"reward": "rm", "train.save_steps": 1, "train.max_steps": 2}
    alignkit.train(online, ppo | {"output_dir": "whole"})
    with runs.stopped_after(2):
        alignkit.train(online, ppo)
    alignkit.train(sft, reward_model)
    alignkit.train(online, ppo)
    runs.assert_same_run("run", "whole")


def test_a_run_that_starts_afresh_takes_the_newest_checkpoint(stopped, recipe):
    second = {"model.name": "run", "output_dir": "second", "train.max_steps": 1}
    Path(step(2)).rename("next")
    with runs.stopped_after(1):
        alignkit.train(recipe, second)
    Path("next").rename(step(2))
    Path("second/metrics.jsonl").unlink()
    alignkit.train(recipe, second)
    (copy,) = Path("second/used_checkpoints").glob("step-*")
    assert json.loads((copy / "checkpoint.json").read_text())["summary"]["steps"] == 2


@pytest.mark.distributed
@pytest.mark.parametrize("stage", [3, pytest.param(2, marks=SLOW)])
def test_zero_s_shards_are_joined(stage, sft):
    tiny.save_model("tied", template=None, tie_word_embeddings=True)
    new_template = {"model.name": "tied", "model.chat_template": tiny.TEMPLATE}
    cases = {
        "lora": new_template,
        "full": new_template | {"model.lora": None},
        "classifier": {"method": "reward_model", "model.name": "bert"},  # its head's bias has one value, and is padded
        "continued": {"model.name": step(1, "lora")},
    }
    tiny.save_encoder("bert")
    jobs = []
    for case, overrides in cases.items():
        jobs.append({"case": case, "recipe": sft, "overrides": overrides | {"output_dir": case, "train.max_steps": 1}})
    for case, error in launch_jobs(strict_zero(stage), jobs).items():
        pytest.fail(f"{case}: {error}", pytrace=False)
    for case in reversed(cases):
        assert runs.summary(case)["backend"] == f"zero{stage}"
        assert Path(step(1, case), "policy.weights.00001.safetensors").exists()
        assert_last_checkpoint_is_the_export(case, 1)
