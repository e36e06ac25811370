"""Compile `backend.cpp` and load it. This module must not import torch, since the library has to be loaded first."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("backend.cpp")
TORCH = Path(importlib.util.find_spec("torch").origin).parent


def obstacle():
    """Why this process cannot have the second device, or None if it can."""
    if sys.platform != "linux":
        return "the second device needs Linux"
    if any(TORCH.glob("lib/libc10_cuda*")) or any(TORCH.glob("lib/libc10_hip*")):
        return "the second device needs a CPU build of torch"
    if not shutil.which("g++"):
        return "the second device needs g++"
    if "torch" in sys.modules and not is_loaded():
        return "the second device needs a process of its own: run `make test-second-device`"
    return None


def is_loaded():
    return load.cache_info().currsize > 0


@cache
def load():
    """Load the library, and return it. It stays idle until `second_device` is entered."""
    if reason := obstacle():
        raise RuntimeError(reason)
    return ctypes.CDLL(str(_compiled()))


def _compiled():
    """The library's path. It is compiled once for each source and each installation of torch."""
    inputs = SOURCE.read_text() + str(TORCH) + importlib.metadata.version("torch")
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR", Path.home() / ".cache/torch_extensions"))
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"second_device-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.so"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            unfinished = path.with_suffix(".partial")
            compiling = ["-std=c++20", "-O0", "-DNDEBUG", "-shared", "-fPIC", f"-I{TORCH}/include"]
            linking = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *compiling, SOURCE, *linking, "-o", unfinished], check=True)
            unfinished.rename(path)
    return path
