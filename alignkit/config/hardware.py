"""The launch for which `alignkit check` estimates memory."""

from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from alignkit.config.options import Options


class Hardware(Options):
    """The strategy, process count and GPU size that are given to `alignkit check`."""

    backend: Literal["single", "ddp", "fsdp", "zero1", "zero2", "zero3"] | None = None
    num_processes: PositiveInt = 1
    #: The memory of one GPU, in GiB. Without it, the estimate is for this machine's device.
    gpu_memory: PositiveFloat | None = None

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

    @model_validator(mode="after")
    def _single_is_one(self) -> Self:
        if self.backend == "single" and self.num_processes > 1:
            raise ValueError("the backend `single` has one process. Choose `ddp`, `fsdp` or a ZeRO stage.")
        return self
