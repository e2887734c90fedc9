"""A GPU target that runs the generated source, in the GPU's launch sequence, on host threads."""

import ctypes
import hashlib
import os
import re
import subprocess
from pathlib import Path

import numpy as np

from hitmill.jit_cache import get_cache_directory
from hitmill.kernels.targets.geometry import GpuProperties
from hitmill.kernels.targets.gpu import GpuTarget
from support import device_array
from support.device_array import DeviceArray, run_device_work, statistics

SHIM = Path(__file__).with_name("host_shim.h").read_text()
BUILD_DIRECTORY = get_cache_directory() / "host-target"
IS_SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
FLAGS = ["-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-pthread", "-Werror=return-type"]
FLAGS += ["-pipe", "-nostdlib"]  # Linking is faster, and the process has loaded the C libraries already.
FLAGS += ["-fsanitize=address", "-g1"] * IS_SANITIZED
POISON = 0x7B  # As an index it lies far outside any buffer.
SMALL_CARD = GpuProperties("host threads", "sm_90", compute_units=3, warp_size=32, resident_threads=1024)


def build_library(source):
    library = BUILD_DIRECTORY / f"{hashlib.sha256(repr((source, FLAGS)).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = library.with_suffix(f".{os.getpid()}.{id(source)}")
        command = ["g++", *FLAGS, "-x", "c++", "-", "-o", temporary_path]
        process = subprocess.run(
            command, input=source, text=True, capture_output=True, env=os.environ | {"LD_PRELOAD": ""}
        )
        assert process.returncode == 0, f"{process.stderr}\n{source}"
        temporary_path.replace(library)
    return ctypes.CDLL(str(library))


def get_address(array):
    assert isinstance(array, DeviceArray), "a kernel is given a host array"
    assert array.ndim == 1, "a kernel is given an array's element, which on a GPU is no scalar"
    return array.memory.ctypes.data


class HostTarget(GpuTarget):
    """It adds its launches, reads, transfers and probes to ``device_array.statistics``."""

    name = "gpu source on the host"
    xp = device_array.xp

    def __init__(self, properties=SMALL_CARD, plans=None):
        super().__init__(properties, plans or {})

    def compile(self, source, entry_name, threads):
        runner = f"static void run_entry(void** parameters) {{ call({entry_name}, parameters); }}"
        unbounded = re.sub(r"__launch_bounds__\(.*?\)", "", source)  # So one build serves every geometry.
        library = build_library("\n".join([SHIM, unbounded, runner]))
        probe_count = ctypes.c_longlong.in_dll(library, "probe_count")

        def run_grid(blocks, threads, parameters):
            values = [np.array(p if isinstance(p, np.generic) else get_address(p)) for p in parameters]
            probe_count.value = 0
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            library.launch(blocks, threads, pointers)
            statistics["probes"] += probe_count.value

        def launch(*arguments):
            run_device_work(lambda: run_grid(*arguments), "launches", entry_name)

        return launch, 8

    def get_memory_bytes(self):
        return 2**33, 2**33

    def release_memory(self):
        """NumPy keeps no pool."""

    def synchronize(self):
        statistics["waits"] += 1

    def empty(self, count, dtype):
        size = count * np.dtype(dtype).itemsize
        return run_device_work(lambda: DeviceArray(np.full(size, POISON, np.uint8).view(dtype)))

    def upload(self, array, out=None):
        if not isinstance(array, DeviceArray):
            statistics["bytes_up"] += array.nbytes
            array = run_device_work(lambda: DeviceArray(np.array(array)))
        if out is None:
            return array
        run_device_work(lambda: np.copyto(out.memory, array.memory))
        return out

    def start_download(self, array, out=None):
        statistics["bytes_down"] += array.memory.nbytes
        if out is None:
            return run_device_work(array.memory.copy)
        assert (out.shape, out.dtype) == (array.shape, array.dtype), "as on a GPU"
        run_device_work(lambda: np.copyto(out, array.memory))
        return out

    def read_scalars(self, *arrays):
        statistics["reads"] += 1
        return super().read_scalars(*arrays)
