"""Record the cases that have no record yet. To record a case anew, delete its line first.

The runs and decoders were recorded with release 0.1.0. To use that release's code, from the repository's root:

    mkdir /tmp/release && git archive 9a09af9 alignkit recipes | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release:$PWD python -P -m tests.recorded.write

Plain `python -m tests.recorded.write` uses today's code, as a new method or decoder needs.
"""

import gc
import os
import tempfile
from contextlib import chdir
from pathlib import Path

import torch

import alignkit
from tests.recorded import cases, storage


def completed(records, names, observe):
    return {name: records[name] if name in records else observe(name) for name in names}


if __name__ == "__main__":
    print(f"Recording with {Path(alignkit.__file__).parent}")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["ALIGNKIT_CACHE"] = f"{folder}/cache"
        cases.write_inputs()
        gc.freeze()  # as in conftest.py
        storage.write_runs(completed(storage.read_runs(), cases.RUNS, cases.observe_run))
        storage.write("estimates", completed(storage.read("estimates"), cases.ESTIMATES, cases.observe_estimate))
        storage.write("decoders", completed(storage.read("decoders"), cases.DECODERS, cases.observe_decoder))
