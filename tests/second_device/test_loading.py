"""Weights go to the device as they load, unless a strategy wants them on the host."""

import pytest
import torch

from alignkit.config.model import Model
from alignkit.models.loading import Loader
from alignkit.models.locate import locate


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
