"""Without a GPU: every kernel builds for every card of the table, and runs clean under AddressSanitizer."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hitmill.devices.reports import describe_gpu
from hitmill.devices.self_test import run_self_test
from hitmill.kernels.language import KERNELS
from hitmill.kernels.targets.geometry import KNOWN_GPUS, LaunchPlan
from support.host_target import HostTarget
from support.tools import SANITIZED_DIRECTORIES, require_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CuPy makes the GPU source, and needs Linux")
TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def launched():
    """Each kernel with each signature that the built-in input launches."""
    target = HostTarget()
    run_self_test(target)
    return list(target.programs)


def concatenate_sources(launched, gpu):
    """All kernels in one source, as a compiler takes longer to start than to build one of them."""
    from hitmill.kernels.targets.gpu_source import generate_source, get_entry_name

    bounds = LaunchPlan.create_default(gpu).launch_bounds
    return "\n".join(
        f"#define {get_entry_name(kernel)} {kernel.name}_{number}_entry\nnamespace program{number} {{\n"
        f"{generate_source(kernel, signature, bounds, keep)}\n}}\n#undef {get_entry_name(kernel)}"
        for number, (kernel, signature, keep) in enumerate(launched)
    )


def test_built_in_input_launches_every_gpu_kernel(launched):
    listed = {plan.name for plan in describe_gpu(KNOWN_GPUS["sm_90"], {}).kernels}
    assert {kernel.name for kernel, _, _ in launched} == listed


@pytest.mark.parametrize("arch", [arch for arch, gpu in KNOWN_GPUS.items() if not gpu.is_hip])
def test_nvrtc_builds_every_kernel_without_spill(launched, arch):
    from cupy_backends.cuda.libs import nvrtc

    from hitmill.kernels.targets.gpu_source import NVRTC_OPTIONS

    program = nvrtc.createProgram(concatenate_sources(launched, KNOWN_GPUS[arch]), "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*NVRTC_OPTIONS, f"-arch={arch}", "--ptxas-options=-v", "--no-cache"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    reports = re.findall(
        r"properties for (\w+_entry)\n.*?(\d+) bytes spill stores", nvrtc.getProgramLog(program)
    )
    assert len(reports) == len(launched)
    assert [name for name, spilled in reports if int(spilled)] == []


@pytest.mark.parametrize("arch", [arch for arch, gpu in KNOWN_GPUS.items() if gpu.is_hip])
def test_clang_builds_every_kernel_for_amd_without_spill(launched, arch):
    from hitmill.kernels.targets.gpu_source import HIP_OPTIONS

    flags = ["-x", "hip", "--offload-device-only", f"--offload-arch={arch}", "-nogpuinc", "-nogpulib", "-O3"]
    command = [
        require_program("clang-19", "clang"),
        *flags,
        *HIP_OPTIONS,
        "-include",
        TESTS / "kernels/hip_shim.h",
    ]
    source = concatenate_sources(launched, KNOWN_GPUS[arch])
    process = subprocess.run([*command, "-S", "-o", "-", "-"], input=source, text=True, capture_output=True)
    assert process.returncode == 0, process.stderr
    assert re.findall(r"\.vgpr_spill_count: *(\d+)", process.stdout) == ["0"] * len(launched)


def test_kernel_that_needs_cpus_order_is_not_launched_on_gpu():
    with pytest.raises(TypeError, match="relies on the CPU's order"):
        HostTarget().launch(KERNELS["link_on_grid"], 1)


@pytest.mark.timeout(800)
def test_chains_pass_their_tests_under_address_sanitizer():
    compiler = require_program("g++")
    # The sanitizer must load first, and it needs the C++ runtime to hook exceptions.
    libraries = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0"}
    process = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-qxs",
            "-p",
            "no:cacheprovider",
            "--targets=host",
            "--only-targets",
            *SANITIZED_DIRECTORIES,
        ],
        env=os.environ | environment,
        text=True,
        capture_output=True,
    )
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[:4000]


def test_host_target_rejects_what_gpu_would():
    target, on_host = HostTarget(), np.zeros(3, np.bool_)
    with pytest.raises(AssertionError, match="given a host array"):
        target.scan(KERNELS["is_flagged"], 3, on_host)
    with pytest.raises(TypeError, match="upload it"):
        target.upload(on_host) & on_host
    with pytest.raises(TypeError, match="download it"):
        np.asarray(target.upload(on_host))


def test_transpiler_leaves_cupy_limit_unchanged(launched):
    from cupyx import jit

    assert launched
    assert jit._n_functions_upperlimit == 100
