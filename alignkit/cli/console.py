"""Send logs and error messages to stderr. In a distributed launch, only the main rank logs."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from alignkit.core.connection import HUB
from alignkit.core.errors import UserError, explain
from alignkit.core.escaping import visible


def is_main_process() -> bool:
    """Whether this is rank 0, or the only process."""
    return os.environ.get("RANK", "0") == "0"


def all_ranks_together() -> AbstractContextManager[None]:
    """Return a context in which an error on one rank ends all ranks. In a single process, it does nothing."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return nullcontext()
    from alignkit.distributed.failures import failing_together

    return failing_together()


class _StderrHandler(logging.Handler):
    """Prints log records to `sys.stderr`, which it looks up for each line because a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + visible(record.getMessage()), file=sys.stderr)


@contextmanager
def reporting() -> Iterator[None]:
    """Show the log, and turn an error that the user can fix into a message and exit code 2."""
    logger = logging.getLogger("alignkit")
    handler = _StderrHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns on import of optional kernels
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # DeepSpeed's calls, in every step
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate passes it to DDP
    if not (is_main_process() and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with HUB.falling_back_to_cache():
            yield
    except (UserError, OSError) as error:
        print(f"error: {visible(explain(error))}", file=sys.stderr)
        raise SystemExit(2) from None
    finally:
        logger.removeHandler(handler)
