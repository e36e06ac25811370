"""`model.add_tokens`, against plain PEFT and transformers."""

import math
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification
from transformers import AutoModelForCausalLM, AutoTokenizer

import alignkit
from alignkit.config.model import Model
from alignkit.core.errors import UserError
from alignkit.models import head
from alignkit.models.loading import Loader
from alignkit.models.locate import locate
from alignkit.models.policy import completion_logp_terms
from alignkit.models.tokenizer import load_tokenizer, load_vocabulary
from tests.evaluation.test_evaluation import values
from tests.support import runs, tiny

TOKENS = ["<plan>", "[STEP]"]
SIZE = len(tiny.tokenizer())
NEW_IDS = [SIZE, SIZE + 1]


def planned(count):
    rows = tiny.pairs(count)
    for row in rows:
        row["prompt"][0]["content"] += "[STEP]"
        row["chosen"][0]["content"] = "<plan>" + row["chosen"][0]["content"]
    return rows


@pytest.fixture
def recipe(recipe):
    recipe["model"]["add_tokens"] = TOKENS
    recipe["data"]["train"] = tiny.write_rows("planned.jsonl", planned(10))
    return recipe


def chosen_ids(folder, row):
    """The tokens of the prompt with the chosen completion, and the number of the prompt's."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
    return tokenizer.apply_chat_template(row["prompt"] + row["chosen"], return_dict=False), len(prompt)


def plain_logp(model, folder, row):
    ids, start = chosen_ids(folder, row)
    assert set(NEW_IDS) <= set(ids)
    logp = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    return logp[start - 1 :].sum().item()


def tables(model):
    return model.get_input_embeddings().weight.detach(), model.get_output_embeddings().weight.detach()


def first_rows(table):
    """The mean of the rows that spell each token."""
    pieces = tiny.tokenizer()(TOKENS, add_special_tokens=False)["input_ids"]
    return torch.stack([table[ids].mean(0) for ids in pieces])


@pytest.mark.parametrize(("tied", "spare_rows"), [(True, 0), (False, 1), pytest.param(True, 8, marks=pytest.mark.slow)])
def test_an_adapter_trains_only_the_new_rows_and_loads_in_plain_peft(tied, spare_rows, recipe):
    base = tiny.save_model(Path("base").resolve(), tie_word_embeddings=tied, vocab_size=SIZE + spare_rows)
    alignkit.train(recipe, {"model.name": base})
    assert runs.metrics("run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)

    row = planned(1)[0]
    plain = AutoPeftModelForCausalLM.from_pretrained("run/adapter")
    expected = plain_logp(plain, "run/adapter", row)
    assert alignkit.score("run", [row])[0]["scores"][0] == pytest.approx(expected, abs=1e-3)

    alignkit.merge("run", out="merged")
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert plain_logp(merged, "merged", row) == pytest.approx(expected, abs=1e-3)
    for after, before in zip(tables(merged), tables(AutoModelForCausalLM.from_pretrained(base)), strict=True):
        assert len(after) == SIZE + max(spare_rows, 2)
        assert torch.equal(after[:SIZE], before[:SIZE])
        moved = (after[NEW_IDS] - first_rows(before)).abs().amax(1)
        assert (moved < 0.02).all() and moved[0] > 1e-3  # three steps of at most 5e-3


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_the_new_rows_get_the_gradient_of_plain_peft(architecture, recipe, monkeypatch):
    """Gemma 2 ties its head, scales its embeddings and caps its logits."""
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5 * SIZE)
    base = tiny.save_model(Path("base").resolve(), architecture, attn_logit_softcapping=None)
    row = planned(1)[0]
    settings = {"method": "sft", "model.name": base, "data.train": tiny.write_rows("one.jsonl", [row])}
    settings |= {"train.optim": "sgd", "train.max_grad_norm": 0, "train.max_steps": 1, "train.learning_rate": 1.0}
    alignkit.train(recipe, settings)

    plain = AutoModelForCausalLM.from_pretrained(base)
    plain.resize_token_embeddings(SIZE + 2, mean_resizing=False)
    for table in tables(plain):
        table[NEW_IDS] = first_rows(table)
    ids, start = chosen_ids("run/adapter", row)
    plain(torch.tensor([ids]), labels=torch.tensor([[-100] * start + ids[start:]])).loss.backward()

    trained = AutoPeftModelForCausalLM.from_pretrained("run/adapter").merge_and_unload()
    for after, layer in zip(tables(trained), (plain.get_input_embeddings(), plain.lm_head), strict=True):
        assert layer.weight.grad[NEW_IDS].abs().max() > 1e-3
        torch.testing.assert_close(after[NEW_IDS], (layer.weight - layer.weight.grad)[NEW_IDS], atol=1e-5, rtol=0)


def test_the_reference_model_keeps_the_first_rows(recipe):
    with runs.recorded() as seen:
        alignkit.train(recipe, {"train.learning_rate": 0.05})
    batch = seen.updates[0].batch
    with seen.run.reference.running() as runner:
        after_training = runner.measure(batch, completion_logp_terms)["logp"].values

    options = Model.parse(recipe["model"])
    source, _ = load_vocabulary(locate(options.name), options)
    loader = Loader(options, torch.device("cpu"))
    untrained = loader.inference_runner(loader.policy(source)).measure(batch, completion_logp_terms)["logp"].values
    torch.testing.assert_close(after_training, untrained, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.lora": None},
        {"model.quantization": "nf4"},
        pytest.param({"model.lora.modules_to_save": ["embed_tokens", "lm_head"]}, marks=pytest.mark.slow),
        pytest.param({"model.dtype": "bfloat16"}, marks=pytest.mark.slow),
    ],
    ids=["full", "qlora", "whole_embeddings", "bfloat16"],
)
def test_other_ways_to_train_start_at_ln_2_and_export_the_tokens(settings, recipe):
    alignkit.train(recipe, settings)
    assert runs.metrics("run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    is_adapter = "model.lora" not in settings
    folder = "run/adapter" if is_adapter else "run/model"
    plain = (AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained(folder)
    row = planned(1)[0]
    assert alignkit.score("run", [row])[0]["scores"][0] == pytest.approx(plain_logp(plain, folder, row), abs=1e-3)


def test_a_stopped_run_resumes_exactly_and_keeps_its_tokens(recipe):
    alignkit.train(recipe, {"output_dir": "whole", "train.save_steps": 1})
    with runs.stopped_after(2):
        alignkit.train(recipe, {"train.save_steps": 1})
    with pytest.raises(UserError, match=r"model\.add_tokens"):
        alignkit.train(recipe, {"model.add_tokens": TOKENS[::-1]})
    alignkit.train("run")
    runs.assert_same_run("run", "whole", atol=1e-7)


def test_the_model_learns_to_write_a_new_token_and_further_runs_start_from_it(recipe, caplog):
    alignkit.train(recipe, {"method": "sft", "train.max_steps": 12, "train.learning_rate": 0.05, "output_dir": "sft"})
    prompt = {"prompt": planned(1)[0]["prompt"]}
    (written,) = alignkit.generate("sft", [prompt], {"decoder": {"name": "greedy", "max_new_tokens": 2}})
    assert written["completion"].startswith("<plan>")

    for name, settings in {"continued": {}, "full": {"model.lora": None, "model.add_tokens": [*TOKENS, "<x>"]}}.items():
        alignkit.train(recipe, {"model.name": "sft", "output_dir": name, **settings})
        assert runs.metrics(name)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert AutoModelForCausalLM.from_pretrained("full/model").config.vocab_size == SIZE + 3
    assert "no training row has <x>" in caplog.text and "already" not in caplog.text

    with pytest.raises(UserError, match=r"no rows for <x>.*alignkit merge"):
        alignkit.train(recipe, {"model.name": "sft", "model.add_tokens": ["<x>"]})

    # An adapter on the whole model is told that the tokens exist, and trains their rows.
    alignkit.train(recipe, {"model.name": "full", "train.max_steps": 1})
    assert "has these already, so they are not added: <plan>, [STEP]" in caplog.text
    assert locate("run").adapter_settings["trainable_token_indices"]["lm_head"] == NEW_IDS


def test_a_reward_model_reads_the_new_tokens_and_rewards_a_policy(recipe):
    alignkit.train(recipe, {"method": "reward_model", "output_dir": "rm"})
    row = planned(1)[0]
    ids, _ = chosen_ids("rm/adapter", row)
    plain = AutoPeftModelForSequenceClassification.from_pretrained("rm/adapter", num_labels=1)
    expected = plain(torch.tensor([ids])).logits.item()
    assert alignkit.score("rm", [row])[0]["scores"][0] == pytest.approx(expected, abs=1e-4)
    assert locate("rm").adapter_settings["trainable_token_indices"] == {"model.embed_tokens": NEW_IDS}

    online = {"method": {"name": "ppo", "value_model": "rm"}, "reward": "rm", "decoder.max_new_tokens": 3}
    assert alignkit.train(recipe, online | {"train.max_steps": 1})["steps"] == 1


def test_a_diffusion_model_trains_the_new_rows_too(recipe):
    alignkit.train(recipe, runs.small_diffusion("mdlm") | {"data.max_length": 48, "train.max_steps": 1})
    assert list(locate("run").added_tokens) == NEW_IDS


def test_only_tokens_that_frame_turns_are_special(llama):
    template = tiny.TEMPLATE.replace("<|end|>", "<|stop|>")
    with pytest.raises(UserError, match=r"model.add_tokens: \['<plan>', '<\|stop\|>'\]"):
        load_tokenizer(locate(llama), template, ["<plan>"])
    tokenizer = load_tokenizer(locate(llama), template, ["<plan>", "<|stop|>"])
    assert tokenizer.decode(NEW_IDS, skip_special_tokens=True) == "<plan>"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.add_tokens": ["<a>", ""]}, "'' is empty"),
        ({"model.add_tokens": ["<a>", "<a>"]}, "'<a>' is listed twice"),
        ({"model.add_tokens": "<a>,<b>"}, "several tokens"),
        ({"model.add_tokens": [["STEP"]]}, "each in quotes"),
        ({"model.add_tokens": "cat"}, "'cat' is in the model's vocabulary already"),
        ({"model.lora.target_modules": ["q_proj", "lm_head"]}, "lm_head cannot have a LoRA adapter"),
    ],
)
def test_a_bad_list_is_refused_before_weights_load(settings, message, recipe, no_weights):
    with pytest.raises(UserError, match=message):
        alignkit.train(recipe, settings)


def test_a_replaced_tokenizer_adds_its_tokens_and_keeps_rows_that_exist(recipe):
    base = tiny.save_model(Path("base").resolve(), vocab_size=SIZE + 1)
    extended = tiny.tokenizer()
    extended.add_tokens(TOKENS)
    extended.save_pretrained("extended")
    settings = {"model.name": base, "model.add_tokens": [], "model.tokenizer": "extended"}
    alignkit.train(recipe, settings | {"train.max_steps": 1, "train.learning_rate": 1e-9})

    before, _ = tables(AutoModelForCausalLM.from_pretrained(base))
    after, _ = tables(AutoPeftModelForCausalLM.from_pretrained("run/adapter").merge_and_unload())
    torch.testing.assert_close(after[NEW_IDS], torch.stack([before[SIZE], first_rows(before)[1]]))

    with pytest.raises(UserError, match=r"model.tokenizer: it does not give '<pad>' the id 0"):
        alignkit.train(recipe, settings | {"model.tokenizer": tiny.save_encoder("bert"), "output_dir": "other"})


@pytest.mark.parametrize("lora", [{"r": 4}, None], ids=["lora", "full"])
def test_eval_rebuilds_the_reference_model_of_the_run(lora, recipe):
    """A run that has not moved has no KL divergence from its reference model, whose vocabulary is the larger one."""
    alignkit.train(recipe, {"model.lora": lora, "train.max_steps": 1, "train.learning_rate": 1e-12})
    options = {"metrics": ["kl"], "decoder": {"name": "sample", "max_new_tokens": 4}}
    result = alignkit.eval(["run"], "planned.jsonl", options, out="eval")
    assert values(result, "run")["kl"] == pytest.approx(0, abs=1e-5)


def test_a_pushed_adapter_keeps_its_tokens(recipe, on_hub):
    alignkit.train(recipe, {"hub.repo_id": "me/planner", "train.max_steps": 1})
    row = planned(1)[0]
    expected = plain_logp(AutoPeftModelForCausalLM.from_pretrained("me/planner"), "me/planner", row)
    assert alignkit.score("me/planner", [row])[0]["scores"][0] == pytest.approx(expected, abs=1e-3)
