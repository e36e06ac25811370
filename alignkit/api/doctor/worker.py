"""The process that makes the checks. `supervisor.py` starts it, and reads each result from a file."""

import faulthandler
import gc
import json
import os
import signal
import sys
import time
import traceback
from dataclasses import asdict, replace
from pathlib import Path
from pkgutil import resolve_name
from threading import Lock, Thread
from typing import Any, NoReturn

from alignkit.api.doctor.results import CHECKS, LAUNCH_CHECKS, CheckResult
from alignkit.api.doctor.supervisor import TRACE_LINES, result_file
from alignkit.api.doctor.workspace import Workspace
from alignkit.core.errors import UserError

#: The most characters of an exception's message.
MESSAGE_LENGTH = 400
#: The seconds that a rank waits for the others before it exits, since that breaks their collectives.
FAREWELL_SECONDS = 5


def run_check(name: str, workspace: Workspace) -> CheckResult:
    """Make one check in this process. An exception becomes a failure that has a `trace`."""
    started = time.monotonic()
    try:
        check = resolve_name(f"alignkit.api.doctor.{CHECKS[name]}")
        result: CheckResult = check(workspace)
    except Exception as error:  # drivers, compilers and broken installations raise errors of all types
        message = " ".join(str(error).split())[:MESSAGE_LENGTH]
        reason = message if isinstance(error, UserError) else f"{type(error).__name__}: {message}"
        frames = traceback.extract_tb(error.__traceback__)[-TRACE_LINES:]
        trace = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames]
        advice = "Install what the check `versions` names." if isinstance(error, ModuleNotFoundError) else None
        result = CheckResult("fail", reason, advice=advice, trace=trace)
    return replace(result, name=name, seconds=round(time.monotonic() - started, 1))


class Worker:
    """Makes checks in turn, until one raises an exception. In a launch, that of any rank ends all workers."""

    def __init__(self, workspace: Workspace, names: list[str]) -> None:
        self._workspace = workspace
        self._pending = list(names)
        #: Held while a result is written, and for good by the thread that ends the process.
        self._lock = Lock()
        #: Carries an exception's report to the other ranks, once they have joined.
        self._signal: Any = None

    def run(self) -> NoReturn:
        """Make the checks, and exit."""
        while self._pending:
            name = self._pending[0]
            result = run_check(name, self._workspace)
            if name in LAUNCH_CHECKS and self._signal is None:
                self._listen_to_other_ranks()
            if result.trace:
                self._end_with(self._first_failure(result))
            with self._lock:
                self._write(result, goes_on=True)
                self._pending.pop(0)
            gc.collect()
        self._exit()

    def _listen_to_other_ranks(self) -> None:
        """Start a thread that waits for another rank's failure, since this one may be stuck in a collective."""
        if "alignkit.distributed.context" not in sys.modules:  # torch does not import
            return
        from alignkit.distributed.store_signal import POLL, StoreSignal

        self._signal = StoreSignal("doctor")

        def listen() -> None:
            while not (report := self._signal.receive()):
                time.sleep(POLL)
            failure = CheckResult(**json.loads(report))
            while failure.name in self._pending[1:]:  # this rank has yet to write the result before it
                time.sleep(POLL)
            self._end_with(failure)

        Thread(target=listen, daemon=True).start()

    def _first_failure(self, own: CheckResult) -> CheckResult:
        """Tell the other ranks of this failure. Returns the first that any has sent, which caused the others."""
        if self._signal is None:
            return own
        own = replace(own, reason=f"On rank {os.environ.get('RANK', 0)}: {own.reason}")
        return CheckResult(**json.loads(self._signal.send(json.dumps(asdict(own)))))

    def _end_with(self, failure: CheckResult) -> NoReturn:
        self._lock.acquire()
        if self._pending:
            self._write(replace(failure, name=self._pending[0]), goes_on=False)
        self._exit()

    def _write(self, result: CheckResult, goes_on: bool) -> None:
        # JSON has no NaN or infinity, so they become null.
        values = json.loads(json.dumps(asdict(result)), parse_constant=lambda _: None)
        path = result_file(self._workspace, result.name)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps({"result": values, "goes_on": goes_on}))
        partial.replace(path)

    def _exit(self) -> NoReturn:
        """Exit without the libraries' own shutdown, which can hang after an error."""
        if self._signal is not None:
            self._signal.acknowledge(FAREWELL_SECONDS)
        os._exit(0)


def _exit_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)  # it returns when the supervisor's end of the pipe closes
    os._exit(1)


def main() -> None:
    """Make the checks that the command line names."""
    scratch, folder, world_size, *names = sys.argv[1:]
    faulthandler.register(signal.SIGUSR2, chain=True)
    Thread(target=_exit_with_supervisor, daemon=True).start()
    Worker(Workspace(Path(scratch), Path(folder), int(world_size)), names).run()


if __name__ == "__main__":
    main()
