"""Launchers, nodes, users' DeepSpeed configs, and the launches that are refused."""

import json
import signal
import sys
from pathlib import Path

import pytest
import torch

import alignkit
from alignkit import UserError
from alignkit.config.schema import Recipe
from alignkit.distributed.strategies.zero_config import fit_to_recipe
from tests.support import runs
from tests.support.launching import CONFIGS, ROOT, accelerate, free_port, started

#: In the manner of the configs that people write for transformers' Trainer.
USUAL = {
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"},
    "gradient_accumulation_steps": 4,
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


def assert_as_one_process(backend, size=2):
    assert (runs.summary("run")["backend"], runs.summary("run")["world_size"]) == (backend, size)
    alignkit.train("recipe.yaml", ["output_dir=one"])
    runs.assert_same_run("run", "one")


def node(config, rank, port):
    nodes = ["--num_machines", "2", "--machine_rank", str(rank)]
    return started(accelerate(CONFIGS / config, *nodes, "-m", "alignkit", "train", "recipe.yaml", port=port))


@pytest.mark.distributed
def test_two_launchers_as_two_nodes_finish_one_run(recipe):
    runs.write_recipe("recipe.yaml", recipe)
    with node("multi_node.yaml", 0, port := free_port()) as first, node("multi_node.yaml", 1, port) as second:
        first.succeeds()
        second.succeeds()
    assert_as_one_process("zero3")


@pytest.mark.distributed
def test_an_error_on_one_rank_ends_both_nodes_with_its_message(online):
    # The first rank waits in the reward function, where no broken connection would reach it.
    Path("rewards.py").write_text(
        "import os, time\nfrom alignkit import UserError\nfrom alignkit.rewards.functions import FunctionScorer\n"
        "def fail(*arguments):\n    raise UserError('This node has a fault.')\n"
        "if os.environ['RANK'] == '1':\n    FunctionScorer.__call__ = fail\n"
        "def count(completions):\n    time.sleep(3600)\n"
    )
    runs.write_recipe("recipe.yaml", online)
    with node("ddp.yaml", 0, port := free_port()) as first, node("ddp.yaml", 1, port) as second:
        for launcher in (first, second):
            assert launcher.finish() != 0
            assert launcher.log().count("error: rank 1: This node has a fault.") == 1


@pytest.mark.distributed
@pytest.mark.slow
def test_torchrun_with_a_users_deepspeed_config(recipe):
    Path("ds.json").write_text(json.dumps(USUAL))
    recipe["train"] |= {"global_batch_size": 1, "max_steps": 4}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", "-m", "alignkit", "train", runs.write_recipe("recipe.yaml", recipe)]
    with started([*command, "--deepspeed", "ds.json"]) as process:
        process.succeeds()
        assert process.log().count("1 rows for 2 processes") == 1
    assert_as_one_process("zero3")


@pytest.mark.distributed
@pytest.mark.slow
def test_offloading_resumes_and_keeps_the_result(recipe):
    runs.write_recipe("recipe.yaml", recipe)
    with runs.stopped_after(2):
        alignkit.train(recipe, ["train.save_steps=1"])
    with started(accelerate(CONFIGS / "zero3_offload.yaml", "-m", "alignkit", "train", "recipe.yaml")) as process:
        process.succeeds()
    assert_as_one_process("zero3")


@pytest.mark.distributed
@pytest.mark.parametrize(
    ("config", "processes"),
    [
        ("zero2.yaml", 2),
        pytest.param("fsdp.yaml", 2, marks=pytest.mark.slow),
        pytest.param("single.yaml", 1, marks=pytest.mark.slow),
    ],
)
def test_the_sbatch_script_saves_and_requeues_at_its_signal(config, processes, stalling):
    """SLURM's commands are stand-ins here, with its environment set."""
    commands = {
        "srun": 'shift; echo $$ > step; SLURM_NODEID=0 SLURM_STEP_NUM_TASKS=1 exec "$@"',
        "scancel": 'kill -TERM "$(cat step)"',
        "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > requeued; fi',
    }
    Path("bin").mkdir()
    for name, text in commands.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_NODELIST": "node"}
    job["PROCESSES_PER_NODE"] = str(processes)
    job |= {"PATH": f"{Path('bin').resolve()}:{Path(sys.executable).parent}:/usr/bin:/bin", "MASTER_PORT": free_port()}
    script = ["bash", str(ROOT / "recipes/slurm/train.sbatch"), str(CONFIGS / config)]
    with started([*script, runs.write_recipe("recipe.yaml", stalling), "output_dir=my run"], **job) as process:
        process.wait_for("stalled")
        process.send_signal(signal.SIGUSR1)
        assert process.finish() != 0
    assert Path("requeued").read_text() == "requeue 7\n"
    assert json.loads(Path("my run/checkpoints/step-00000002/state.json").read_text())["shards"] == {
        "policy": processes
    }
    alignkit.train("my run")
    alignkit.train(stalling)
    runs.assert_same_run("my run", "run")


@pytest.mark.distributed
@pytest.mark.slow
def test_several_cpu_processes_that_would_be_one_are_refused(recipe):
    path = runs.write_recipe("recipe.yaml", recipe)
    with started(accelerate(CONFIGS / "single.yaml", "--cpu", "-m", "alignkit", "train", path)) as process:
        assert process.finish() != 0 and "Accelerate started one" in process.log()
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "Megatron-LM"),
        ({"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"}, "dynamo"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "4 tasks .* train apart"),
        ({"SLURM_STEP_NUM_TASKS": "2", "GROUP_WORLD_SIZE": "1"}, "--num_machines"),
    ],
)
def test_a_launch_that_is_not_what_it_seems_is_refused(variables, message, recipe, monkeypatch, no_weights):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message):
        alignkit.train(recipe)


@pytest.mark.parametrize(
    ("config", "quantization", "message"),
    [
        ({"zero_optimization": {"stage": 0}}, None, "no ZeRO stage"),
        ({"zero_optimization": {"stage": 3}}, "nf4", "cannot shard quantised"),
        ({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}}, None, "NVMe"),
        ({"optimizer": {"params": {"lr": 1e-5}}}, None, r"optimizer\.params\.lr"),
        ({"fp16": {"enabled": True}}, None, "fp16 on"),
    ],
)
def test_a_deepspeed_config_that_would_change_the_result_is_refused(config, quantization, message, recipe):
    recipe["model"]["quantization"] = quantization
    with pytest.raises(UserError, match=message):
        fit_to_recipe({"zero_optimization": {"stage": 2}} | config, Recipe.parse(recipe), torch.float32)
