"""The launch for which `alignkit check` estimates memory."""

import math
from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from alignkit.config.options import Options

#: The processes that a node is taken to have at most, unless the number of nodes is given.
USUAL_NODE_SIZE = 8


class Hardware(Options):
    """The strategy, process count and sizes of memory that are given to `alignkit check`."""

    backend: Literal["single", "ddp", "fsdp", "zero1", "zero2", "zero3"] | None = None
    num_processes: PositiveInt = 1
    #: The memory of one GPU, in GiB. Without it, the estimate is for this machine's device.
    gpu_memory: PositiveFloat | None = None
    num_machines: PositiveInt | None = None
    #: The memory of one node, in GiB. Without it and `gpu_memory`, it is this machine's.
    host_memory: PositiveFloat | None = None

    @property
    def name(self) -> str:
        """The strategy's name. The default depends on the number of processes."""
        if self.backend:
            return self.backend
        return "ddp" if self.num_processes > 1 else "single"

    @property
    def zero_stage(self) -> int:
        """The DeepSpeed ZeRO stage, or 0 without DeepSpeed."""
        if not self.name.startswith("zero"):
            return 0
        return int(self.name.removeprefix("zero"))

    @property
    def shards_weights(self) -> bool:
        """Whether each process holds only its part of the weights."""
        return self.name in ("zero3", "fsdp")

    @property
    def processes_per_node(self) -> int:
        """The number of processes on one node."""
        num_machines = self.num_machines or math.ceil(self.num_processes / USUAL_NODE_SIZE)
        return math.ceil(self.num_processes / num_machines)

    @model_validator(mode="after")
    def _has_possible_process_count(self) -> Self:
        if self.backend == "single" and self.num_processes > 1:
            raise ValueError("the backend `single` has one process. Choose `ddp`, `fsdp` or a ZeRO stage.")
        if self.num_machines and self.num_machines > self.num_processes:
            raise ValueError("num_machines is larger than num_processes, which counts the processes of all nodes.")
        return self
