"""Random inputs for the tests of batches, and the comparison with one batch."""

import copy
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill.detectors.batch import HitBatch
from hitmill.detectors.registry import create_detector
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.pipeline import limits
from hitmill.pipeline.executor import run_pipeline
from hitmill.pipeline.parts import join_parts, plan_parts, run_part
from hitmill.pipeline.sinks import MemorySink
from hitmill.readers import open_hits
from hitmill.result import Result

# Each mix of types is a compile, so three stand for all: ids, coordinates and their start, charge, time.
TYPES = {
    "narrow": (np.uint16, np.uint16, 0, np.uint16, np.float64),
    "float": (np.int64, np.int64, -5, np.float64, np.int64),
    "widest": (np.uint64, np.uint64, 2**64 - 16, np.int64, np.uint64),
}


def make_random_case(seed, types="narrow"):
    """Dense random hits and their settings, in a row order from sorted to shuffled."""
    ids, coordinate, start, charge, time = TYPES[types]
    rng = np.random.default_rng(seed)
    count, width = rng.integers(1, 160), int(rng.integers(2, 12))
    columns = {
        "event": (np.iinfo(ids).max - rng.integers(0, rng.choice([1, 2, 4, 40]), count, ids)).astype(ids),
        "module": rng.integers(0, rng.integers(1, 3), count, ids),
        "x": rng.integers(start, start + width, count, coordinate),
        "y": rng.integers(start, start + 6, count, coordinate),
        "charge": (rng.random(count) * rng.choice([2, 50, 60000])).astype(charge) * (rng.random(count) < 0.7),
    }
    optional_settings = {
        "connectivity": 4,
        "reach_x": int(rng.integers(3)),
        "duplicates": "drop",
        "min_charge": rng.choice([1, 30.5, 50000]).item(),
        "min_size": int(rng.integers(2, 5)),
        "max_clusters": int(rng.integers(12)),
        "shape": True,
        "mask": [(int(x), int(y)) for x, y in zip(columns["x"][:3], columns["y"], strict=False)],
    }
    settings = {name: value for name, value in optional_settings.items() if rng.random() < 0.3}
    keys = [columns["event"]]
    if rng.random() < 0.7:
        settings["time_window"] = rng.choice([0, 1, 2.5, 10, 1000]).item()
        columns["time"] = (rng.integers(0, rng.choice([8, 200]), count) * rng.choice([0.5, 0.3])).astype(time)
        keys.insert(0, columns["time"])
    order = np.lexsort(keys)
    moves = rng.normal(size=count) * rng.choice([0, 0, 1, 4, 1000])
    moves += (rng.random(count) < rng.choice([0, 0, 0.03])) * rng.normal(size=count) * 100
    order = order[np.argsort(np.arange(count) + moves)]
    return {name: column[order] for name, column in columns.items()}, settings


def cluster_in_one_batch(hits, **settings):
    """The reference result: the whole input as one batch on the CPU, whatever the limits."""
    source, target = open_hits(hits, settings), CpuTarget()
    with patch.object(limits, "MAX_BATCH_ROWS", len(source)):
        sink = MemorySink(with_labels=True).open(source, target, StageTimer())
        return run_pipeline([HitBatch.from_hits(source)], create_detector(source), target, sink)


def cluster_to_files(directory, inputs, **settings):
    """``cluster_file`` as a Result. Columns in memory are written to a file first."""
    if isinstance(inputs, dict):
        table, inputs = pa.table(inputs), directory / "hits.parquet"
        pq.write_table(table, inputs)
    tpc = settings.get("detector") == "alice-tpc"
    output, other = directory / "clusters.parquet", directory / "other.parquet"
    outcome = hitmill.cluster_file(inputs, output, **{"peaks_file" if tpc else "labels": other}, **settings)
    return Result(
        **vars(outcome),
        clusters=pq.read_table(output),
        labels=None if tpc else pq.read_table(other)["cluster"].to_numpy(),
        peaks=pq.read_table(other) if tpc else None,
        load_hits=None,
    )


@pytest.fixture
def set_batch_rows(monkeypatch):
    """A function that makes the pipeline take every input in batches of about ``row_count`` rows."""

    def set_limits(row_count):
        for name in ("CPU_BATCH", "GPU_BATCH", "GPU_FILE_BATCH", "WRITER_BATCH", "PLANNING_BLOCK"):
            monkeypatch.setattr(limits, f"{name}_ROWS", row_count)
        monkeypatch.setattr(limits, "STREAMING_BYTES", 1)
        monkeypatch.setattr(limits, "PROBE_ROWS", row_count // 2 + 1)

    return set_limits


def round_trip_table(table):
    """``table`` after serialization and deserialization."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return pa.ipc.open_stream(sink.getvalue()).read_all()


def cluster_in_parts(count, hits, device="cpu", in_place=True, **settings):
    """The joined result, and the plan."""
    plan = plan_parts(count, hits=hits, in_place=in_place, **settings)
    decoded = map(round_trip_table, plan.decoded) if plan.decoded else [None] * len(plan.parts)
    results = [
        run_part(part, table, hits=hits, device=device, **settings)
        for part, table in zip(plan.parts, decoded, strict=True)
    ]
    return join_parts([round_trip_table(result) for result in results]), plan


def limit_target_memory(target, rows):
    """A copy of ``target`` that is out of memory for uploads above ``rows``, and records their lengths."""

    class MemoryLimitedTarget(type(target)):
        def upload(self, array, out=None):
            if len(array) > rows:
                self.failed_uploads.append(len(array))
                raise MemoryError(f"out of memory allocating {array.nbytes} bytes")
            return super().upload(array, out)

        def release_memory(self):
            self.release_count += 1

    limited_target = copy.copy(target)
    limited_target.__class__, limited_target.failed_uploads, limited_target.release_count = (
        MemoryLimitedTarget,
        [],
        0,
    )
    return limited_target


def assert_same_result(result, expected):
    """Bit for bit, unless the charges are floats."""
    assert result.counters == expected.counters
    assert result.columns == expected.columns
    assert result.unused_columns == expected.unused_columns
    assert result.warnings == expected.warnings
    np.testing.assert_array_equal(result.labels, expected.labels)
    assert result.peaks == expected.peaks
    assert result.clusters.schema.equals(expected.clusters.schema, check_metadata=True)
    rounded = "charge" in expected.clusters.column_names and expected.clusters["charge"].type == pa.float64()
    for name in expected.clusters.column_names:
        values, expected_values = (np.asarray(result.clusters[name]) for result in (result, expected))
        if rounded and name in ("charge", "x", "y", "sigma_x", "sigma_y"):
            np.testing.assert_allclose(values, expected_values, rtol=1e-9, atol=1e-9, err_msg=name)
        else:
            np.testing.assert_array_equal(values, expected_values, err_msg=name)
