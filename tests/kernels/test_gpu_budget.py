"""The counts of ``benchmarks.gpu_budget``, for one batch of each workload."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CuPy generates the GPU source on Linux only")
ROW_COUNT = 60_000


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.gpu_budget import HostTarget, Workload, measure_budget

    return lambda hits, **settings: measure_budget(HostTarget(), Workload("", hits, settings))


def simulate_pixels(name):
    from hitmill.simulate.pixels import generate

    return generate(name, 1, {"cms_pu50": 1, "dense": 1, "shapes": 5, "telescope": 2000}[name])[:ROW_COUNT]


@pytest.mark.parametrize("detector", ["pixel", "cms-phase1"])
@pytest.mark.parametrize("name", ["cms_pu50", "dense", "shapes"])
def test_pixel_batch_meets_budget(measure, name, detector):
    from support.device_array import statistics

    budget = measure(simulate_pixels(name), detector=detector)
    assert budget.reads <= 3
    assert 1 < budget.probes <= 8 - 1.25  # An insertion probes 1.25 slots on average.
    assert budget.launches <= 32
    assert budget.bytes_up == 12
    assert statistics["hitmill_link_hashed"] == statistics["hitmill_add_terms"] == 1


def test_probes_do_not_grow_with_module_size_or_disorder(measure):
    x, y = np.random.default_rng(0).integers(0, 800, (2, ROW_COUNT), np.uint16)
    ones = np.ones(ROW_COUNT, np.uint16)
    for module in ones, x % 7:
        hits = pa.table({"event": ones.astype(np.uint32), "module": module, "x": x, "y": y, "adc": ones})
        budget = measure(hits)
        assert budget.probes <= 8 - 1.25
        assert budget.reads <= 3


def test_labels_false_downloads_no_labels(measure):
    hits = simulate_pixels("cms_pu50")
    assert measure(hits).bytes_down - measure(hits, labels=False).bytes_down == pytest.approx(4)


def test_raw_timepix3_uploads_only_its_words(measure, tmp_path):
    from hitmill.simulate import timepix3

    np.concatenate(list(timepix3.generate_words(1, ROW_COUNT))).tofile(tmp_path / "run.tpx3")
    budget = measure(tmp_path / "run.tpx3", tdc="none")  # With `tof`, each cluster's time is uploaded too.
    assert 8 <= budget.bytes_up < 8.5
    assert budget.reads <= 3
    assert budget.probes <= 8


@pytest.mark.parametrize(("is_raw", "settings"), [(True, {}), (False, {}), (False, {"min_size": 2})])
def test_batches_with_time_boundaries_meet_budget(monkeypatch, measure, tmp_path, is_raw, settings):
    import hitmill
    from hitmill.pipeline import limits
    from hitmill.simulate import timepix3

    np.concatenate(list(timepix3.generate_words(1, ROW_COUNT))).tofile(path := tmp_path / "run.tpx3")
    hits = path if is_raw else hitmill.read(path).sort_by("time")
    for name in "GPU_BATCH_ROWS", "GPU_FILE_BATCH_ROWS", "STREAMING_BYTES":
        monkeypatch.setattr(limits, name, ROW_COUNT // 4)
    monkeypatch.setattr(limits, "MAX_OVERLAP_FRACTION", 1)  # The disorder is large for such small batches.
    budget = measure(hits, detector="timepix3", **settings)
    assert budget.batches >= 4
    assert budget.reads <= 3


def test_tpc_batch_meets_budget(measure):
    from hitmill.simulate import tpc

    budget = measure(tpc.simulate(1, tpc.Config(tracks=2000, sectors=[0])), detector="alice-tpc")
    assert budget.reads <= 3
    assert 0 < budget.probes <= 8
