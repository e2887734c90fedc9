"""The self-test: a GPU must reproduce the CPU's results on a built-in input, bit for bit."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hitmill import kernels
from hitmill.jit_cache import hash_file, load_entry, save_entry
from hitmill.kernels.imaging import self_test as imaging
from hitmill.kernels.pixel import self_test as pixel
from hitmill.kernels.targets.base import Target
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.kernels.targets.gpu import GpuTarget
from hitmill.kernels.timepix3 import self_test as timepix3
from hitmill.kernels.tpc import self_test as tpc
from hitmill.kernels.tracks import self_test as tracks
from hitmill.schemas.errors import DeviceError

log = logging.getLogger(__name__)

PASSED, FAILED = b"passed", b"failed"


def run_self_test(target: Target) -> list[NDArray[Any]]:
    """Launch every GPU kernel on ``target``, and return results that must be equal on all targets."""
    modules = pixel, timepix3, tpc, tracks, imaging
    return [array for module in modules for array in module.run_self_test(target)]


def verify_gpu(target: GpuTarget, use_cache: bool) -> None:
    """Compare ``target`` with the CPU, and store the outcome on disk.

    Args:
        target: An activated GPU target.
        use_cache: Accept a stored outcome for the same GPU model, toolchain, geometry and kernel source.

    Raises:
        DeviceError: The results differ.
        TargetError: A kernel cannot be compiled or launched. This is not stored, as it can be transient.
    """
    entry_name = _get_entry_name(target)
    outcome = load_entry(entry_name) if use_cache else None
    if outcome is None:
        log.info("checking %s against the CPU; this compiles all kernels once", target.name)
        pairs = zip(run_self_test(target), run_self_test(CpuTarget()), strict=True)
        outcome = PASSED if all(np.array_equal(*pair, equal_nan=True) for pair in pairs) else FAILED
        save_entry(entry_name, outcome)
    if outcome != PASSED:
        raise DeviceError(f"{target.name} and the CPU differ on the built-in input; do not use this GPU")


def _get_entry_name(target: GpuTarget) -> str:
    paths = sorted(
        path for path in Path(kernels.__file__).parent.rglob("*") if path.suffix in (".py", ".cuh")
    )
    key = (
        target.name,
        target.properties,
        target.get_toolchain_versions(),
        target.plans,
        [*map(hash_file, paths)],
    )
    return f"self-test-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.bin"
