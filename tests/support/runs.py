"""Reading and comparing what runs leave behind."""

import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import yaml
from safetensors.torch import load_file

from alignkit.engine.learner import Learner
from alignkit.engine.tracking import Tracker
from alignkit.engine.trainer import Trainer
from alignkit.methods import METHODS
from alignkit.research.diffusion.methods.base import DiffusionMethod
from alignkit.research.gan.methods.gan import GAN

GANS = [name for name in METHODS if issubclass(METHODS[name], GAN)]
DIFFUSIONS = [name for name in METHODS if issubclass(METHODS[name], DiffusionMethod)]


def weights(run):
    """With a GAN's discriminator's, if there is one."""
    own, *rivals = sorted(Path(run).glob("*/*model.safetensors"), key=lambda path: path.parent.name == "discriminator")
    files = [*Path(run).glob("*/diffusion.safetensors"), *Path(run).glob("*/retriever.safetensors")]
    added = {k: v for path in files for k, v in load_file(path).items()}
    return load_file(own) | added | {f"discriminator/{k}": v for path in rivals for k, v in load_file(path).items()}


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def assert_same_run(run, other, atol=1e-5, all_learn=True):
    actual, expected = weights(run), weights(other)
    learnt = [value.abs().max() > 100 * atol for name, value in expected.items() if all_learn or "lora_B" in name]
    assert all(learnt) if all_learn else any(learnt), "too little was learnt to compare"
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)
    for line, expected_line in zip(metrics(run), metrics(other), strict=True):
        for name in ("step", "loss", "grad_norm", "learning_rate", "num_tokens"):
            assert line[name] == pytest.approx(expected_line[name], abs=100 * atol), name


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write_recipe(path, recipe):
    Path(path).write_text(yaml.safe_dump(recipe))
    return str(path)


@contextmanager
def stopped_after(step):
    """Interrupt a run once it has logged round `step`, before that round's checkpoint."""
    write = Tracker.write

    def write_then_stop(self, current, *values):
        write(self, current, *values)
        if current == step:
            raise KeyboardInterrupt

    with patch.object(Tracker, "write", write_then_stop), pytest.raises(KeyboardInterrupt):
        yield


def samples(run):
    return [json.loads(line) for line in Path(run, "samples.jsonl").read_bytes().splitlines()]


@contextmanager
def recorded():
    """Keep the `run` and the `updates` of the training inside."""
    seen, learn, train = SimpleNamespace(updates=[]), Learner.learn, Trainer.train

    def record_update(self, update, *arguments):
        seen.updates.append(update)
        return learn(self, update, *arguments)

    def record_run(self):
        seen.run = self.run
        train(self)

    with patch.object(Learner, "learn", record_update), patch.object(Trainer, "train", record_run):
        yield seen


def small_gan(name, reward):
    """A GAN's part of a recipe, with short answers and small searches."""
    options = {"num_rollouts": 2} if "num_rollouts" in METHODS[name].model_fields else {}
    options |= {"replay_rate": 0.5, "nucleus_rate": 0.5} if name == "coldgan" else {}
    return {
        "method": {"name": name, "discriminator_learning_rate": 5e-3, **options},
        "decoder": {"max_new_tokens": 4} | ({"num_simulations": 4} if name == "selfgan" else {}),
        "reward": reward if METHODS[name].online else None,
    }


def small_diffusion(method):
    """A diffusion method's part of a recipe, with small added modules."""
    method = {"name": method} if isinstance(method, str) else method
    small = {"latent_size": 8, "num_layers": 1, "num_decoder_layers": 1, "block_size": 4}
    return {
        "method": {key: size for key, size in small.items() if key in METHODS[method["name"]].model_fields} | method
    }
