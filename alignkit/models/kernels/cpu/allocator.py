"""Keep glibc from handing freed tensors back to the system, only to fault their pages in again for the next ones."""

import ctypes
import os
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@cache
def keep_freed_memory(below_mb: int = 32) -> None:
    """For the whole process, unless the environment tunes malloc itself. glibc takes no limit above 32 MB."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith(("MALLOC_", "GLIBC_TUN")) for name in os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, below_mb << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
