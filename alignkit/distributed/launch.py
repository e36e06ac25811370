"""Read the launcher's environment variables, and refuse launches that would not do what they seem to."""

import logging
import os

import torch

from alignkit.core.errors import UserError

logger = logging.getLogger(__name__)

#: Where srun and mpirun say how many tasks they started.
TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
#: Says that the launch asks for FSDP, once `take_over_fsdp` has run.
USE_FSDP = "ALIGNKIT_USE_FSDP"
#: The process of `accelerate launch` or `torchrun`, if one of them started this one.
LAUNCHER = os.getppid() if {"ACCELERATE_DYNAMO_BACKEND", "TORCHELASTIC_RUN_ID"} & set(os.environ) else None


def is_set(variable: str) -> bool:
    """Whether an environment variable is `true` or `1`."""
    return os.environ.get(variable, "").lower() in ("true", "1")


def launcher_is_gone() -> bool:
    """Whether the launcher has died. Some signals kill it without being passed on, and its workers keep running."""
    return LAUNCHER not in (None, os.getppid())


def refuse_unsupported_launch() -> None:
    """Refuse a launch config that asks for Megatron-LM, a dynamo backend, or any but data parallelism."""
    if is_set("ACCELERATE_USE_MEGATRON_LM"):
        raise UserError("alignkit does not run under Megatron-LM. Launch with a DDP, FSDP or DeepSpeed config.")
    for short_name, name in (("tp", "tensor"), ("cp", "context"), ("sp", "sequence")):
        key = f"parallelism_config_{short_name}_size"
        if os.environ.get(key.upper(), "1") not in ("1", "None"):
            raise UserError(f"alignkit has no {name} parallelism. Set {key} to 1 in the launch config.")
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        raise UserError("alignkit does not compile the whole model. Take the dynamo backend out of the launch config.")


def take_over_fsdp() -> None:
    """Hide an FSDP launch from Accelerate and transformers, since alignkit shards by itself.

    Accelerate would shard on GPUs only. transformers would leave every model that it loads, a judge too, without
    weights on all ranks of a node but the first.
    """
    if is_set("ACCELERATE_USE_FSDP"):
        os.environ[USE_FSDP] = os.environ.pop("ACCELERATE_USE_FSDP")
        os.environ.pop("ACCELERATE_USE_PARALLELISM_CONFIG", None)


def require_one_group(size: int) -> None:
    """Refuse the launch if more processes were asked for than the `size` that have found each other."""
    environment = os.environ
    if int(environment.get("WORLD_SIZE", size)) != size:
        raise UserError(
            f"WORLD_SIZE is {environment['WORLD_SIZE']}, but this process is alone. Launch with `accelerate launch` "
            "or `torchrun`, or unset it."
        )
    # Asked for several processes without a distributed type, Accelerate sets an address and starts one.
    if {"ACCELERATE_DYNAMO_BACKEND", "MASTER_ADDR"} <= set(environment) and "WORLD_SIZE" not in environment:
        raise UserError(
            "The launch asks for several processes, but Accelerate started one: it does so for --cpu, MULTI_CPU and "
            "NO. Use recipes/accelerate/ddp.yaml, on CPUs too. If one process is meant, unset MASTER_ADDR."
        )
    joined = int(environment.get("GROUP_WORLD_SIZE", size))  # the launchers, if the tasks are launchers
    for variable in TASK_COUNTS:
        tasks = int(environment.get(variable, 1))
        if tasks > joined:
            raise UserError(
                f"{tasks} tasks were started, and they would train apart. Start one `accelerate launch` a node with "
                f"--num_machines and --machine_rank, as recipes/slurm/train.sbatch does. If they are separate jobs, "
                f"unset {variable}."
            )


def warn_of_other_precision(dtype: torch.dtype) -> None:
    """Warn if the launch config asks for a mixed precision other than `dtype`, which the recipe has decided."""
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    used = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype, "no")
    if asked not in ("no", used):
        logger.warning("The launch config asks for %s, but model.dtype decides: this run is in %s.", asked, dtype)
