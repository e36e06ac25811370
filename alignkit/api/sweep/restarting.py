"""Go on with a sweep after a run has failed in a launch of several processes.

An error on one rank leaves the others waiting in a collective operation, and nothing can bring such a process group
back into step. So every process replaces itself with a new start of the same program. It keeps its process id, which
is all that the launcher watches. The new processes form a new group, and skip the runs that have failed.
"""

import json
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Lock, Thread
from typing import NoReturn
from uuid import uuid4

from alignkit.core.errors import UserError, explain
from alignkit.distributed.context import DistributedContext
from alignkit.distributed.store_signal import POLL, StoreSignal

logger = logging.getLogger(__name__)

#: The environment variable that lists, as JSON, the folders of the runs that have failed since the launch began.
FAILED_RUNS = "ALIGNKIT_FAILED_RUNS"
#: Seconds to wait for all ranks to confirm a message. If a rank has been killed, the launcher ends the others before
#: this time is over, and so no failure is recorded for a run that was only preempted.
CONFIRM_SECONDS = 60


def failed_in_this_launch() -> list[str]:
    """The absolute folders of the runs after whose failure this process has been started again."""
    folders: list[str] = json.loads(os.environ.get(FAILED_RUNS, "[]"))
    return folders


@contextmanager
def restarting_on_failure(
    ranks: DistributedContext, folder: Path, describe: Callable[[Exception], str], record: Callable[[str], None]
) -> Iterator[None]:
    """If the block raises on any rank, restart the processes of all ranks. Every rank enters it.

    Args:
        ranks: The processes of the launch.
        folder: The folder of the run that the block trains.
        describe: Turns the error into a message, on the rank that met it.
        record: Gets the first rank's message, on the main rank, before the restart.
    """
    name = ranks.on_main(lambda: uuid4().hex)
    failure_signal = StoreSignal(f"{name}/failure")
    port_signal = StoreSignal(f"{name}/port")
    environment = {**os.environ, FAILED_RUNS: json.dumps([*failed_in_this_launch(), str(folder.resolve())])}
    done = Event()
    restart_lock = Lock()

    def restart(message: str) -> NoReturn:
        restart_lock.acquire()  # never released, so that only one thread goes on
        failure_signal.acknowledge(CONFIRM_SECONDS)
        if ranks.is_main:
            try:
                record(message)
            except (UserError, OSError) as error:  # in the watching thread, nothing else would end the launch
                logger.error("The failure cannot be recorded, so the sweep ends: %s", explain(error))
                os._exit(2)
            port_signal.send(str(_free_port()))
        port = _wait_for(port_signal)
        port_signal.acknowledge(CONFIRM_SECONDS)
        if ranks.is_main:
            time.sleep(4 * POLL)  # it may host the store, whose end the others would take for a preemption
        # The launcher's store holds the old group's addresses, so the main rank hosts a new one.
        _start_again(environment | {"MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": "False"})

    def watch() -> None:
        while not done.wait(POLL):
            if message := failure_signal.receive():
                restart(message)

    watcher = Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
        ranks.gather(None)  # no rank stops watching while another may still fail
    except Exception as error:
        if failure_signal.receive() is None:  # or else this error may only be the result of another rank's
            failure_signal.send(describe(error))
        restart(_wait_for(failure_signal))
    finally:
        done.set()
        watcher.join()


def _wait_for(signal: StoreSignal) -> str:
    while (message := signal.receive()) is None:
        if signal.cut_off:  # the launch has ended
            os._exit(1)
        time.sleep(POLL)
    return message


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _start_again(environment: dict[str, str]) -> NoReturn:
    """Replace this process with a new start of its program, which inherits only stdin, stdout and stderr."""
    sys.stdout.flush()
    sys.stderr.flush()
    for path in list(Path("/dev/fd").iterdir()):
        descriptor = int(path.name)
        if descriptor > 2:  # libraries in C leave their sockets and devices open for the next program
            with suppress(OSError):  # it has been closed since it was listed
                os.set_inheritable(descriptor, False)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
