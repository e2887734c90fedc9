"""Selects the device for a call, and prepares one for a worker."""

import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from hitmill.kernels.language import Array
from hitmill.kernels.targets.base import Target, TargetError
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.schemas.errors import DeviceError, InputError

if TYPE_CHECKING:
    from hitmill.kernels.targets.cuda import CudaTarget
    from hitmill.schemas.devices import DeviceReport

log = logging.getLogger(__name__)

MIN_GPU_ROWS = 1_000_000
"""``auto`` keeps smaller inputs on the CPU, where they finish before the round trips to a GPU would."""
_NO_CONTEXT = nullcontext()


def open_target(device: str | Target, threads: int | None, columns: Iterable[Array] = ()) -> Target:
    """Return the target that ``device`` names.

    Args:
        device: ``auto``, ``cpu``, ``gpu``, ``gpu:N`` or a target.
        threads: The thread count of a CPU target. By default, one for each core.
        columns: The input. Device arrays select their own GPU, and ``auto`` needs ``MIN_GPU_ROWS`` host rows.

    Raises:
        InputError: ``device`` or ``threads`` is invalid.
        DeviceError: The requested GPU is absent or has failed.
    """
    if not isinstance(device, str) and isinstance(device, Target):  # The first test is much faster.
        return device
    if threads is not None and (not isinstance(threads, (int, np.integer)) or threads < 1):
        raise InputError(f"`threads` must be an integer >= 1, got {threads!r}.")
    if device == "cpu":
        return CpuTarget(threads)
    if device not in ("auto", "gpu"):
        if not (match := re.fullmatch(r"gpu:(\d{1,4})", str(device))):
            raise InputError(f"`device` must be auto, cpu, gpu or gpu:N, got {device!r}.")
        return open_gpu(int(match[1]))
    device_index, prefers_gpu = 0, False
    for column in columns:
        if not isinstance(column, np.ndarray):
            device_index, prefers_gpu = column.device.id, True
            break
        prefers_gpu |= len(column) >= MIN_GPU_ROWS
    if device == "gpu":
        return open_gpu(device_index)
    return (get_auto_gpu(device_index) if prefers_gpu else None) or CpuTarget(threads)


def activate_target(target: Target) -> AbstractContextManager[None]:
    """Activate ``target`` for a block of code, and raise its failures as ``DeviceError``."""
    return _NO_CONTEXT if type(target) is CpuTarget else _activate_device(target)


@contextmanager
def _activate_device(target: Target) -> Iterator[None]:
    try:
        with target.activate():
            yield
    except TargetError as error:
        raise DeviceError(str(error)) from error


@cache
def _detect_gpus() -> tuple[int, str]:
    """Return the number of GPUs, and the reason to give if it is 0."""
    if not find_spec("cupy"):
        return 0, "CuPy is not installed; install hitmill with the extra cuda12, cuda13 or rocm"
    try:
        from hitmill.kernels.targets.cuda import count_gpus

        return count_gpus(), "the driver finds none"
    except (ImportError, TargetError) as error:
        return 0, f"CuPy finds no usable driver and GPU ({str(error).strip().splitlines()[0]})"


def get_gpu_count() -> int:
    """Return the number of GPUs. It is 0 without CuPy or a driver."""
    return _detect_gpus()[0]


@cache
def open_gpu(device_index: int) -> "CudaTarget":
    """Return the target for GPU ``device_index``, with its tuned geometry, or raise ``DeviceError``."""
    gpu_count, reason = _detect_gpus()
    if not gpu_count:
        raise DeviceError(f"A GPU was requested, but {reason}. The devices 'cpu' and 'auto' need none.")
    if device_index >= gpu_count:
        raise DeviceError(f"gpu:{device_index} does not exist; the last GPU is gpu:{gpu_count - 1}.")
    from hitmill.devices.tuning import load_plans
    from hitmill.kernels.targets.cuda import CudaTarget, read_gpu_properties

    try:
        properties = read_gpu_properties(device_index)
    except TargetError as error:
        raise DeviceError(str(error)) from error
    return CudaTarget(device_index, properties, load_plans(properties))


@cache
def get_auto_gpu(device_index: int = 0) -> Target | None:
    """Return GPU ``device_index`` if it is usable and has passed the self-test. Otherwise log the reason."""
    if not get_gpu_count():
        return None
    from hitmill.devices.self_test import verify_gpu

    try:
        with activate_target(target := open_gpu(device_index)):
            target.get_memory_bytes()  # This fails if another process, or a parent, holds the GPU.
            verify_gpu(target, use_cache=True)
    except (DeviceError, MemoryError, RuntimeError, OSError) as error:  # CuPy may lack its compiler.
        log.warning("using the CPU, because %s", error)
        return None
    return target


os.register_at_fork(after_in_child=get_auto_gpu.cache_clear)


def get_gpu_uuids() -> list[str]:
    """Return a persistent name for each GPU, in the order of ``gpu:N``.

    A subprocess asks the driver, because CUDA fails in the forks of a process that has initialised it.
    """
    if not find_spec("cupy"):
        return []
    script = f"from {__name__} import _print_uuids; _print_uuids()"
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()


def _print_uuids() -> None:
    for device_index in range(get_gpu_count()):
        print(open_gpu(device_index).get_uuid())


def prepare_device(device: str | Target) -> "DeviceReport":
    """Load a device's kernels before it serves, and return its report.

    Raises:
        DeviceError: A GPU that ``device`` names is absent or fails the self-test. ``auto`` uses the CPU then.
    """
    from hitmill.devices.reports import describe_device
    from hitmill.devices.self_test import verify_gpu
    from hitmill.kernels.pixel.self_test import warm_up
    from hitmill.kernels.targets.gpu import GpuTarget

    target = (get_auto_gpu(0) or CpuTarget()) if device == "auto" else open_target(device, None)
    with activate_target(target):
        if isinstance(target, GpuTarget):
            verify_gpu(target, use_cache=False)
        else:
            warm_up(target)
        return describe_device(target)
