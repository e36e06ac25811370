"""Run checks in a worker process, so that a crash or a hang costs only the check in which it happens."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from alignkit.api.doctor.results import CheckResult
from alignkit.api.doctor.workspace import Workspace

#: The module that the worker runs.
WORKER = "alignkit.api.doctor.worker"
POLL_SECONDS = 0.05
#: The seconds that a worker gets to print where it hangs, or to end after its last check.
GRACE_SECONDS = 10
#: The lines of a dead worker's output that are kept.
TRACE_LINES = 30


def run_in_worker(
    limits: Mapping[str, float], workspace: Workspace, variables: Mapping[str, str]
) -> Iterator[CheckResult]:
    """Start one worker, and yield the results of its checks. `limits` has each check's seconds, by its name.

    It stops after a check that raised an exception, crashed or hung. It always yields at least one result.
    """
    log = workspace.scratch / "worker.log"
    arguments = [str(workspace.scratch), str(workspace.folder), str(workspace.world_size), *limits]
    with log.open("wb") as output:
        # In a session of its own, the worker can be ended together with the compilers that it has started.
        worker = subprocess.Popen(
            [sys.executable, "-P", "-X", "faulthandler", "-m", WORKER, *arguments],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=variables,
            start_new_session=True,
        )
    with worker:
        try:
            for name, limit in limits.items():
                result, worker_goes_on = _await_result(name, limit, worker, workspace, log)
                yield result
                if not worker_goes_on:
                    break
            with suppress(subprocess.TimeoutExpired):
                worker.wait(GRACE_SECONDS)  # other ranks may still need it
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)


def result_file(workspace: Workspace, name: str) -> Path:
    """The file in which the worker leaves a check's result."""
    return workspace.scratch / f"result-{name}.json"


def _await_result(
    name: str, limit: float, worker: "subprocess.Popen[bytes]", workspace: Workspace, log: Path
) -> tuple[CheckResult, bool]:
    """Wait for one check. Returns its result, and whether the worker goes on to the next."""
    path = result_file(workspace, name)
    started = time.monotonic()
    while not path.exists() and worker.poll() is None and time.monotonic() - started < limit:
        time.sleep(POLL_SECONDS)
    if path.exists():
        message = json.loads(path.read_text())
        return CheckResult(**message["result"]), message["goes_on"]

    seconds = round(time.monotonic() - started, 1)
    if worker.returncode is None:
        reason = f"It did not end within {limit:g} s. If the machine is only slow, raise --timeout."
        worker.send_signal(signal.SIGUSR2)  # the worker prints where it is, and dies
        with suppress(subprocess.TimeoutExpired):
            worker.wait(GRACE_SECONDS)
    elif worker.returncode == -signal.SIGKILL:
        reason = "Its process was killed, as the system does when it runs out of memory."
    elif worker.returncode < 0:
        reason = f"Its process crashed ({signal.strsignal(-worker.returncode)})."
    else:
        reason = f"Its process exited with code {worker.returncode}."
    return CheckResult("fail", reason, name, trace=_last_words(log), seconds=seconds), False


def _last_words(log: Path) -> list[str]:
    """The innermost frames that Python printed as the worker died, or else the end of its output."""
    lines = [line[:300] for line in log.read_text(errors="replace").splitlines() if line.strip()]
    for index, line in reversed(list(enumerate(lines))):
        if line.startswith(("Current thread", "Stack (most recent call first)")):
            return lines[index:][:TRACE_LINES]
    return lines[-TRACE_LINES:]
