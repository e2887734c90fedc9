"""Assigns each worker of a machine a different GPU, through file locks."""

import fcntl
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path

from hitmill.schemas.errors import DeviceError

POLL_INTERVAL_S = 1

log = logging.getLogger(__name__)


def list_candidate_gpus(device: str, gpu_uuids: Sequence[str]) -> Sequence[str]:
    """Return those of ``gpu_uuids`` that ``device`` allows; none for the CPU.

    Raises:
        DeviceError: ``device`` requires a GPU that is absent.
    """
    if device == "cpu" or (device == "auto" and not gpu_uuids):
        return []
    index = device.partition(":")[2]
    candidates = gpu_uuids[int(index) : int(index) + 1] if index else gpu_uuids
    if not candidates:
        raise DeviceError(
            f"The worker's device is {device}, but {len(gpu_uuids)} GPUs were found. Check the driver "
            "and CuPy with `hitmill devices`, or use --device cpu."
        )
    return candidates


def acquire_gpu(uuids: Sequence[str], lock_directory: Path) -> str:
    """Wait for a free GPU, lock it until the worker exits, and return its UUID.

    Raises:
        DeviceError: The lock files cannot be created in ``lock_directory``.
    """
    try:
        lock_directory.mkdir(parents=True, exist_ok=True)
        flags = os.O_RDWR | os.O_CREAT
        descriptors = {uuid: os.open(lock_directory / f"{uuid}.lock", flags, 0o666) for uuid in uuids}
    except OSError as error:
        raise DeviceError(
            f"Cannot lock a GPU in {lock_directory}: {error}. Set HITMILL_GPU_LOCK_DIR."
        ) from None
    has_logged = False
    while True:
        for uuid, descriptor in descriptors.items():
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            log.info("claimed %s", uuid, extra={"action": "claim-gpu"})
            return uuid
        if not has_logged:
            log.warning(
                "no GPU is free: other workers hold all %d; waiting", len(uuids), extra={"action": "wait"}
            )
            has_logged = True
        time.sleep(POLL_INTERVAL_S)


def restrict_visible_gpus(index: int) -> None:
    """Hide all currently visible GPUs but the one at ``index`` from this process and its children."""
    variable = "HIP_VISIBLE_DEVICES" if os.environ.get("HIP_VISIBLE_DEVICES") else "CUDA_VISIBLE_DEVICES"
    visible_gpus = os.environ.get(variable)
    os.environ[variable] = visible_gpus.split(",")[index].strip() if visible_gpus else str(index)
