"""Sweeps in real launches: a failure on one rank only, and preemption."""

import signal
import sys
from pathlib import Path

import pytest

import alignkit
from alignkit.evaluation.ranking import read_sweep
from tests.support import runs
from tests.support.launching import CONFIGS, accelerate, started, strict_zero

pytestmark = pytest.mark.distributed

METHOD = """
import os, pathlib, time, weakref
from alignkit import UserError
from alignkit.evaluation import curves
from alignkit.methods.preference.dpo import DPO

curves.draw_curves = lambda runs: None
weights = []
steps = []

class Faulty(DPO):
    fault: str = "none"

    def updates(self, batch, run):
        if run.step.index == 0:
            assert all(weight() is None for weight in weights), "an earlier run's model has not been freed"
            weights.extend(map(weakref.ref, run.policy.network.parameters()))
        if run.step.index == 1 and self.fault == "stall" and not pathlib.Path("resumed").exists():
            pathlib.Path("stalled").touch()
            time.sleep(3600)
        steps.append(run.step.index)
        yield from super().updates(batch, run)

    def objective(self, model, batch):
        if steps[-1] == 1 and self.fault == "rank" + os.environ.get("RANK", ""):
            raise UserError("Out of luck.")
        return super().objective(model, batch)
"""


@pytest.fixture
def sweep(recipe):
    """The arguments of a sweep of a method that can fail, without its grid."""
    Path("faulty.py").write_text(METHOD)
    runs.write_recipe("faulty.yaml", recipe | {"method": "faulty.py:Faulty"})
    return ["-m", "alignkit", "sweep", "faulty.yaml", "--out", "grid"]


def states():
    return {run["name"].removeprefix("fault-"): run["state"] for run in read_sweep(Path("grid"))["runs"]}


@pytest.mark.parametrize(
    ("backend", "faults"),
    [("ddp", ["rank1"]), pytest.param("zero3", ["rank1", "rank0"], marks=pytest.mark.slow)],
)
def test_a_failure_on_one_rank_is_survived(recipe, sweep, backend, faults):
    config = strict_zero(3) if backend == "zero3" else CONFIGS / "ddp.yaml"
    with started(accelerate(config, *sweep, f"method.fault=[{','.join(faults)},none,last]")) as process:
        assert process.finish() == 1
        log = process.log()[-8000:]
    assert states() == {"none": "finished", "last": "finished"} | dict.fromkeys(faults, "failed"), log
    errors = {run["name"]: run["error"] for run in read_sweep(Path("grid"))["runs"]}
    for fault in faults:
        assert errors[f"fault-{fault}"].startswith(f"rank {fault[-1]}: Out of luck.")
    assert "rank 1: Out of luck." in Path("grid/report.html").read_text()

    summary = runs.summary("grid/fault-last")
    assert (summary["backend"], summary["world_size"]) == (backend, 2)
    alignkit.train(recipe)
    runs.assert_same_run("grid/fault-last", "run", atol=3e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_launched", [False, True])
def test_a_signal_stops_the_sweep_and_fails_no_run(recipe, sweep, is_launched):
    arguments = [*sweep, "method.fault=[stall,none]"]
    command = accelerate(CONFIGS / "ddp.yaml", *arguments) if is_launched else [sys.executable, *arguments]
    with started(command) as process:
        process.wait_for("stalled")
        process.send_signal(signal.SIGTERM)
        assert process.finish() != 0
        assert "Step 1 is saved" in process.log()
    assert states() == {"stall": "to run", "none": "to run"}

    Path("resumed").touch()
    with started([sys.executable, *arguments]) as process:
        process.succeeds()
        assert "Resuming after step 1" in process.log()
    runs.assert_same_run("grid/fault-stall", "grid/fault-none")
