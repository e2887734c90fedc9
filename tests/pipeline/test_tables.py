"""When ``cluster`` takes a table in batches, and when a GPU is out of memory."""

import numpy as np
import pytest

import hitmill
from hitmill.pipeline import api, limits
from support.batches import assert_same_result, cluster_in_one_batch, limit_target_memory


def make_events(count):
    """Ten hits an event, in the types that detectors usually write."""
    x, y, charge = np.random.default_rng(1).integers(0, 6, (3, 10 * count), np.uint16)
    event = np.arange(count, dtype=np.uint16).repeat(10)
    return {"event": event, "module": 0 * event, "x": x, "y": y, "charge": charge}


def test_only_a_gpu_takes_grouped_tables_in_batches(set_batch_rows, batches, target):
    set_batch_rows(100)
    hits = make_events(100)
    result = hitmill.cluster(hits, device=target)
    assert_same_result(result, cluster_in_one_batch(hits))
    assert len(batches) == (10 if target.on_gpu else 0)
    assert result.clusters["x"].num_chunks == (10 if target.on_gpu else 1)
    assert result.modules["hits"].to_pylist() == [10] * 100


def test_batches_of_ordered_events_are_views_of_the_input(set_batch_rows, batches, gpu):
    set_batch_rows(100)
    hits = make_events(100)
    hitmill.cluster(hits, device=gpu)
    assert [np.shares_memory(batch.columns["x"], hits["x"]) for batch in batches] == [True] * 10


def test_device_table_is_one_batch(set_batch_rows, batches, gpu):
    set_batch_rows(100)
    hits = make_events(100)
    result = hitmill.cluster({name: gpu.upload(column) for name, column in hits.items()}, device=gpu)
    assert_same_result(result, cluster_in_one_batch(hits))
    assert not batches


def test_oversized_module_is_split_by_coordinate(gpu):
    x, y = np.random.default_rng(1).permutation(np.indices((30, 30), np.uint16).reshape(2, -1), axis=1)
    hits, limited_target = (
        {**make_events(90), "event": 0 * x, "x": x.copy(), "y": y.copy()},
        limit_target_memory(gpu, 20),
    )
    result = hitmill.cluster(hits, device=limited_target, shape=True)
    assert result.clusters["size"].to_pylist() == [900]
    assert_same_result(result, cluster_in_one_batch(hits, shape=True))
    assert limited_target.release_count >= len(limited_target.failed_uploads) - 1 > 30


def test_unsplittable_batch_raises_memory_error(gpu):
    with pytest.raises(MemoryError, match="30 hits cannot be split further"):
        hitmill.cluster({"x": [1] * 30, "y": [1] * 30}, device=limit_target_memory(gpu, 20))


def test_shuffled_table_above_row_limit_is_split(monkeypatch, set_batch_rows, batches):
    set_batch_rows(100)
    monkeypatch.setattr(limits, "MAX_BATCH_ROWS", 150)
    order = np.random.default_rng(2).permutation(1000)
    hits = {name: column[order] for name, column in make_events(100).items()}
    assert_same_result(hitmill.cluster(hits, device="cpu"), cluster_in_one_batch(hits))
    assert sum(batch.hit_count for batch in batches) == 1000
    assert max(batch.hit_count for batch in batches) <= 150


def make_time_series(hit_count):
    """Hits that are up to 3 rows out of time order."""
    hits = make_events(hit_count // 10)
    del hits["event"]
    return hits | {"time": np.arange(hit_count) + np.random.default_rng(1).uniform(0, 4, hit_count)}


@pytest.fixture
def value_partitionings(monkeypatch):
    """One entry for each call of ``partition_by_value``, which passes over all hits on the host."""
    calls, partition = [], api.partition_by_value
    monkeypatch.setattr(
        api, "partition_by_value", lambda *arguments: calls.append(1) or partition(*arguments)
    )
    return calls


@pytest.mark.parametrize(
    ("hits", "settings"),
    [
        (make_events(100), {"min_size": 2, "max_clusters": 1, "duplicates": "drop"}),
        (
            make_events(100) | {"event": np.zeros(1000, np.uint16), "module": make_events(100)["event"]},
            {"max_clusters": 70},
        ),
        (make_time_series(1000), {"time_window": 3, "min_size": 2}),
    ],
    ids=["events", "modules", "times"],
)
def test_sorted_table_needs_no_host_pass(set_batch_rows, batches, value_partitionings, gpu, hits, settings):
    set_batch_rows(100)
    assert_same_result(hitmill.cluster(hits, device=gpu, **settings), cluster_in_one_batch(hits, **settings))
    assert [isinstance(batch.chunks[0].rows, range) and len(batch.chunks) for batch in batches] == [1] * 10
    assert not value_partitionings


@pytest.mark.parametrize("key", ["event", "time"])
@pytest.mark.parametrize(("row", "source_row"), [(953, 150), (153, 950), (953, 850)])
def test_misplaced_hit_falls_back_to_partitioning_by_value(
    monkeypatch, set_batch_rows, batches, value_partitionings, gpu, key, row, source_row
):
    """No sample reads ``row``, so only the ranges from the device can reveal it."""
    hits, settings = (
        (make_events(100), {}) if key == "event" else (make_time_series(1000), {"time_window": 3})
    )
    for column in hits.values():
        column[row] = column[source_row]
    set_batch_rows(100)
    monkeypatch.setattr(limits, "PROBE_ROWS", 20)
    result = hitmill.cluster(hits, device=gpu, **settings)
    assert result.labels[row] == result.labels[source_row]
    assert_same_result(result, cluster_in_one_batch(hits, **settings))
    assert batches[0].expected_ranges
    assert value_partitionings == [1]
