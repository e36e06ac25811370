"""Streams and weighted sources in two processes, against one. Each process of the launch runs this file."""

import os
from pathlib import Path

import pytest
import torch

import alignkit
from alignkit.evaluation import curves
from tests.support import runs, tiny
from tests.support.launching import CONFIGS, launch, strict_zero

pytestmark = pytest.mark.distributed

RECIPE = {
    "method": "dpo",
    "model": {"name": "model", "dtype": "float32", "lora": {"r": 4, "lora_alpha": 8}},
    "train": {"global_batch_size": 4, "max_steps": 3, "save_steps": 1, "learning_rate": 5e-3, "adam_epsilon": 1e-4},
}


class Pairs(torch.utils.data.IterableDataset):
    def __init__(self, count, seed):
        self.rows = tiny.pairs(count, seed)

    def __iter__(self):
        return iter(self.rows)


def streamed(rank):
    """The training stream of each rank has other rows, and only those of the first may count."""
    return RECIPE | {"data": {"train": Pairs(20, seed=rank), "eval": Pairs(3, seed=5)}}


def weighted():
    sources = [{"path": tiny.pairs(6), "weight": 0.5}, {"path": Pairs(9, seed=1), "max_rows": 2, "weight": 2}]
    return RECIPE | {"data": {"train": sources}}


@pytest.mark.parametrize("backend", ["ddp", pytest.param("zero3", marks=pytest.mark.slow)])
def test_two_processes_train_on_the_rows_of_one(backend):
    tiny.save_model("model")
    launch(strict_zero(3) if backend == "zero3" else CONFIGS / "ddp.yaml", "-m", __name__)
    for name, recipe in (("streamed", streamed(rank=0)), ("weighted", weighted())):
        alignkit.train(recipe, {"output_dir": f"one/{name}"})
        summary = runs.summary(f"two/{name}")
        assert (summary["backend"], summary["world_size"]) == (backend, 2)
        runs.assert_same_run(f"two/{name}", f"one/{name}")
    assert not Path("two/refused").exists()


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    os.environ["ALIGNKIT_CACHE"] = str(Path(f"cache-{rank}").resolve())  # as on two nodes
    curves.draw_curves = lambda runs: None
    with runs.stopped_after(2):
        alignkit.train(streamed(rank), {"output_dir": "two/streamed"})
    alignkit.train(streamed(rank), {"output_dir": "two/streamed"})
    with pytest.raises(alignkit.UserError, match="began on other rows"):
        alignkit.train(streamed(rank + 1), {"output_dir": "two/streamed"})
    with pytest.raises(alignkit.UserError, match=r"data\.eval: the processes got different rows"):
        alignkit.train(weighted(), {"data.eval": Pairs(3, seed=rank), "output_dir": "two/refused"})
    alignkit.train(weighted(), {"output_dir": "two/weighted"})
