"""Launch geometry: the block size, the launch bounds and the grid size of each kernel."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Self

DEFAULT_THREADS = 256
MAX_RESIDENT_BLOCKS = 10
EXECUTION_UNITS = 4
"""The SIMDs that share a block's waves on an AMD GPU. A GCN or CDNA compute unit has four. An RDNA one has
two, but by default a block runs on a work-group processor, which pairs two compute units."""


@dataclass(frozen=True)
class GpuProperties:
    """The properties of a GPU that a launch plan depends on."""

    name: str
    arch: str
    compute_units: int
    warp_size: int
    resident_threads: int = 2048
    """The number of threads that a compute unit holds at once."""
    max_threads: int = 1024
    """The maximum block size."""

    @property
    def is_hip(self) -> bool:
        return not self.arch.startswith("sm_")


KNOWN_GPUS = {
    gpu.arch: gpu
    for gpu in (
        GpuProperties("MI50", "gfx906", 60, 64, 2560),
        GpuProperties("MI100", "gfx908", 120, 64, 2560),
        GpuProperties("MI210", "gfx90a", 104, 64),
        GpuProperties("MI300X", "gfx942", 304, 64),
        GpuProperties("RDNA 2", "gfx1030", 60, 32),
        GpuProperties("RDNA 3", "gfx1100", 60, 32),
        GpuProperties("RTX 2080 Ti", "sm_75", 68, 32, 1024),
        GpuProperties("A100", "sm_80", 108, 32),
        GpuProperties("Ampere", "sm_86", 108, 32, 1536),
        GpuProperties("RTX 4090", "sm_89", 128, 32, 1536),
        GpuProperties("H100", "sm_90", 132, 32),
        GpuProperties("RTX 5080", "sm_120", 84, 32, 1536),
    )
}


def get_known_gpu(arch: str) -> GpuProperties:
    """Return typical properties of the architecture ``arch``, to plan for a GPU that is not present."""
    if arch in KNOWN_GPUS:
        return KNOWN_GPUS[arch]
    if arch.startswith(("gfx10", "gfx11")):
        return replace(KNOWN_GPUS["gfx1100"], name="RDNA", arch=arch)
    return GpuProperties("unknown", arch, 60, 32 if arch.startswith("sm_") else 64)


@dataclass(frozen=True)
class LaunchPlan:
    """The geometry of one kernel on one GPU. Invalid numbers raise ``ValueError``."""

    gpu: GpuProperties
    threads: int
    min_blocks: int
    """The blocks per compute unit that the compiler must leave registers for."""
    resident_blocks: int
    """The blocks per compute unit in the grid."""

    def __post_init__(self) -> None:
        if not 0 < self.threads <= self.gpu.max_threads or self.threads % self.gpu.warp_size:
            raise ValueError(
                f"threads must be a whole number of warps of {self.gpu.warp_size}, "
                f"up to {self.gpu.max_threads}; got {self.threads}"
            )
        if not 1 <= self.min_blocks <= self.resident_blocks <= MAX_RESIDENT_BLOCKS:
            raise ValueError(
                f"1 <= min_blocks <= resident_blocks <= {MAX_RESIDENT_BLOCKS} must hold; "
                f"got {self.min_blocks} and {self.resident_blocks}"
            )

    @classmethod
    def create_default(cls, gpu: GpuProperties) -> Self:
        """Return the plan that fills each compute unit. ``limit_to_occupancy`` adapts it to a kernel."""
        threads, min_blocks = min(DEFAULT_THREADS, gpu.max_threads), 3 if gpu.is_hip else 1
        resident_blocks = min(gpu.resident_threads // threads, MAX_RESIDENT_BLOCKS)
        return cls(gpu, threads, min_blocks, max(resident_blocks, min_blocks))

    @property
    def launch_bounds(self) -> tuple[int, int]:
        """The second bound counts blocks per multiprocessor on CUDA, but waves per execution unit on HIP."""
        if not self.gpu.is_hip:
            return self.threads, self.min_blocks
        return self.threads, ceil(self.threads * self.min_blocks / (self.gpu.warp_size * EXECUTION_UNITS))

    @property
    def max_blocks(self) -> int:
        return self.gpu.compute_units * self.resident_blocks

    def get_block_count(self, item_count: int) -> int:
        """Return the grid size for ``item_count`` items: the whole GPU, but no idle block."""
        return min(self.max_blocks, -(-item_count // self.threads))

    def limit_to_occupancy(self, occupancy: int) -> Self:
        """Return this plan with at most ``occupancy`` resident blocks, the driver's figure for a kernel."""
        return replace(self, resident_blocks=max(self.min_blocks, min(self.resident_blocks, occupancy)))
