"""The environment variables of the processes that make the checks."""

import os
import re
import sys
from pathlib import Path

#: The variables by which libraries find their caches. All are pointed to the scratch folder.
CACHES = (
    "ALIGNKIT_CACHE",
    "CUDA_CACHE_PATH",
    "HF_DATASETS_CACHE",
    "HF_HOME",
    "HF_HUB_CACHE",
    "MPLCONFIGDIR",
    "TMPDIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "TRITON_HOME",
    "XDG_CACHE_HOME",
)
#: The variables by which a process learns that it is one of several.
_LAUNCH_VARIABLE = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|SLURM_STEP_NUM_TASKS|ALIGNKIT_USE_FSDP"
    r"|(MASTER|TORCHELASTIC|ACCELERATE|FSDP|PARALLELISM_CONFIG|PMI|OMPI|MV2|MPI)_.*"
)


def is_launched() -> bool:
    """Whether Accelerate or torchrun has started this process, or a scheduler has started it as one of several."""
    if {"WORLD_SIZE", "ACCELERATE_DYNAMO_BACKEND", "ACCELERATE_USE_DEEPSPEED"} & set(os.environ):
        return True
    return any(
        os.environ.get(name, "1") != "1" for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    )


def world_size() -> int:
    """The number of processes that the launcher has started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def for_launch(scratch: Path) -> dict[str, str]:
    """The environment of a worker that takes this process's place in the launch. It is offline, with empty caches."""
    variables = dict(os.environ)
    for index, name in enumerate(CACHES):
        cache = scratch / str(index)  # a socket in TMPDIR must have a short path
        cache.mkdir(exist_ok=True)
        variables[name] = str(cache)
    variables.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    variables["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1"):
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables


def for_one_process(scratch: Path) -> dict[str, str]:
    """The environment of a worker that knows nothing of the launch, and sees only this rank's GPU."""
    variables = {name: value for name, value in for_launch(scratch).items() if not _LAUNCH_VARIABLE.fullmatch(name)}
    if "LOCAL_RANK" in os.environ:
        local_rank = int(os.environ["LOCAL_RANK"])
        visible = variables.get("CUDA_VISIBLE_DEVICES", str(local_rank)).split(",")
        variables["CUDA_VISIBLE_DEVICES"] = visible[local_rank % len(visible)]
    return variables
