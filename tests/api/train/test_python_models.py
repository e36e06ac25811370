"""A model and a tokenizer that are passed as objects. The oracle is a run on the same model, saved by transformers."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import alignkit
from alignkit import UserError
from tests.support import runs, tiny

PASSED = "passed_in_python"
SHORT = ["decoder.max_new_tokens=4"]


def edited(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight.mul_(-2)
    return model


def saved(folder, *objects):
    for item in objects:
        item.save_pretrained(folder)
    return folder


def stored(run):
    return sorted(path.name.partition("-")[0] for path in Path(run, PASSED).glob("*"))


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.arange(5, 25)[None]).logits


def with_adapter(model, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "up_proj"], **settings)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("lora", [{"r": 4}, None], ids=["lora", "all_weights"])
def test_an_edited_model_is_trained_as_it_is_in_memory_and_left_alone(recipe, llama, lora):
    recipe["model"]["lora"] = lora
    model = edited(llama)
    before = deepcopy(model)
    run = alignkit.train(recipe, model=model)["output_dir"]
    alignkit.train(recipe, {"model.name": saved("edited", before, tiny.tokenizer()), "output_dir": "expected"})
    runs.assert_same_run(run, "expected", atol=1e-6)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert str(model) == str(before) and all(weight.requires_grad for weight in model.parameters())

    trained, _ = alignkit.load(run)
    export = "expected/adapter" if lora else "expected/model"
    torch.testing.assert_close(logits(trained), logits(AutoModelForCausalLM.from_pretrained(export)))
    assert not torch.allclose(logits(trained), logits(model), atol=1e-3)


def test_an_unchanged_model_keeps_its_hub_commit_also_with_a_changed_tokenizer(on_hub, hub):
    model, tokenizer = AutoModelForCausalLM.from_pretrained("org/base"), AutoTokenizer.from_pretrained("org/base")
    expected = alignkit.train(on_hub, {"output_dir": "by_name", "train.max_steps": 1})
    model.config.use_cache = False
    model.gradient_checkpointing_enable()
    assert "dpo on org/base" in str(alignkit.check(on_hub, model=model, tokenizer=tokenizer))

    tokenizer.pad_token = "<pad>"
    tokenizer.chat_template = tiny.TEMPLATE.replace("{{ bos_token }}", "{{ bos_token }}good dog ")
    assert "good dog <|turn|>" in alignkit.check(on_hub, model=model, tokenizer=tokenizer).example
    assert not Path(on_hub["output_dir"]).exists()
    summary = alignkit.train(on_hub, {"train.max_steps": 1}, model=model, tokenizer=tokenizer)
    assert (summary["base_model"], summary["model_revision"]) == ("org/base", expected["model_revision"])
    assert stored(summary["output_dir"]) == ["tokenizer"]
    _, exported = alignkit.load(summary["output_dir"])
    assert (exported.pad_token, exported.chat_template) == ("<pad>", tokenizer.chat_template)

    alignkit.push(summary["output_dir"], "me/tuned")
    assert b"base_model: org/base" in hub.repos["me/tuned"].files["README.md"]
    summary = alignkit.train(on_hub, {"train.max_steps": 1, "output_dir": "edited"}, model=edited("org/base"))
    assert summary["model_revision"] is None and stored("edited") == ["model"]


def test_a_model_from_a_config_resumes_and_is_usable_without_python_after_a_move(recipe, llama, hub, cli):
    torch.manual_seed(1)
    config = transformers.LlamaConfig(vocab_size=len(tiny.tokenizer()), eos_token_id=[2, 4], **tiny.GROUPED)
    model = transformers.LlamaForCausalLM(config)
    del recipe["model"]["name"]
    recipe["train"]["save_steps"] = 1
    with pytest.raises(UserError, match="Pass one as `tokenizer`"):
        alignkit.train(recipe, model=model)
    objects = {"model": model, "tokenizer": tiny.tokenizer()}
    alignkit.train(recipe, {"output_dir": "expected"}, **objects)
    with runs.stopped_after(2):
        alignkit.train(recipe, **objects)

    assert not torch.allclose(logits(alignkit.load("run/checkpoints/step-00000001")[0]), logits(model))

    files = runs.snapshot("run")
    with pytest.raises(UserError, match="holds another run"):
        alignkit.train(recipe, model=transformers.LlamaForCausalLM(config), tokenizer=tiny.tokenizer())
    assert runs.snapshot("run") == files
    shutil.rmtree("cache")
    assert cli("train", "run")[0] == 0
    runs.assert_same_run("run", "expected", all_learn=False)

    Path("run").rename("moved")
    assert alignkit.generate("moved", ["red"], SHORT) == alignkit.generate("expected", ["red"], SHORT)
    assert alignkit.merge("moved", out="merged")["drift"]["max_logit"] < 1e-4
    assert alignkit.push("moved", "me/fresh", merged=True)
    result = alignkit.eval("moved", recipe["data"]["train"], ["metrics=preference_accuracy"], out="evaluated")
    assert result["systems"]["moved"]["figures"]["preference_accuracy"]["value"] > 0.5


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_peft_model_is_trained_further_from_its_weights_in_memory(recipe, llama, is_edited):
    base = edited(llama) if is_edited else AutoModelForCausalLM.from_pretrained(llama)
    base_folder = saved("base", base, tiny.tokenizer())
    model = with_adapter(base, init_lora_weights=False, modules_to_save=["norm"])
    with torch.no_grad():
        model.get_base_model().model.norm.modules_to_save["default"].weight.mul_(1.5)
    before = logits(model)
    with runs.stopped_after(2):
        alignkit.train(recipe, {"model": model, "train.save_steps": 1})
    assert stored("run") == (["adapter", "model"] if is_edited else ["adapter"])
    Path("run").rename("moved")
    alignkit.train("moved", model=model)
    assert torch.equal(logits(model), before)

    model.peft_config["default"].base_model_name_or_path = str(Path(base_folder).resolve())
    alignkit.train(recipe, {"model.name": saved("adapter", model), "output_dir": "expected"})
    runs.assert_same_run("moved", "expected")
    torch.testing.assert_close(logits(alignkit.load("moved")[0]), logits(alignkit.load("expected")[0]))


def test_an_adapter_that_transformers_loaded_and_one_from_pissa_start_where_they_are(recipe, llama):
    pissa = with_adapter(AutoModelForCausalLM.from_pretrained(llama), init_lora_weights="pissa")
    random_adapter = with_adapter(AutoModelForCausalLM.from_pretrained(llama), init_lora_weights=False)
    integrated = AutoModelForCausalLM.from_pretrained(saved("adapter", random_adapter))
    for name, model in {"pissa": pissa, "integrated": integrated}.items():
        alignkit.train(recipe, {"train.max_steps": 1, "output_dir": name}, model=model)
        [start] = Path(name, PASSED).glob("adapter-*")
        torch.testing.assert_close(logits(alignkit.load(start)[0]), logits(model))


@pytest.mark.parametrize("is_resized", [False, True])
def test_added_tokens_are_trained_and_exported(recipe, llama, is_resized):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    tokenizer.add_tokens(["<verdict>"])
    if is_resized:
        model.resize_token_embeddings(len(tokenizer))
    rows = [{"prompt": [tiny.user(word)], "completion": [tiny.assistant("<verdict>")]} for word in tiny.WORDS[:4]]
    changes = {"data.train": Dataset.from_list(rows), "train.max_steps": 12, "train.learning_rate": 0.05}
    summary = alignkit.train(recipe, changes, model=model, tokenizer=tokenizer, method="sft")
    assert (summary["base_model"] == llama) != is_resized

    trained, exported = alignkit.load(summary["output_dir"])
    assert any("trainable_tokens" in name for name, _ in trained.named_parameters())
    inputs = exported.apply_chat_template([tiny.user("red")], add_generation_prompt=True, return_tensors="pt")
    output = trained.generate(**inputs, max_new_tokens=4, do_sample=False)
    assert exported.decode(output[0, inputs["input_ids"].shape[1] :]) == "<verdict><|end|>"


def test_a_peft_model_keeps_the_rows_that_it_has_for_added_tokens(recipe, llama):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    tokenizer.add_tokens(["<verdict>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = with_adapter(model, trainable_token_indices=[len(tokenizer) - 1])
    alignkit.train(recipe, {"train.max_steps": 1, "train.learning_rate": 1e-9}, model=model, tokenizer=tokenizer)
    torch.testing.assert_close(logits(alignkit.load("run")[0]), logits(model))


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_a_quantised_model_is_recognised_or_saved(recipe, llama, quantization):
    pytest.importorskip("bitsandbytes")
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(**(settings if quantization == "nf4" else {"load_in_8bit": True}))
    model = AutoModelForCausalLM.from_pretrained(llama, quantization_config=config, device_map="cpu")
    model = peft.prepare_model_for_kbit_training(model)
    recipe["train"]["max_steps"] = 1
    assert alignkit.train(recipe, model=model)["base_model"] == llama
    assert json.loads(Path("run/run.json").read_text())["recipe"]["model"]["quantization"] == quantization

    with torch.no_grad():
        model.model.norm.weight.mul_(2)
    alignkit.train(recipe, {"output_dir": "edited"}, model=with_adapter(model))
    [folder] = Path("edited", PASSED).glob("model-*")
    requantised = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    torch.testing.assert_close(logits(requantised), logits(model), atol=0.15, rtol=0)


def test_a_classifier_keeps_the_head_that_it_has_in_memory(recipe, llama):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    changes = {"train.max_steps": 1, "train.learning_rate": 1e-9}
    trained, _ = alignkit.load(alignkit.train(recipe, changes, model=model, method="reward_model")["output_dir"])
    torch.testing.assert_close(logits(trained), logits(model))


def test_a_classifier_with_an_adapter_keeps_its_base_model(recipe, llama):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    model = with_adapter(model, task_type="SEQ_CLS")
    changes = {"train.max_steps": 1, "train.learning_rate": 1e-9}
    assert alignkit.train(recipe, changes, model=model, method="reward_model")["base_model"] == llama
    torch.testing.assert_close(logits(alignkit.load("run")[0]), logits(model))


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
def test_tied_untied_and_fused_weights_are_saved_as_they_are(recipe, architecture):
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model("base", architecture, tie_word_embeddings=True))
    assert f"on {Path('base').resolve()}," in alignkit.check(recipe, model=model).plan
    with torch.no_grad():
        if architecture == "gpt2":
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2)
        else:
            model.lm_head.weight.mul_(2)
    changes = {"model.lora": None, "train.max_steps": 1, "train.learning_rate": 1e-9}
    trained, _ = alignkit.load(alignkit.train(recipe, changes, model=model)["output_dir"])
    torch.testing.assert_close(logits(trained), logits(model))
    assert trained.config.tie_word_embeddings == (architecture == "mixtral")


def test_a_pipeline_takes_a_model_for_its_first_stage(recipe, llama):
    del recipe["method"]
    recipe["train"]["max_steps"] = 1
    recipe["stages"] = {"sft": {"method": "sft"}, "dpo": {"method": "dpo", "model": {"name": "stage:sft"}}}
    stages = alignkit.train(recipe, model=edited(llama))["stages"]
    assert (
        stages["sft"]["base_model"] == stages["dpo"]["base_model"] == str(next(Path("run", PASSED).resolve().iterdir()))
    )


def without_a_layer(model):
    del model.model.layers[1]
    return model


def with_a_replaced_module(model):
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    return model


def with_a_hook(model):
    model.model.norm.register_forward_hook(lambda module, inputs, output: output * 2)
    return model


def with_a_wider_head(model):
    model.lm_head = torch.nn.Linear(32, 999, bias=False)
    return model


def as_a_subclass(model):
    return type("Own", (type(model),), {"__module__": "__main__"})(model.config)


def with_a_merged_adapter(model):
    model = with_adapter(model)
    model.merge_adapter()
    return model


def with_ia3(model):
    return peft.get_peft_model(model, peft.IA3Config())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: torch.nn.Linear(1, 1), "not a Linear"),
        (lambda model: tiny.tokenizer(), "a tokenizer goes in `tokenizer`"),
        (lambda model: model.model, "has no head"),
        (lambda model: model.to("meta"), "no values in memory"),
        (without_a_layer, "differs from its config in the module `model.layers.1`"),
        (with_a_replaced_module, "`model.layers.0.mlp.act_fn` is a Tanh"),
        (with_a_hook, "`model.norm` has a hook"),
        (with_a_wider_head, r"`lm_head` has the weights .*999"),
        (as_a_subclass, "Own is a class of your own"),
        (with_a_merged_adapter, "merged or switched off"),
        (with_ia3, "only a single active LoRA adapter"),
    ],
)
def test_a_model_that_files_could_not_hold_is_refused(recipe, llama, change, message):
    with pytest.raises(UserError, match=message):
        alignkit.train(recipe, model=change(AutoModelForCausalLM.from_pretrained(llama)))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.learning_rat": 1}, "Did you mean `learning_rate`"),
        ({"data.train": "missing.jsonl"}, "missing.jsonl"),
        ({"model.tokenizer": object()}, "should be a name, or a fast tokenizer"),
    ],
)
def test_a_refused_call_leaves_nothing_behind(recipe, llama, changes, message):
    with pytest.raises(UserError, match=message):
        alignkit.train(recipe, changes, model=edited(llama))
    assert not Path("run").exists()
