"""`init`, `schema` and `import`."""

import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

import alignkit
from alignkit import UserError
from alignkit.config.recipes import read_recipe, shipped_recipes
from alignkit.config.schema import Recipe
from alignkit.methods import METHODS
from tests import tiny

HANDBOOK = """
model_name_or_path: {model}
torch_dtype: bfloat16
attn_implementation: flash_attention_2
use_peft: true
lora_r: 4
lora_alpha: 8
lora_target_modules: [q_proj, v_proj]
dataset_mixer: {{data/pairs.jsonl: 1.0}}
dataset_splits: [train_prefs, test_prefs]
beta: 0.01
bf16: true
gradient_accumulation_steps: 4
per_device_train_batch_size: 2
gradient_checkpointing: true
learning_rate: 5.0e-6
lr_scheduler_type: cosine
max_length: 256
max_steps: -1
optim: paged_adamw_32bit
output_dir: data/zephyr-dpo
warmup_ratio: 0.1
hub_token: hf_secret
"""
FACTORY = """
model_name_or_path: {model}
stage: dpo
finetuning_type: lora
lora_rank: 4
lora_target: q_proj,v_proj
pref_beta: 0.01
pref_loss: sigmoid
dataset: mine
template: llama3
cutoff_len: 256
max_samples: 1000
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 5.0e-6
num_train_epochs: 3.0
lr_scheduler_type: cosine
warmup_ratio: 0.1
eval_steps: 500
hf_hub_token: hf_secret
"""
AXOLOTL = """
base_model: {model}
rl: dpo
rl_beta: 0.01
datasets:
  - path: data/chats.jsonl
    type: chat_template.default
    split: train
    field_messages: conversation
    field_chosen: good
    field_rejected: rejected
adapter: lora
lora_r: 4
lora_alpha: 8
lora_target_modules: [q_proj, v_proj]
sequence_len: 256
micro_batch_size: 4
gradient_accumulation_steps: 2
num_epochs: 3
optimizer: adamw_bnb_8bit
learning_rate: 5e-6
warmup_ratio: 0.1
warmup_steps: 0
wandb_project:
sample_packing: false
hf_token: hf_secret
"""


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (HANDBOOK, ["torch_dtype", "attn_implementation", "optim", "hub_token"]),
        (FACTORY, ["template", "hf_hub_token", "eval_steps"]),
        (AXOLOTL, ["sample_packing", "hf_token", "optim", "datasets.0.type"]),
    ],
    ids=["handbook", "llama_factory", "axolotl"],
)
def test_a_dpo_config_is_imported_and_passes_check(text, left, cli, llama, no_weights):
    Path("data").mkdir()
    rows = tiny.pairs(6)
    tiny.write_rows("data/pairs.jsonl", rows)
    tiny.write_rows(
        "data/chats.jsonl",
        [{"conversation": r["prompt"], "good": r["chosen"], "rejected": r["rejected"]} for r in rows],
    )
    Path("data/mine.json").write_text(json.dumps([{"q": "red", "yes": "cat", "no": "dog"}]))
    entry = {"file_name": "mine.json", "ranking": True, "columns": {"prompt": "q", "chosen": "yes", "rejected": "no"}}
    Path("data/dataset_info.json").write_text(json.dumps({"mine": entry}))
    Path("theirs.yaml").write_text("\ufeff" + text.format(model=llama).replace("\n", "\r\n"))
    code, _, stderr = cli("import", "theirs.yaml", "--num-processes", "4", "--out", "ours.yaml")
    assert code == 0 and "hf_secret" not in stderr + Path("ours.yaml").read_text()
    assert [line.split(":")[0].strip() for line in stderr.partition("Not carried over:\n")[2].splitlines()] == left
    recipe = Recipe.parse(read_recipe("ours.yaml"))
    train, lora = recipe.train, recipe.model.lora
    assert (recipe.method.name, recipe.method.options["beta"], recipe.data.max_length) == ("dpo", 0.01, 256)
    assert (lora.r, lora.lora_alpha, lora.target_modules) == (4, 8, ["q_proj", "v_proj"])
    assert (train.global_batch_size, train.learning_rate, train.num_train_epochs) == (32, 5e-6, 3)
    assert (train.lr_scheduler_type, train.warmup_steps) == ("cosine", 0.1)
    assert cli("check", "ours.yaml")[0] == 0


def test_an_import_counts_prompts_trains_all_weights_by_default_and_names_what_does_not_fit():
    config = {"model_name_or_path": "a/b", "dataset_name": "c/d", "num_generations": 4, "lr_scheduler_type": "wsd"}
    Path("c.yaml").write_text(yaml.safe_dump(config))
    recipe = yaml.safe_load(text := alignkit.import_recipe("c.yaml", num_processes=3))
    assert (recipe["method"]["name"], recipe["train"]["global_batch_size"], recipe["model"]["lora"]) == (
        "grpo",
        6,
        None,
    )
    assert "lr_scheduler_type: `train.lr_scheduler_type` does not take" in text and "needs a `reward`" in text
    for written, message in (("a: 1", "no config that is known"), ("model_name_or_path: a/b", "--method")):
        Path("c.yaml").write_text(written)
        with pytest.raises(UserError, match=message):
            alignkit.import_recipe("c.yaml")


@pytest.mark.parametrize("name", list(METHODS))
def test_a_new_recipe_is_short_and_has_the_methods_defaults(name):
    text = alignkit.init(name, out="r.yaml")
    recipe = Recipe.parse(read_recipe("r.yaml"))
    assert len(text.splitlines()) < 30
    assert METHODS[name].parse(recipe.method.options).model_dump(exclude={"index"}, exclude_defaults=True) == {}
    with pytest.raises(UserError, match="exists"):
        alignkit.init(name, out="r.yaml")


def test_the_schema_takes_every_shipped_recipe_and_finds_mistakes():
    Draft202012Validator.check_schema(schema := alignkit.schema())
    validator = Draft202012Validator(schema)
    for name in shipped_recipes():
        assert [error.message[:200] for error in validator.iter_errors(read_recipe(name))] == [], name
    wrong = [{"trian": {}}, {"method": "dop"}, {"method": {"name": "dpo", "bta": 1}}, {"train": {"seed": "a"}}]
    assert not any(map(validator.is_valid, wrong))


@pytest.mark.parametrize(
    ("config", "key", "expected"),
    [
        ({"dataset_name": "c/d", "output_dir": "support-bot-sft"}, "method", {"name": "sft"}),
        ({"dataset_name": "c/d", "loss_type": "simpo", "beta": 2.0}, "method", {"name": "simpo", "beta": 2.0}),
        (
            {
                "packing": True,
                "dataset_mixer": {"c/d": 0.5, "e/f": 0},
                "dataset_splits": ["train_a", "train_b", "test_a"],
            },
            "data",
            {
                "train": [{"path": "c/d", "split": split, "fraction": 0.5} for split in ("train_a", "train_b")],
                "eval": [{"path": "c/d", "split": "test_a"}],
            },
        ),
        (
            {"packing": True, "datasets": [{"path": "json", "data_files": ["a.jsonl"], "split": "train"}]},
            "data",
            {"train": [{"path": "a.jsonl"}]},
        ),
    ],
)
def test_trls_other_ways_to_say_it(config, key, expected):
    Path("c.yaml").write_text(yaml.safe_dump({"model_name_or_path": "a/b"} | config))
    assert yaml.safe_load(alignkit.import_recipe("c.yaml"))[key] == expected
