"""`model.chat_template` with the name of a template that TRL ships."""

from pathlib import Path

import pytest
from transformers import AutoTokenizer, GenerationConfig

import alignkit
from alignkit.core.errors import UserError
from alignkit.data.rendering.chat import Chat
from alignkit.models.locate import locate
from alignkit.models.tokenizer import load_tokenizer
from tests.support import runs, templates, tiny

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "cat"}}}
MESSAGES = [tiny.user("red"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
#: One template for each way to spell control tokens. The slow tests have all others.
SPELLINGS = ["qwen3", "llama3_1", "deepseekv3", "gemma3", "gemma4", "mistral", "laguna", "glm4moe"]


@pytest.fixture(scope="module")
def source(llama):
    return locate(llama)


@pytest.mark.parametrize(
    "name", [name if name in SPELLINGS else pytest.param(name, marks=pytest.mark.slow) for name in templates.NAMES]
)
def test_every_control_token_of_an_exchange_becomes_one_token(name, source):
    tokenizer = load_tokenizer(source, name)
    assert tokenizer.chat_template == templates.source(name)
    # A tokenizer that has all of the template's tokens from the start must agree on the end of a turn.
    complete = templates.tokenizer(name)
    expected = complete.convert_ids_to_tokens(Chat(complete).control_tokens.end_tokens[0])
    assert tokenizer.convert_ids_to_tokens(Chat(tokenizer).control_tokens.end_tokens[0]) == expected
    assert set(templates.SPECIAL.findall(Chat(tokenizer).template.framing)) <= set(tokenizer.get_added_vocab())


@pytest.mark.parametrize(("name", "end_of_turn"), [("qwen2_5", "<|im_end|>"), ("llama3_1", "<|eot_id|>")])
def test_the_export_has_the_template_its_stop_token_and_its_parser(name, end_of_turn, recipe):
    rows = tiny.write_rows("calls.jsonl", [{"messages": MESSAGES, "tools": TOOLS}])
    base = tiny.save_model(Path("base").resolve(), template=None, max_position_embeddings=1024)
    # The run's folder has the template's name, which must not change what the name means.
    settings = {
        "method": "sft",
        "model.name": base,
        "model.chat_template": name,
        "data.train": rows,
        "output_dir": name,
    }
    with runs.stopped_after(2):
        alignkit.train(recipe, settings | {"train.max_steps": 2, "train.save_steps": 1})
    alignkit.train(name)

    tokenizer = AutoTokenizer.from_pretrained(f"{name}/adapter")
    end_id = tokenizer.get_added_vocab()[end_of_turn]
    assert end_id in GenerationConfig.from_pretrained(f"{name}/adapter").eos_token_id
    assert end_id in locate(name).adapter_settings["trainable_token_indices"]["lm_head"]
    prompt = tokenizer.apply_chat_template(MESSAGES[:1], tools=TOOLS, add_generation_prompt=True, tokenize=False)
    completion = tokenizer.apply_chat_template(MESSAGES, tools=TOOLS, tokenize=False).removeprefix(prompt)
    assert tokenizer.parse_response(completion, prefix=prompt)["tool_calls"] == [CALL]


def test_the_parser_of_the_old_template_is_not_kept(source):
    folder = tiny.save_model("model")
    load_tokenizer(source, "qwen3").save_pretrained(folder)
    assert load_tokenizer(locate(folder)).response_template is not None
    load_tokenizer(locate(folder), "gemma3").save_pretrained("saved")
    assert AutoTokenizer.from_pretrained("saved").response_template is None


def test_a_file_or_a_model_of_the_same_name_comes_first(source):
    Path("qwen3").write_text("file " + tiny.TEMPLATE)
    tiny.save_model("llama3", template="model " + tiny.TEMPLATE)
    assert load_tokenizer(source, "qwen3").chat_template.startswith("file ")
    assert load_tokenizer(source, "llama3").chat_template.startswith("model ")


@pytest.mark.parametrize(
    ("name", "advice"), [("Qwen2.5", "are: qwen2_5, "), ("llama-3.1.jinja", "are: llama3_1, "), ("chatml", "qwen2_5")]
)
def test_a_misspelt_name_lists_the_near_ones(name, advice, recipe, no_weights):
    with pytest.raises(UserError, match=f"TRL ships no template of this name.*{advice}"):
        alignkit.train(recipe, {"model.chat_template": name})
