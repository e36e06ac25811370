"""What the keys of an Accelerate FSDP config do. The environment is the one that `accelerate launch` would set."""

import os
from unittest.mock import patch

import pytest
import yaml
from accelerate.commands import launch as accelerate_launch
from accelerate.utils import prepare_multi_gpu_env
from transformers.integrations import is_fsdp_enabled

import alignkit
from alignkit import UserError
from alignkit.config.schema import Recipe
from alignkit.distributed import launch
from alignkit.distributed.strategies.fsdp_config import FIXED_KEYS, FSDPConfig, check_fsdp_launch
from tests.support import runs
from tests.support.launching import CONFIGS, free_port

SHIPPED = yaml.safe_load((CONFIGS / "fsdp.yaml").read_text())


@pytest.fixture
def launched_with(tmp_path):
    """Give this process the FSDP variables of a launch with these keys, but none of a process group."""

    def set_variables(fsdp_config, **more):
        path = runs.write_recipe(tmp_path / "launch.yaml", SHIPPED | {"fsdp_config": fsdp_config} | more)
        options = ["--config_file", path, "--main_process_port", free_port(), "script.py"]
        arguments = accelerate_launch.launch_command_parser().parse_args(options)
        arguments, *_ = accelerate_launch._validate_launch_command(arguments)
        variables = prepare_multi_gpu_env(arguments)
        os.environ.update({key: value for key, value in variables.items() if "FSDP" in key or "PARALLELISM" in key})

    with patch.dict(os.environ):
        yield set_variables


def test_the_shipped_config_runs_without_a_warning(launched_with, recipe, caplog):
    launched_with(SHIPPED["fsdp_config"])
    check_fsdp_launch(Recipe.parse(recipe), world_size=2)
    assert not caplog.records
    assert FSDPConfig.of_launch() == FSDPConfig(True, True, False, frozenset())


def test_every_key_that_accelerate_knows_is_decided():
    known = {action.dest for action in accelerate_launch.launch_command_parser()._actions}
    honoured = {f"fsdp_{name}" for name in FSDPConfig.__dataclass_fields__} | {"fsdp_sharding_strategy"}
    # The first is refused. The second holds either way, since every rank loads the same weights.
    others = {"fsdp_offload_params", "fsdp_sync_module_states"}
    assert {key for key in known if key.startswith("fsdp_")} <= honoured | others | set(FIXED_KEYS)


@pytest.mark.parametrize(
    ("keys", "reshards"),
    [
        ({"fsdp_version": 2, "fsdp_reshard_after_forward": False}, False),
        ({"fsdp_sharding_strategy": "FULL_SHARD"}, True),
        ({"fsdp_sharding_strategy": "SHARD_GRAD_OP"}, False),
        ({"fsdp_sharding_strategy": 2}, False),
        ({"fsdp_version": 1, "fsdp_reshard_after_forward": "SHARD_GRAD_OP"}, False),
        ({"fsdp_version": 1, "fsdp_reshard_after_forward": "HYBRID_SHARD"}, True),
    ],
)
def test_each_spelling_of_resharding_is_honoured(keys, reshards, launched_with):
    launched_with(keys)
    assert FSDPConfig.of_launch().reshard_after_forward == reshards


def test_each_key_of_version_1_without_an_effect_is_named(launched_with, recipe, caplog):
    without_effect = {"fsdp_version": 1, "fsdp_auto_wrap_policy": "SIZE_BASED_WRAP", "fsdp_min_num_params": 1000}
    without_effect |= {"fsdp_forward_prefetch": True, "fsdp_backward_prefetch": "NO_PREFETCH"}
    without_effect |= {"fsdp_state_dict_type": "FULL_STATE_DICT", "fsdp_use_orig_params": False}
    without_effect |= {"fsdp_ignored_modules": "lm_head"}
    launched_with(without_effect | {"fsdp_sharding_strategy": "HYBRID_SHARD", "fsdp_activation_checkpointing": True})
    check_fsdp_launch(Recipe.parse(recipe), world_size=2)
    assert len(caplog.records) == len(without_effect) + 1
    assert all(f"`{key}: " in caplog.text for key in without_effect) and "hybrid_shard" in caplog.text
    assert FSDPConfig.of_launch().activation_checkpointing


@pytest.mark.parametrize(
    ("keys", "more", "message"),
    [
        ({"fsdp_offload_params": True}, {}, "zero3_offload.yaml"),
        ({"fsdp_sharding_strategy": "NO_SHARD"}, {}, "ddp.yaml"),
        ({"fsdp_version": 2}, {"parallelism_config": {"parallelism_config_tp_size": 2}}, "no tensor parallelism"),
    ],
)
def test_what_fsdp_does_not_do_is_refused_before_weights_load(keys, more, message, launched_with, recipe, no_weights):
    launched_with(keys, **more)
    with pytest.raises(UserError, match=message):
        alignkit.train(recipe)


def test_int8_is_refused(recipe):
    recipe["model"]["quantization"] = "int8"
    with pytest.raises(UserError, match="Set it to nf4"):
        check_fsdp_launch(Recipe.parse(recipe), world_size=2)
    with pytest.raises(UserError, match="Set it to nf4"):
        alignkit.check(recipe, backend="fsdp", num_processes=2)


def test_one_process_does_not_claim_to_shard(launched_with, recipe, caplog):
    launched_with(SHIPPED["fsdp_config"])
    assert alignkit.train(recipe, {"train.max_steps": 1})["backend"] == "single"
    assert "asks for FSDP, but" in caplog.text


def test_transformers_loads_weights_on_every_rank(launched_with):
    launched_with(SHIPPED["fsdp_config"])
    with patch("torch.distributed.is_initialized", return_value=True):
        assert is_fsdp_enabled()
        launch.take_over_fsdp()
        assert not is_fsdp_enabled()
