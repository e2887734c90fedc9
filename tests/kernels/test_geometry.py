import sys

import numpy as np
import pytest

from hitmill.devices.self_test import run_self_test
from hitmill.kernels.language import KERNELS
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.kernels.targets.geometry import KNOWN_GPUS, GpuProperties, LaunchPlan, get_known_gpu
from support.host_target import HostTarget

H100 = KNOWN_GPUS["sm_90"]


@pytest.mark.parametrize(
    ("arch", "threads", "min_blocks", "second_bound"),
    [
        ("sm_90", 512, 3, 3),
        ("gfx942", 256, 3, 3),
        ("gfx942", 512, 3, 6),
        ("gfx906", 64, 1, 1),
        ("gfx1151", 256, 3, 6),
    ],
)
def test_second_launch_bound_is_blocks_on_cuda_and_waves_on_hip(arch, threads, min_blocks, second_bound):
    assert LaunchPlan(get_known_gpu(arch), threads, min_blocks, 4).launch_bounds == (threads, second_bound)


@pytest.mark.parametrize(
    "geometry", [(0, 1, 4), (100, 1, 4), (2048, 1, 4), (256, 0, 4), (256, 5, 4), (256, 1, 11)]
)
def test_invalid_plan_is_rejected(geometry):
    with pytest.raises(ValueError, match=r"warps|resident"):
        LaunchPlan(H100, *geometry)


def test_default_grid_follows_occupancy_and_has_no_idle_block():
    plan = LaunchPlan.create_default(H100)
    assert [plan.get_block_count(count) for count in (1, 256, 257, 10**9)] == [1, 1, 2, 132 * 8]
    assert [plan.limit_to_occupancy(occupancy).max_blocks for occupancy in (2, 8)] == [132 * 2, 132 * 8]


@pytest.mark.skipif(sys.platform != "linux", reason="CuPy generates the GPU source, and needs Linux")
@pytest.mark.parametrize(("compute_units", "resident_blocks"), [(1, 1), (7, 3), (304, 10)])
def test_results_do_not_depend_on_geometry(compute_units, resident_blocks):
    gpu = GpuProperties("odd", "sm_90", compute_units, warp_size=1)
    target = HostTarget(gpu, dict.fromkeys(KERNELS, LaunchPlan(gpu, 5, 1, resident_blocks)))
    np.testing.assert_equal(run_self_test(target), run_self_test(CpuTarget()))
