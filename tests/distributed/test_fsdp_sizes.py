"""What FSDP reckons that gathered weights take, against what they do take. One process plays rank 0 of two."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from alignkit.config.model import Model
from alignkit.distributed.strategies import sharded_generation
from alignkit.distributed.strategies.fsdp_config import FSDPConfig
from alignkit.distributed.strategies.fsdp_sizes import unit_sizes
from alignkit.distributed.strategies.fsdp_units import is_gathered_rounded, layer_units, shard
from alignkit.models.loading import Loader
from alignkit.models.locate import locate

CPU = torch.device("cpu")


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["all", "lora"])
def test_the_sizes_are_those_of_the_gathered_weights(lora, llama, mesh):
    options = Model.parse({"name": llama, "lora": lora, "dtype": "bfloat16"})
    policy = Loader(options, CPU).trained_policy(locate(llama), [])
    shard(policy, mesh, FSDPConfig.of_launch())
    sizes = unit_sizes(policy, is_gathered_rounded(policy), with_gradients=False)
    for unit in (policy, *layer_units(policy)):
        unit.unshard()
    assert len(sizes.layers) == policy.config.num_hidden_layers
    assert sizes.outer + sum(sizes.layers) == sum(weight.nbytes for weight in policy.parameters())


def test_generating_one_layer_at_a_time_warns_once(mesh, caplog):
    sharded_generation._warn_once_of_slow_generation.cache_clear()
    for layers, warnings in (([], 0), ([torch.nn.Identity()], 1), ([torch.nn.Identity()], 1)):
        with sharded_generation.announcing(layers, lambda layer: None, CPU):
            assert caplog.text.count("very slow") == warnings
