"""Keep glibc from handing freed tensors back to the system, only to fault their pages in again for the next ones."""

import ctypes
import os
import platform
from functools import cache

# The parameters of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


@cache
def keep_freed_memory(below_mb: int = 32) -> None:
    """Make glibc reuse freed blocks of less than `below_mb` megabytes. It takes no limit above 32.

    This affects the whole process. It does nothing with another C library, or if the environment tunes malloc itself.
    """
    library, _ = platform.libc_ver()
    is_tuned_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUN")) for name in os.environ)
    if library != "glibc" or is_tuned_by_user:
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, below_mb << 20)
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
