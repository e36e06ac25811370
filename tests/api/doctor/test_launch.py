"""`alignkit doctor` on two real processes."""

import json
from pathlib import Path

import pytest

from tests.support import launching

pytestmark = pytest.mark.distributed

#: Runs the command with its report in a file. `prelude` may plant a fault.
PROGRAM = """
import os, sys
from alignkit.api.doctor import supervisor
from alignkit.cli.app import main
is_second = os.environ["RANK"] == "1"
{prelude}
sys.stdout = sys.stderr if is_second else open("report.json", "w")
main()
"""
FAILING_WORKER = """
from alignkit.api.doctor import launch, worker
launch.check_shared_folder = lambda workspace: 1 / 0
worker.main()
"""
IMPATIENT_WORKER = """
from alignkit.api.doctor import launch, worker
launch.SHARING_SECONDS = 0.5
worker.main()
"""


def doctor(config, *checks, prelude=""):
    """The launcher's exit code, and the checks by their names."""
    Path("program.py").write_text(PROGRAM.format(prelude=prelude))
    command = launching.accelerate(launching.CONFIGS / config, "program.py", "doctor", "--json", *checks)
    with launching.started(command) as process:
        code = process.finish()
        assert Path("report.json").read_text(), process.log()
    assert list(Path().rglob(".alignkit-doctor*")) == []
    return code, {check["name"]: check for check in json.loads(Path("report.json").read_text())["checks"]}


def test_a_folder_that_is_not_shared_fails_after_the_collectives_pass():
    Path("elsewhere").mkdir()
    Path("impatient.py").write_text(IMPATIENT_WORKER)
    prelude = "supervisor.WORKER = 'impatient'\nif is_second: sys.argv += ['--folder', 'elsewhere']"
    code, checks = doctor("ddp.yaml", "distributed-grpo", prelude=prelude)
    assert code != 0 and [check["status"] for check in checks.values()] == ["pass", "fail", "skipped"]
    assert checks["collectives"]["details"]["world_size"] == 2
    assert checks["shared-folder"]["reason"] == "Rank 1 does not see the file that rank 0 has written."


@pytest.mark.slow
def test_an_exception_on_one_rank_reaches_the_main_rank_in_its_collective():
    Path("failing.py").write_text(FAILING_WORKER)
    code, checks = doctor("ddp.yaml", "distributed-grpo", prelude="if is_second: supervisor.WORKER = 'failing'")
    assert code != 0 and [check["status"] for check in checks.values()] == ["pass", "fail", "skipped"]
    assert checks["shared-folder"]["reason"].startswith("On rank 1: ZeroDivisionError")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "zero3", "fsdp"])
def test_a_sound_launch_passes(backend):
    code, checks = doctor(f"{backend}.yaml", "distributed-dpo", "distributed-grpo")
    assert code == 0 and {check["status"] for check in checks.values()} == {"pass"}, checks
    assert (
        checks["distributed-dpo"]["details"]["backend"] == checks["distributed-grpo"]["details"]["backend"] == backend
    )
    assert checks["ranks"]["reason"].startswith("All 2 ranks")
