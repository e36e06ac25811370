"""A rehearsal of `make gpu-check` on the CPU."""

import io
import os
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

from tests.support.launching import ROOT


def gpu_check(arguments, python=sys.executable):
    """The exit code, and the cells of the report's rows by their first. No temporary file may be left."""
    temporary = Path("temporary").absolute()
    temporary.mkdir()
    command = ["make", "-sC", ROOT, "gpu-check", f"PYTHON={python}", f"ARGS=--out {Path('out').absolute()} {arguments}"]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(temporary), "PYTHONPATH": ""}
    finished = subprocess.run(command, env=variables, capture_output=True, text=True)
    report = Path("out/report.md").read_text()
    assert report in finished.stdout, finished.stderr
    assert list(temporary.iterdir()) == []
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines() if line.startswith("| ")]
    return finished.returncode, {row[0]: row[1:] for row in rows if row[1] != "Status"}


@pytest.mark.slow
def test_every_part_runs_at_a_tiny_size():
    code, rows = gpu_check("--parts doctor tests tiny 8b --minutes 30")
    assert code == 0, rows
    assert rows["doctor: resume"][0] == "pass" and "tokens/s" in rows["doctor: float32"][1]
    assert rows["GPU tests"][0] == "skipped" and "needs a CUDA device" in rows["GPU tests"][1]
    assert rows["8b model"][0] == "skipped" and "needs a GPU" in rows["8b model"][1]
    assert rows["tiny dpo"][0] == rows["tiny grpo"][0] == "pass"
    assert all(rows["tiny dpo"]) and "losses within" in rows["tiny dpo"][-1]


def test_a_python_without_the_packages_skips_each_part_with_their_names():
    venv.create("bare", symlinks=True)
    code, rows = gpu_check("", python=Path("bare/bin/python").absolute())
    assert code != 0 and list(rows) == ["doctor", "1b model", "8b model", "GPU tests"]
    assert {status for status, _ in rows.values()} == {"skipped"}
    assert "torch" in rows["doctor"][1] and "pytest" in rows["GPU tests"][1]


@pytest.mark.slow
def test_a_part_that_takes_too_long_is_ended():
    Path("slow").mkdir()
    Path("slow/python").write_text(f'#!/bin/sh\nPYTHONPATH={Path("slow").absolute()} exec {sys.executable} "$@"\n')
    Path("slow/python").chmod(0o755)
    Path("slow/torch.py").write_text("import time\ntime.sleep(600)\n")
    code, rows = gpu_check("--parts tiny --minutes 0.4", python=Path("slow/python").absolute())
    assert code != 0 and rows == {"tiny model": ["fail", "it did not end within 6 s; see build-tiny.log"]}


def test_alignkit_runs_first_and_what_the_deadline_cuts_short_is_skipped(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import gpu_check as script

    sides = tmp_path / "sides.py"  # in the place of gpu_check_sides.py; TRL's side never ends
    result = {"description": "", "flops": {}, "step_seconds": 1, "run_peak_mb": 1, "estimate_mb": 1, "fallbacks": []}
    sides.write_text(
        "import json, pathlib, sys, time\n"
        "time.sleep(600 * (sys.argv[2] == 'run_trl'))\n"
        f"pathlib.Path(sys.argv[3], 'result.json').write_text(json.dumps({result}))\n"
    )
    monkeypatch.setattr(script, "SIDES", str(sides))
    monkeypatch.setattr(script, "LEAST_SECONDS", 0.1)
    report = io.StringIO()
    check = script.GpuCheck(tmp_path, tmp_path, 600, report)
    write = check.write

    def write_and_run_out_of_time(text):
        write(text)
        if "Speed against TRL" in text:
            check._deadline = time.monotonic() + 0.3

    monkeypatch.setattr(check, "write", write_and_run_out_of_time)
    check.run(["1b", "8b"])
    assert check.statuses == ["pass"] * 2 + ["skipped"] * 4
    assert "| 8b grpo | skipped |  | 1.00 s a step |" in report.getvalue()
