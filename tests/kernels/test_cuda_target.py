"""``CudaTarget`` itself, on a simulated device that defers every copy and launch until a synchronisation."""

import sys
from threading import get_ident
from time import sleep

import numpy as np
import pytest

if sys.platform != "linux":
    pytest.skip("CuPy generates the GPU source, and needs Linux", allow_module_level=True)

import hitmill
from hitmill.kernels.targets import cuda
from hitmill.kernels.targets.buffer_pool import BufferPool
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.pipeline import limits
from hitmill.schemas.errors import DeviceError
from hitmill.simulate import pixels, segments, timepix3, tpc
from support import cupy_runtime
from support.batches import assert_same_result, cluster_to_files
from support.cupy_module import SimulatedCupy
from support.cupy_runtime import SimulatedDevice, StreamHazardError
from support.host_target import HostTarget

MIN_PINNED_BYTES, STAGING_BYTES, MAX_PINNED_BYTES = 256, 1024, 1 << 20
PIXEL_HITS = pixels.generate("telescope", 0, 400)
TPC_DIGITS = tpc.simulate(0, tpc.Config(events=3, tracks=30, sectors=[0, 1], time_bins=40))
WORKLOADS = {
    "pixel": (PIXEL_HITS, {}),
    "cms-phase1": (PIXEL_HITS, {"detector": "cms-phase1", "mask": [(3, 4)], "shape": True}),
    "time": (
        {name: PIXEL_HITS[name] for name in ("x", "y", "adc")}
        | {"time": 25.0 * PIXEL_HITS["event"].to_numpy()},
        {"time_window": 30},
    ),
    "tpc": (TPC_DIGITS, {"detector": "alice-tpc", "peaks": True, "max_clusters": 20}),
}


@pytest.fixture
def device():
    return SimulatedDevice()


@pytest.fixture
def gpu(monkeypatch, device):
    """A ``CudaTarget`` on ``device``, with sizes so small that every transfer path is used."""
    cupy = SimulatedCupy(device)
    replacements = {
        "cupy": cupy,
        "runtime": cupy.cuda.runtime,
        "driver": cupy.cuda.driver,
        "_pinned_pool": BufferPool(cuda._allocate_pinned, MAX_PINNED_BYTES, MAX_PINNED_BYTES),
        "MIN_PINNED_BYTES": MIN_PINNED_BYTES,
        "STAGING_BYTES": STAGING_BYTES,
        "STREAM_COUNT": 3,
    }
    for name, value in replacements.items():
        monkeypatch.setattr(cuda, name, value)
    monkeypatch.setattr(cuda.CudaTarget, "xp", cupy)
    return cuda.CudaTarget(0, HostTarget().properties, {})


def assert_matches_cpu(gpu, workload):
    hits, settings = WORKLOADS[workload]
    expected = hitmill.cluster(hits, device="cpu", **settings)
    assert len(expected.clusters) > 50
    assert_same_result(hitmill.cluster(hits, device=gpu, **settings), expected)


def make_values(byte_count, first=0):
    return np.arange(first, first + byte_count // 4, dtype=np.int32)


@pytest.mark.parametrize("batch_rows", [10**6, 700], ids=["one batch", "concurrent batches"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_cluster_matches_cpu(monkeypatch, device, gpu, workload, batch_rows):
    monkeypatch.setattr(limits, "GPU_BATCH_ROWS", batch_rows)
    for _ in range(2):  # The second call reuses the pools.
        assert_matches_cpu(gpu, workload)
    assert (len(device.streams) > 1) == (batch_rows == 700)


def test_raw_file_matches_cpu_in_memory_and_in_files(monkeypatch, tmp_path, device, gpu):
    (path := tmp_path / "run.tpx3").write_bytes(b"".join(timepix3.generate_words(0, 20_000)))
    expected = hitmill.cluster(path, device="cpu")
    assert_same_result(hitmill.cluster(path, device=gpu), expected)
    monkeypatch.setattr(limits, "GPU_BATCH_ROWS", 5000)
    monkeypatch.setattr(limits, "STREAMING_BYTES", 1)
    assert_same_result(hitmill.cluster(path, device=gpu), expected)
    assert_same_result(cluster_to_files(tmp_path, path, device=gpu), expected)


def test_device_output_is_complete_on_return(device, gpu):
    columns = {name: gpu.upload(PIXEL_HITS[name].to_numpy()) for name in PIXEL_HITS.column_names}
    result, expected = (
        hitmill.cluster(columns, device=gpu, output="device"),
        hitmill.cluster(PIXEL_HITS, device="cpu"),
    )
    assert device.list_pending() == []
    np.testing.assert_array_equal(result.labels.get(), expected.labels)
    np.testing.assert_array_equal(result.clusters["x"].get(), expected.clusters["x"])


def test_resolve_matches_cpu(gpu):
    graph = segments.generate(0, 2000)
    assert hitmill.resolve(*graph, device=gpu).tracks.equals(hitmill.resolve(*graph, device="cpu").tracks)


def test_result_survives_later_calls(device, gpu):
    result = hitmill.cluster(PIXEL_HITS, device=gpu)
    assert device.is_pinned(result.labels.ctypes.data)
    hitmill.cluster(PIXEL_HITS.take(np.arange(len(PIXEL_HITS))[::-1]), device=gpu)
    assert_same_result(result, hitmill.cluster(PIXEL_HITS, device="cpu"))


@pytest.mark.parametrize("workload", ["pixel", "tpc"])
def test_batch_is_split_when_out_of_memory(device, gpu, workload):
    assert_matches_cpu(gpu, workload)
    gpu.release_memory()
    device.memory_limit = device.peak_bytes // 2
    assert_matches_cpu(gpu, workload)
    assert device.out_of_memory_count > 0


def test_gpu_is_usable_after_memory_error(device, gpu):
    device.memory_limit = 1024
    with pytest.raises(MemoryError, match="cannot be split"):
        hitmill.cluster(PIXEL_HITS, device=gpu)
    device.memory_limit = 2**32
    assert_matches_cpu(gpu, "pixel")


def test_results_use_ordinary_memory_when_pinning_fails(device, gpu):
    device.pinned_limit = 0
    result = hitmill.cluster(PIXEL_HITS, device=gpu)
    assert not device.is_pinned(result.labels.ctypes.data)
    assert device.peak_bytes > PIXEL_HITS.nbytes, "the failure must not split the batch"
    assert_same_result(result, hitmill.cluster(PIXEL_HITS, device="cpu"))


@pytest.mark.parametrize("batch_rows", [10**6, 700])
def test_driver_failure_raises_device_error(monkeypatch, device, gpu, batch_rows):
    monkeypatch.setattr(limits, "GPU_BATCH_ROWS", batch_rows)
    device.error = cuda.runtime.CUDARuntimeError(700)
    with pytest.raises(DeviceError, match="illegal memory access"):
        hitmill.cluster(PIXEL_HITS, device=gpu)


@pytest.mark.parametrize("byte_count", [0, 4, MIN_PINNED_BYTES, STAGING_BYTES + 4, 10 * STAGING_BYTES + 4])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_transfers_round_trip(gpu, byte_count, is_pinned):
    allocate = gpu.allocate_host if is_pinned else np.empty
    source, destination = (allocate(byte_count // 4, np.int32) for _ in range(2))
    source[:] = make_values(byte_count)
    np.testing.assert_array_equal(gpu.download(gpu.upload(source), destination), source)


def test_min_max_matches_cpu(gpu):
    columns = [make_values(4000, -500), np.float32([2.5, -1, 7])]
    assert gpu.compute_min_max(list(map(gpu.upload, columns))) == CpuTarget().compute_min_max(columns)


def test_per_thread_default_stream_is_used_by_its_thread_only(monkeypatch, gpu):
    threads = set()
    monkeypatch.setattr(cuda.runtime, "streamPerThread", cuda.cupy.cuda.get_current_stream().ptr)
    monkeypatch.setattr(gpu, "_stage_chunk", lambda *_: (threads.add(get_ident()), sleep(0.001)))
    gpu.upload(make_values(10 * STAGING_BYTES))
    assert threads == {get_ident()}


def check_staged_upload(gpu):
    values = make_values(10 * STAGING_BYTES)
    uploads = gpu.upload_columns({"all": values, "odd": values[1::2]})
    np.testing.assert_equal(gpu.download_columns(uploads), {"all": values, "odd": values[1::2]})


def check_dropped_pinned_source(gpu):
    """The first source is unreachable while its upload is still queued."""
    uploads = []
    for first in 0, 1000:
        source = gpu.allocate_host(MIN_PINNED_BYTES, np.int32)
        source[:] = make_values(source.nbytes, first)
        uploads.append(gpu.upload(source))
        del source
    assert [gpu.download(upload)[0] for upload in uploads] == [0, 1000]


def check_download(gpu):
    assert gpu.download_columns({"x": gpu.full(1000, 7, np.int32)})["x"].tolist() == [7] * 1000


def check_array_passed_to_other_streams(gpu):
    array = gpu.full(8, 7, np.int32)
    assert gpu.map_streams(lambda _: gpu.read_scalars(array), range(2)) == [[7] * 8] * 2


def check_array_returned_from_other_streams(gpu):
    results = gpu.map_streams(lambda value: gpu.full(8, value, np.int32), range(2))
    assert gpu.read_scalars(*results) == [0] * 8 + [1] * 8


def skip_event_waits(monkeypatch, gpu):
    monkeypatch.setattr(cupy_runtime.Event, "synchronize", lambda event: None)


def drop_in_flight_references(monkeypatch, gpu):
    class DiscardingList(list):
        def append(self, item):
            pass

    gpu._thread.in_flight = DiscardingList()


def skip_waits_on(is_null_stream):
    def mutate(monkeypatch, gpu):
        def synchronize(synchronize=gpu.synchronize):
            if (cuda.cupy.cuda.get_current_stream().ptr == 0) != is_null_stream:
                synchronize()

        monkeypatch.setattr(gpu, "synchronize", synchronize)

    return mutate


@pytest.mark.parametrize(
    ("check", "mutate", "message"),
    [
        (check_staged_upload, skip_event_waits, "changes a pinned buffer"),
        (check_dropped_pinned_source, drop_in_flight_references, "changes a pinned buffer"),
        (check_download, skip_waits_on(is_null_stream=True), "assert"),
        (check_array_passed_to_other_streams, skip_waits_on(is_null_stream=True), "overtakes"),
        (check_array_returned_from_other_streams, skip_waits_on(is_null_stream=False), "overtakes"),
    ],
    ids=["staging event", "in-flight source", "download wait", "wait before map", "wait after map"],
)
def test_removing_a_wait_or_a_reference_is_detected(monkeypatch, gpu, check, mutate, message):
    check(gpu)
    mutate(monkeypatch, gpu)
    with pytest.raises(AssertionError, match=message):
        check(gpu)


def test_mutation_is_detected_through_cluster(monkeypatch, gpu):
    skip_event_waits(monkeypatch, gpu)
    with pytest.raises(StreamHazardError):
        hitmill.cluster(PIXEL_HITS, device=gpu)


def test_reusing_a_block_that_another_stream_needs_is_detected(gpu):
    array = gpu.full(8, 7, np.int32)
    gpu.synchronize()
    with cuda.cupy.cuda.Stream(non_blocking=True):
        gpu.start_download(array)
    del array
    with pytest.raises(StreamHazardError, match="reuses a block"):
        gpu.empty(8, np.int32)
