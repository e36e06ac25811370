"""What `check` says of memory. `benchmarks/memory.py` compares it with measured peaks."""

from pathlib import Path

import pytest
import transformers

import alignkit
from alignkit import UserError
from alignkit.api.train.memory_advice import advice_for_loading
from alignkit.config.model import Model
from tests.support import runs, tiny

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


def test_fsdp_shards_everything_and_gathers_the_embeddings_and_two_layers(parts):
    sharded = parts("model.lora=null", backend="fsdp", num_processes=8)
    assert sharded["weights"] == megabytes(4 * WEIGHTS / 8)
    assert sharded["gradients and optimizer"] == megabytes(12 * WEIGHTS / 8)
    embedding = 32000 * 4096
    gathered = (4 + 4) * (WEIGHTS - MATRICES) + 2 * embedding + (2 * 2 + 4) * MATRICES / 32  # with the head's copy
    assert sharded["gathered weights"] == megabytes(gathered)
    loading = parts("model.quantization=nf4", "train.micro_batch_tokens=8", backend="fsdp", num_processes=64)
    assert sum(loading.values()) == megabytes(MATRICES * (0.5 + 1 / 64) + 2 * (WEIGHTS - MATRICES))


def test_fsdp_also_gathers_the_embeddings_of_the_other_networks(parts, online):
    def gathered(method):
        overrides = {"model.name": "7b", "model.lora": None}
        recipe = online | {"method": method, "decoder": {"max_new_tokens": 1}}
        memory = alignkit.check(recipe, overrides, gpu_memory=24, backend="fsdp", num_processes=8).memory
        return memory.parts_mb["gathered weights"]

    reference_bytes = (4 + 2) * 32000 * 4096  # its embedding and its head
    assert gathered({"name": "grpo", "beta": 0.1}) - gathered({"name": "grpo", "beta": 0}) == megabytes(reference_bytes)


def test_float16_takes_what_bfloat16_takes_and_autocast_copies_the_trained_weights(parts):
    estimate = parts("model.lora=null", "model.dtype=float16")
    assert estimate == parts("model.lora=null", "model.dtype=bfloat16")
    assert estimate["trained weights in 16 bits"] == megabytes(2 * WEIGHTS)


def test_the_kv_cache_follows_the_model_and_the_free_memory(parts, online):
    online["train"] |= {"activation_checkpointing": True, "micro_batch_tokens": 512}
    online |= {"method": {"name": "grpo", "num_generations": 64}, "decoder": {"max_new_tokens": 1024}}
    online["data"]["max_length"] = 1024
    small_adapter = {"model.name": "7b", "model.lora": {"target_modules": ["q_proj"]}}
    row_bytes = 1280 * 512 * 1024  # its buffers grow by a quarter, and a token of Llama 2 7B takes 512 KiB

    def kv_cache(**launch):
        return alignkit.check(online, small_adapter, **launch).memory.parts_mb["KV cache"]

    assert kv_cache(gpu_memory=80, num_processes=8) == megabytes(32 * row_bytes)  # all of a rank's rows
    assert kv_cache(gpu_memory=80) == megabytes(53 * row_bytes)  # half of the 67 GiB that are free
    assert kv_cache(gpu_memory=24) == megabytes(9 * row_bytes)


def test_host_memory_is_estimated_for_a_node_and_warned_of(parts, recipe, cli):
    def host(**launch):
        return alignkit.check(recipe, ["model.lora=null"], gpu_memory=141, **launch).memory.host

    ddp = host(num_processes=16)
    assert ddp.num_processes == 8 and host(num_processes=16, num_machines=4).num_processes == 4
    assert ddp.parts_mb["weights as they are saved"] == megabytes((4 + 2) * WEIGHTS)  # once, not for each rank
    fsdp = alignkit.check(recipe, gpu_memory=80, backend="fsdp", num_processes=8).memory.host
    assert fsdp.parts_mb["weights as they load"] == megabytes(2 * WEIGHTS + 4 * ADAPTER)
    nf4 = alignkit.check(recipe, ["model.quantization=nf4"], gpu_memory=80, backend="fsdp", num_processes=2).memory.host
    assert nf4.parts_mb["weights as they load"] == megabytes(2 * 4 * 32000 * 4096)  # one weight in each process

    runs.write_recipe("recipe.yaml", recipe)
    command = "check recipe.yaml model.lora=null --backend fsdp --num-processes 16 --num-machines 2 --gpu-memory 80"
    for gibibytes, is_warned in (("32", True), ("128", False)):
        code, output, _ = cli(*command.split(), "--host-memory", gibibytes)
        assert code == 0 and "a node (8 processes)" in output and ("of host memory and has" in output) == is_warned
    with pytest.raises(UserError, match="num_machines is larger"):
        host(num_machines=2)


def test_check_refuses_int8_under_fsdp(recipe):
    with pytest.raises(UserError, match="FSDP cannot shard int8"):
        alignkit.check(recipe, {"model.quantization": "int8"}, backend="fsdp", num_processes=2)


@pytest.mark.parametrize(
    ("options", "backend", "advice"),
    [
        ({}, "ddp", "Set model.quantization=nf4, or shard the weights over several devices with FSDP or ZeRO-3."),
        ({}, "zero3", "Use more devices."),
        ({"lora": None}, "fsdp", "Train fewer weights with model.lora, or use more devices."),
        (
            {"lora": None, "from_config": {}, "dtype": "float16"},
            "ddp",
            "Shard the weights over several devices with FSDP.",
        ),
        ({"quantization": "int8"}, "single", "Set model.quantization=nf4."),
    ],
)
def test_advice_names_nothing_that_is_set_or_refused(options, backend, advice):
    assert advice_for_loading(Model.parse({"name": "-"} | options), backend) == advice


def test_check_says_when_the_4_bit_model_itself_is_too_large(parts, recipe):
    overrides = ["model.quantization=nf4", "train.activation_checkpointing=true"]
    for launch in ({}, {"backend": "fsdp", "num_processes": 64}):
        warning = alignkit.check(recipe, overrides, gpu_memory=3, **launch).warnings[0]
        assert "whole 4-bit model must fit one GPU" in warning
    (warning,) = alignkit.check(recipe, overrides, gpu_memory=4.5).warnings
    assert warning.endswith("fit. Lower data.max_length, or shard the weights over several devices with FSDP.")


def test_check_warns_of_a_launch_that_is_not_what_it_seems(recipe):
    assert "shards nothing in one process" in alignkit.check(recipe, backend="fsdp").warnings[0]
    assert "divided evenly among 2 machines" in str(alignkit.check(recipe, num_processes=3, num_machines=2))
