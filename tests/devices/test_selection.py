import json
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import hitmill
from hitmill import jit_cache
from hitmill.cli import main
from hitmill.devices import selection, self_test
from hitmill.kernels.pixel.self_test import warm_up
from hitmill.kernels.targets.base import TargetError
from support.host_target import HostTarget

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CuPy generates the GPU source on Linux only")


class FaultyTarget(HostTarget):
    def start_download(self, array, out=None):
        return super().start_download(array + 1 if array.dtype.kind == "f" else array, out)


class BusyTarget(HostTarget):
    def get_memory_bytes(self):
        raise TargetError("the GPU is busy")


class UnsupportedTarget(HostTarget):
    def compile(self, source, entry_name, threads):
        raise TargetError("invalid value for --gpu-architecture")


class NoCompilerTarget(HostTarget):
    def get_toolchain_versions(self):
        raise RuntimeError("libnvrtc.so.13 was not found")


@pytest.fixture
def install_gpu(monkeypatch):
    """Return a function that makes a target the only GPU, and returns the targets that were self-tested."""
    entries, tested = {}, []
    monkeypatch.setattr(self_test, "load_entry", entries.get)
    monkeypatch.setattr(self_test, "save_entry", entries.__setitem__)
    monkeypatch.setattr(self_test, "run_self_test", lambda target: tested.append(target) or warm_up(target))
    monkeypatch.setattr(selection, "get_gpu_count", lambda: 1)
    monkeypatch.setattr(selection, "get_auto_gpu", selection.get_auto_gpu.__wrapped__)  # As in a new process.
    monkeypatch.setattr(selection, "MIN_GPU_ROWS", 3)

    def install(target):
        monkeypatch.setattr(selection, "open_gpu", lambda device_index: target)
        return tested

    return install


def get_auto_device(row_count):
    return hitmill.cluster({"x": [1] * row_count, "y": [1] * row_count}).device


def test_auto_uses_gpu_for_large_inputs_after_one_self_test(install_gpu):
    tested = install_gpu(target := HostTarget())
    assert get_auto_device(2) == "cpu"
    assert tested == []
    assert [get_auto_device(3), get_auto_device(3)] == [target.name, target.name]
    assert tested.count(target) == 1


@pytest.mark.parametrize("attribute", ["get_toolchain_versions", "hash_file"])
def test_self_test_repeats_after_toolchain_or_source_change(install_gpu, monkeypatch, attribute):
    tested = install_gpu(target := HostTarget())
    get_auto_device(3)
    monkeypatch.setattr(self_test if hasattr(jit_cache, attribute) else target, attribute, lambda *_: "new")
    get_auto_device(3)
    assert tested.count(target) == 2


@pytest.mark.parametrize(
    ("target_class", "reason"),
    [(FaultyTarget, "and the CPU differ"), (BusyTarget, "is busy"), (UnsupportedTarget, "gpu-architecture")],
)
def test_auto_logs_reason_and_uses_cpu_if_gpu_fails(install_gpu, caplog, target_class, reason):
    install_gpu(target := target_class())
    device_columns = dict.fromkeys("xy", target.upload(np.array([1, 2])))
    assert get_auto_device(3) == hitmill.cluster(device_columns).device == "cpu"
    assert selection.prepare_device("auto").kind == "cpu"
    assert all("using the CPU" in message and reason in message for message in caplog.messages[-3:])
    with pytest.raises(hitmill.DeviceError, match=reason):
        selection.prepare_device("gpu")


def test_auto_uses_cpu_if_cupy_lacks_its_compiler(install_gpu, caplog):
    install_gpu(NoCompilerTarget())
    assert get_auto_device(3) == "cpu"
    assert "libnvrtc" in caplog.text


@pytest.mark.skipif("selection.get_gpu_count() > 0", reason="this machine has a GPU")
def test_without_gpu_auto_is_cpu_and_gpu_is_error(monkeypatch):
    monkeypatch.setattr(selection, "MIN_GPU_ROWS", 0)
    assert get_auto_device(1) == "cpu"
    with pytest.raises(hitmill.DeviceError, match="A GPU was requested, but CuPy"):
        hitmill.cluster({"x": [1], "y": [1]}, device="gpu")
    reports = json.loads(CliRunner().invoke(main, ["devices", "--json"]).stdout)
    assert [report["device"] for report in reports] == ["cpu"]
    assert selection.get_gpu_uuids() == []


@pytest.mark.parametrize("options", [{"device": "tpu"}, {"device": "gpu:x"}, {"threads": 0}])
def test_invalid_device_or_thread_count_is_input_error(options):
    with pytest.raises(hitmill.InputError, match=next(iter(options))):
        hitmill.cluster({"x": [1], "y": [1]}, **options)


def test_devices_command_plans_for_absent_gpu():
    report = json.loads(CliRunner().invoke(main, ["devices", "--arch", "gfx942", "--json"]).stdout)
    assert (report["compute_units"], report["warp_size"]) == (304, 64)
    plan = {"threads": 256, "min_blocks": 3, "resident_blocks": 8, "blocks": 2432, "launch_bounds": [256, 3]}
    assert plan | {"name": "link_hashed"} in report["kernels"]
    assert "link_hashed" in CliRunner().invoke(main, ["devices", "--arch", "sm_90"]).stdout
    assert CliRunner().invoke(main, ["devices", "--arch", "H100"]).exit_code == 2
