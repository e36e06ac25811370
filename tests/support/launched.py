"""What each process of a distributed test runs: several recipes in one launch, since a launch is slow."""

import gc
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch

import alignkit
from alignkit.data import tokenised
from alignkit.distributed.strategies.strategy import Strategy
from alignkit.evaluation import curves
from alignkit.models.kernels.cpu import onednn
from tests.support import runs


def note(file, line):
    with Path(file).open("a") as notes:
        notes.write(f"{line}\n")


def build(*arguments, original=tokenised._build):
    note("tokenised_by.txt", os.environ["RANK"])
    original(*arguments)


def wrap(self, network, *arguments, original=Strategy.__init__):
    """How much of the largest weight a rank holds once the model is loaded."""
    largest = max(network.parameters(), key=lambda p: getattr(p, "ds_numel", p.numel()))
    note("loaded.txt", f"{job['overrides']['output_dir']} {'whole' if largest.numel() else 'sharded'}")
    original(self, network, *arguments)


if __name__ == "__main__":
    onednn.MIN_WEIGHTS, onednn.MAX_ROWS = 0, onednn.MAX_ROWS * 1000
    curves.draw_curves, tokenised._build, Strategy.__init__ = lambda runs: None, build, wrap
    for number, job in enumerate(json.loads(Path(sys.argv[1]).read_text())):
        with ExitStack() as stack:
            if job.get("stop"):
                stack.enter_context(runs.stopped_after(job["stop"]))
            if job.get("short_of_memory") and os.environ["RANK"] == "1":
                stack.enter_context(
                    patch("alignkit.distributed.strategies.zero_generation.free_memory", return_value=0)
                )
            alignkit.train(job["recipe"], job["overrides"])
        torch.distributed.barrier()  # a job is finished only once every rank has finished it
        note("finished.txt", number)
        gc.freeze()  # as in conftest.py
