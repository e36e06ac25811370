"""Weights go to the device as they load, unless a strategy wants them on the host."""

import pytest
import torch

from alignkit.config.model import Model
from alignkit.models.loading import Loader
from alignkit.models.locate import locate
from alignkit.models.packing.microbatches import MIN_GPU_BUDGET, automatic_budget


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["all", "lora"])
@pytest.mark.parametrize("on_host", [False, True])
def test_every_network_is_loaded_where_it_is_wanted(lora, on_host, llama, reward_run, device):
    loader = Loader(Model.parse({"name": "-", "lora": lora}), torch.device("cuda:0"), on_host=on_host)
    base, reward = locate(llama), locate(reward_run)
    networks = [loader.classifier(reward), loader.trained_policy(base, [])]
    if lora is None:
        networks.append(loader.reference(networks[1], base))
    networks += [loader.classifier(reward), loader.trained_classifier(reward), loader.trained_classifier(base)]
    networks += [loader.merged(reward), loader.backbone(base)]
    for network in networks:
        places = {tensor.device.type for tensor in (*network.parameters(), *network.buffers())}
        assert places == {"cpu" if on_host else "cuda"}
    assert (device.peak == 0) == on_host


def test_the_budget_counts_what_the_allocator_keeps_after_loading(llama, device, monkeypatch):
    policy = Loader(Model(name=llama), torch.device("cuda:0")).policy(locate(llama))
    budget = automatic_budget(policy, checkpointing=False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (0, device.capacity))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: device.capacity)
    assert automatic_budget(policy, checkpointing=False) == budget > MIN_GPU_BUDGET
