"""Builds the device reports that ``hitmill devices`` and the workers publish."""

import os
import platform
from collections.abc import Mapping

from hitmill.devices import self_test  # noqa: F401  (importing it registers every kernel)
from hitmill.kernels.language import KERNELS
from hitmill.kernels.targets.base import Target
from hitmill.kernels.targets.cpu import CORE_COUNT
from hitmill.kernels.targets.geometry import GpuProperties, LaunchPlan
from hitmill.kernels.targets.gpu import GpuTarget
from hitmill.schemas.devices import DeviceReport, KernelPlan


def describe_gpu(gpu: GpuProperties, plans: Mapping[str, LaunchPlan]) -> DeviceReport:
    """Return the report of ``gpu``, which need not be present. Kernels not in ``plans`` get the default."""
    kernel_plans = [
        KernelPlan(
            name=name,
            threads=plan.threads,
            min_blocks=plan.min_blocks,
            resident_blocks=plan.resident_blocks,
            blocks=plan.max_blocks,
            launch_bounds=plan.launch_bounds,
        )
        for name, kernel in sorted(KERNELS.items())
        if kernel.on_gpu and kernel.body.__module__.startswith("hitmill.")
        for plan in [plans.get(name) or LaunchPlan.create_default(gpu)]
    ]
    return DeviceReport(
        device="",
        name=gpu.name,
        kind="gpu",
        arch=gpu.arch,
        compute_units=gpu.compute_units,
        warp_size=gpu.warp_size,
        kernels=kernel_plans,
    )


def describe_device(target: Target) -> DeviceReport:
    """Return the report of ``target``. The plan of a kernel that has run reflects the driver's occupancy."""
    if not isinstance(target, GpuTarget):
        return DeviceReport(
            device="cpu",
            name="CPU",
            kind="cpu",
            arch=platform.machine(),
            compute_units=CORE_COUNT,
            memory_bytes=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        )
    launched_plans = {kernel.name: plan for (kernel, _, _), (_, plan) in target.programs.items()}
    report = describe_gpu(target.properties, {**target.plans, **launched_plans})
    report.device, report.tuned = target.name.split()[0], bool(target.plans)
    report.free_memory_bytes, report.memory_bytes = target.get_memory_bytes()
    return report
