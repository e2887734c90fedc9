"""Device reports, and the tuning file."""

from typing import Literal

from pydantic import BaseModel, Field


class Geometry(BaseModel):
    """The three numbers that tuning chooses for a kernel."""

    threads: int
    min_blocks: int
    resident_blocks: int


class KernelPlan(Geometry):
    name: str
    blocks: int = Field(description="The grid of a launch that fills the GPU.")
    launch_bounds: tuple[int, int]


class DeviceReport(BaseModel):
    device: str = Field(description="What to pass as `device`; empty for a GPU that is not present.")
    name: str
    kind: Literal["cpu", "gpu"]
    arch: str
    compute_units: int = Field(description="Multiprocessors, or CPU cores.")
    warp_size: int | None = None
    memory_bytes: int | None = None
    free_memory_bytes: int | None = None
    tuned: bool = False
    kernels: list[KernelPlan] = Field(default_factory=list)


class Tuning(BaseModel):
    """A tuning file. Kernels that it does not name keep the default geometry."""

    format_version: Literal[1, 2] = 2
    """Version 1 has other kernel names."""
    card: str
    kernels: dict[str, Geometry]
