"""The ``target`` fixture, which runs a test on every target that is available."""

import sys
from functools import cache

import pytest

from support.tools import SANITIZED_DIRECTORIES

TARGETS = ["cpu", "cpu-tiles", "host", "gpu"]
SANITIZER_TEST = "test_chains_pass_their_tests_under_address_sanitizer"


def pytest_addoption(parser):
    default = [name for name in TARGETS if name != "gpu" and (name != "host" or sys.platform == "linux")]
    parser.addoption("--targets", default=",".join(default), help=f"any of {', '.join(TARGETS)}")
    parser.addoption("--only-targets", action="store_true", help="leave out the tests that take no target")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, because the service's tests spend much of their time waiting."""
    from hitmill.kernels.targets.cpu import CORE_COUNT

    return CORE_COUNT + 1


def is_run_under_sanitizer(item):
    is_on_host = "target" in item.fixturenames and item.callspec.params["target"] == "host"
    return is_on_host and item.path.parent in SANITIZED_DIRECTORIES


@pytest.hookimpl(trylast=True)  # After -k and --deselect.
def pytest_collection_modifyitems(config, items):
    if config.getoption("only_targets"):
        items[:] = [item for item in items if "target" in item.fixturenames]
    if any(
        item.name == SANITIZER_TEST for item in items
    ):  # Running them twice would build every kernel twice.
        items[:] = [item for item in items if not is_run_under_sanitizer(item)]
    # A test with its own timeout is long. Started last, it would leave the other cores idle.
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", metafunc.config.getoption("targets").split(","), indirect=True)


@cache
def open_named_target(name):
    from hitmill.kernels.targets.cpu import CpuTarget

    if name == "cpu":
        return CpuTarget()
    if name == "cpu-tiles":  # Tiles small enough that every test has many, on several threads.
        return CpuTarget(threads=3, tile_rows=64)
    if name == "host":
        from support.host_target import HostTarget

        return HostTarget()
    from hitmill.devices.selection import open_gpu

    return open_gpu(0)


@pytest.fixture
def target(request):
    """A target; pass it to the library as ``device``."""
    return open_named_target(request.param)
