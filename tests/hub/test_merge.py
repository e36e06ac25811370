from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import alignkit
from alignkit import UserError
from alignkit.hub.merge import PROBE
from tests.support import tiny

TOKENS = tiny.tokenizer()(PROBE, return_tensors="pt")["input_ids"]


def adapted_logits(base, **options):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, **options), "run/adapter")
    return model.train()(TOKENS).logits.detach()  # as trained: bitsandbytes has other kernels for inference


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"lora": {"use_dora": True}},
        {"lora": {"target_modules": ["q_proj", "lm_head"]}},
        {"lora": {"target_modules": ["q_proj", "embed_tokens"]}},
        {"lora": {"modules_to_save": ["lm_head"]}},
        {"lora": {"modules_to_save": ["embed_tokens"]}},
        {"chat_template": tiny.TEMPLATE},
    ],
    ids=["plain", "dora", "head", "embedding", "whole-head", "whole-embedding", "new-tokens"],
)
def test_plain_transformers_gives_the_adapters_logits_on_a_tied_model(model, recipe, tmp_path):
    template = None if "chat_template" in model else tiny.TEMPLATE
    base = tiny.save_model(tmp_path / "base", template=template, tie_word_embeddings=True)
    alignkit.train(recipe, {"method": "sft", "model": model | {"name": base}})
    drift = alignkit.merge("run", out="merged")["drift"]
    merged = AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(TOKENS).logits, adapted_logits(base), atol=1e-4, rtol=0)
    assert drift["max_logit"] < 1e-4 and drift["same_top_token"] == 1
    assert AutoTokenizer.from_pretrained("merged").chat_template == tiny.TEMPLATE
    assert merged.generation_config.eos_token_id == [2, 4]


def test_qlora_is_merged_into_unquantised_weights_and_the_drift_is_reported(recipe, llama):
    alignkit.train(recipe, ["model.quantization=nf4"])
    result = alignkit.merge("run", out="merged")
    assert {value.dtype for value in load_file("merged/model.safetensors").values()} == {torch.float32}
    merged = AutoModelForCausalLM.from_pretrained("merged")(TOKENS).logits.detach()
    torch.testing.assert_close(merged, adapted_logits(llama), atol=1e-4, rtol=0)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    drift = (merged - adapted_logits(llama, quantization_config=nf4, device_map={"": "cpu"})).abs()
    assert result["trained_on"] == "nf4" and result["drift"]["mean_logit"] == pytest.approx(
        float(drift.mean()), rel=0.02
    )
    assert drift.mean() > 0.01


def test_a_lower_precision_shows_in_the_drift(recipe):
    alignkit.train(recipe)
    assert alignkit.merge("run/adapter", out="merged", dtype="bfloat16")["drift"]["max_logit"] > 1e-3
    assert {value.dtype for value in load_file("merged/model.safetensors").values()} == {torch.bfloat16}


def test_mistakes_write_nothing(recipe, llama):
    alignkit.train(recipe)
    for run, options, message in [
        ("run", {"out": "run"}, "exists"),
        (llama, {"out": "merged"}, "no adapter"),
        ("run", {"out": "merged", "dtype": "fp16"}, "bfloat16"),
    ]:
        with pytest.raises(UserError, match=message):
            alignkit.merge(run, **options)
    assert not list(Path().glob("*merged*"))
