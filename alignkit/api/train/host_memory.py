"""Estimate the host memory that a run takes on one node."""

from dataclasses import dataclass

import psutil

from alignkit.config.hardware import Hardware

MB = 1 << 20
GIB = 1 << 30
#: Resident memory of Python with the libraries and a tokenizer loaded.
PROCESS_BYTES = 650 * MB
#: What CUDA's libraries and the compiler add to a process. It is an assumption, and has not been measured.
CUDA_PROCESS_BYTES = 2 * GIB


@dataclass(frozen=True)
class HostEstimate:
    """The peak resident memory of all processes on the node that needs the most, which is the first."""

    num_processes: int
    parts_mb: dict[str, int]
    #: The node's memory, if it is known.
    capacity_mb: int | None

    @property
    def total_mb(self) -> int:
        """The sum of the parts."""
        return sum(self.parts_mb.values())

    def __str__(self) -> str:
        processes = "1 process" if self.num_processes == 1 else f"{self.num_processes} processes"
        parts = [f"  {size:>9,} MB  {name}" for name, size in self.parts_mb.items() if size]
        return "\n".join([f"host memory: about {self.total_mb:,} MB a node ({processes})", *parts])


def host_of_cpu_run(hardware: Hardware, process_bytes: float) -> HostEstimate:
    """Estimate a run on CPUs, where each process has all that it needs, `process_bytes`, in host memory."""
    return _in_megabytes(hardware, {"processes": hardware.processes_per_node * process_bytes})


def host_of_gpu_run(hardware: Hardware, loading: float, saved: float) -> HostEstimate:
    """Estimate a run on GPUs. Files that are mapped into memory do not count, since the system can drop them.

    Args:
        loading: The bytes that a node's processes hold while the weights load.
        saved: The bytes that the first process holds while it writes a checkpoint or the final model.
    """
    num_processes = hardware.processes_per_node
    parts: dict[str, float] = {"Python and libraries": num_processes * (PROCESS_BYTES + CUDA_PROCESS_BYTES)}
    if loading > saved:  # they never happen at once
        parts["weights as they load"] = loading
    else:
        parts["weights as they are saved"] = saved
    return _in_megabytes(hardware, parts)


def _in_megabytes(hardware: Hardware, parts: dict[str, float]) -> HostEstimate:
    capacity_mb = None
    if hardware.host_memory:
        capacity_mb = round(hardware.host_memory * GIB / MB)
    elif hardware.gpu_memory is None:  # the estimate is for this machine
        capacity_mb = psutil.virtual_memory().total // MB
    parts_mb = {name: round(size / MB) for name, size in parts.items()}
    return HostEstimate(hardware.processes_per_node, parts_mb, capacity_mb)
