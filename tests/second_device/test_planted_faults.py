"""Faults that a run on the CPU cannot show, planted in alignkit's code, end a run on the second device."""

import pytest
import torch

import alignkit
from alignkit.core.batch import Batch
from alignkit.decoding import sample
from alignkit.methods.rl.ppo import PPO
from tests.second_device.device import second_device


def plant_cpu_tensor(monkeypatch):
    select = Batch.select
    monkeypatch.setattr(Batch, "select", lambda batch, indices, device=None: select(batch, indices))


def plant_cpu_generator(monkeypatch):
    draw = sample.draw
    monkeypatch.setattr(sample, "draw", lambda logits, generators: draw(logits, [torch.Generator()] * len(generators)))


def plant_numpy(monkeypatch):
    objective = PPO.objective

    def looking_at_lengths(method, model, batch, *args, **kwargs):
        batch.lengths.numpy()
        return objective(method, model, batch, *args, **kwargs)

    monkeypatch.setattr(PPO, "objective", looking_at_lengths)


@pytest.mark.parametrize(
    ("plant", "message"),
    [(plant_cpu_tensor, "same device"), (plant_cpu_generator, "type for generator"), (plant_numpy, "to numpy")],
)
def test_a_fault_passes_on_the_cpu_and_is_caught(plant, message, online, monkeypatch):
    plant(monkeypatch)
    assert alignkit.train(online, {"train.max_steps": 1, "output_dir": "cpu"})["steps"] == 1
    with second_device(), pytest.raises((RuntimeError, TypeError), match=message):
        alignkit.train(online, {"train.max_steps": 1, "output_dir": "device"})
