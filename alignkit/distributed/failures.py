"""An error on one rank ends them all, on every node, with that rank's message."""

import json
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Lock, Thread
from typing import NoReturn

from alignkit.core.errors import UserError, explain
from alignkit.core.escaping import visible
from alignkit.distributed.context import DistributedContext
from alignkit.distributed.store_signal import POLL, StoreSignal

#: Seconds that a rank gets to meet the same error itself, and so to tidy up.
GRACE = 3


@contextmanager
def failing_together() -> Iterator[None]:
    """End the processes of all ranks when the block raises on any of them.

    A thread watches for the others' failures, because this rank may be stuck in a collective operation. Only the
    command line may use this, since it exits the process.
    """
    rank = DistributedContext().rank
    node = os.environ.get("GROUP_RANK")
    failure_signal = StoreSignal("failure")
    done = Event()
    exit_lock = Lock()

    def exit_with(report: str) -> NoReturn:
        exit_lock.acquire()  # never released, so that only one thread goes on
        failed_rank, failed_node, message, exit_code = json.loads(report)
        leads_another_node = node != failed_node and os.environ.get("LOCAL_RANK") == "0"
        if rank == failed_rank or leads_another_node:  # once in each node's log
            print(f"error: rank {failed_rank}: {visible(message)}", file=sys.stderr, flush=True)
        failure_signal.acknowledge(3 * GRACE)  # the first to leave would break the others' collectives
        os._exit(exit_code)

    def fail(message: str, exit_code: int) -> NoReturn:
        first_report = failure_signal.send(json.dumps([rank, node, message, exit_code]))
        exit_with(first_report)

    def watch() -> None:
        while not done.wait(POLL):
            report = failure_signal.receive()
            if report and not done.wait(GRACE):
                exit_with(report)

    watcher = Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except (UserError, OSError) as error:
        fail(explain(error), exit_code=2)
    except Exception:
        fail(traceback.format_exc(), exit_code=1)
    finally:
        done.set()
        watcher.join()
