"""Finds the fastest launch geometry of each kernel, and stores it for each GPU model."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from hitmill.devices.tuning_migration import VERSION_1_KERNEL_NAMES
from hitmill.kernels.language import KERNELS
from hitmill.kernels.targets.geometry import GpuProperties, LaunchPlan
from hitmill.kernels.targets.gpu import GpuTarget
from hitmill.schemas.devices import Geometry, Tuning
from hitmill.schemas.errors import DeviceError

CANDIDATES = [(128, 1, 10), (256, 1, 2), (256, 1, 4), (256, 8, 8), (512, 1, 4), (512, 4, 4), (1024, 1, 2)]
"""Threads, minimum blocks and resident blocks."""
REPEAT_COUNT = 3
MAX_TIME_RATIO = 0.97
"""A plan replaces the best one so far only below this time ratio. A smaller gain is within the noise."""


class KernelTiming(NamedTuple):
    """The fastest plan of a kernel, and the kernel's time with the default plan and with that one."""

    plan: LaunchPlan
    default_s: float
    best_s: float


def list_candidate_plans(gpu: GpuProperties) -> list[LaunchPlan]:
    """Return the plans to try on ``gpu``, the default first."""
    others = [LaunchPlan(gpu, *geometry) for geometry in CANDIDATES if geometry[0] <= gpu.max_threads]
    return [LaunchPlan.create_default(gpu), *others]


def tune_kernels(
    target: GpuTarget, run_workload: Callable[[GpuTarget], object], plans: Iterable[LaunchPlan]
) -> dict[str, KernelTiming]:
    """Time ``run_workload`` with each of ``plans``, and return the timing of each kernel that it launches."""
    timings: dict[str, KernelTiming] = {}
    for plan in plans:
        trial_target = target.copy_for_timing(dict.fromkeys(KERNELS, plan))
        repeats: list[dict[str, float]] = [{} for _ in range(REPEAT_COUNT)]
        for trial_target.kernel_times_s in repeats:
            run_workload(trial_target)
        for name in repeats[0]:
            time_s = min(times_s[name] for times_s in repeats)
            best = timings.setdefault(name, KernelTiming(plan, time_s, time_s))
            if time_s < MAX_TIME_RATIO * best.best_s:
                timings[name] = KernelTiming(plan, best.default_s, time_s)
    return timings


def get_tuning_path(gpu: GpuProperties) -> Path:
    """Return the path of the tuning file for the model of ``gpu``."""
    default = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "hitmill" / "tuning"
    model = re.sub(r"[^A-Za-z0-9]+", "-", f"{gpu.name} {gpu.arch} {gpu.compute_units}")
    return Path(os.environ.get("HITMILL_TUNING_DIR") or default) / f"{model}.json"


def load_plans(gpu: GpuProperties) -> dict[str, LaunchPlan]:
    """Return the stored plans for ``gpu`` by kernel name. An invalid file raises ``DeviceError``."""
    path = get_tuning_path(gpu)
    if not path.exists():
        return {}
    try:
        tuning = Tuning.model_validate_json(path.read_bytes())
        new_names = VERSION_1_KERNEL_NAMES if tuning.format_version == 1 else {}
        return {
            new_names.get(name, name): LaunchPlan(gpu, **geometry.model_dump())
            for name, geometry in tuning.kernels.items()
        }
    except ValueError as error:
        raise DeviceError(
            f"The tuning file {path} cannot be used: {error}; delete it or run `hitmill tune`."
        ) from None


def save_plans(gpu: GpuProperties, plans: dict[str, LaunchPlan]) -> Path:
    """Replace the tuning file of ``gpu`` atomically with ``plans``, and return its path."""
    kernels = {
        name: Geometry.model_validate(plan, from_attributes=True) for name, plan in sorted(plans.items())
    }
    path = get_tuning_path(gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{os.getpid()}")
    temporary_path.write_text(Tuning(card=gpu.name, kernels=kernels).model_dump_json(indent=2))
    return temporary_path.replace(path)
