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
    """For the command line only: it ends the process."""
    rank, node = DistributedContext().rank, os.environ.get("GROUP_RANK")
    alarm, done, ending = StoreSignal("failure"), Event(), Lock()

    def end(report: str) -> NoReturn:
        ending.acquire()  # by one thread only
        failed, its_node, message, code = json.loads(report)
        if rank == failed or (node != its_node and os.environ.get("LOCAL_RANK") == "0"):  # once in each node's log
            print(f"error: rank {failed}: {visible(message)}", file=sys.stderr, flush=True)
        alarm.acknowledge(3 * GRACE)  # the first to leave would break the others' collectives
        os._exit(code)

    def watch() -> None:
        while not done.wait(POLL):
            if (report := alarm.heard()) and not done.wait(GRACE):
                end(report)

    watcher = Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except (UserError, OSError) as error:
        end(alarm.sound(json.dumps([rank, node, explain(error), 2])))
    except Exception:
        end(alarm.sound(json.dumps([rank, node, traceback.format_exc(), 1])))
    finally:
        done.set()
        watcher.join()
