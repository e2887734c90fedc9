"""Runs of several files."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill.readers import ColumnsWidenedError, open_batches


@pytest.fixture
def write_files(tmp_path):
    def write_tables(*tables):
        paths = [tmp_path / f"part{index}.parquet" for index in range(len(tables))]
        for path, table in zip(paths, tables, strict=True):
            row_count = len(next(iter(table.values())))
            pq.write_table(
                pa.table({"x": np.ones(row_count, int), "y": np.ones(row_count, int)} | table), path
            )
        return paths

    return write_tables


@pytest.mark.parametrize(
    ("parts", "sizes"),
    [
        ([[1, 2], [3, 4]], [1, 1, 1, 1]),
        ([[1, 2], [2], [2, 3]], [1, 3, 1]),
        ([[5, 6], [1, 2]], [1, 1, 1, 1]),
        ([[1], np.empty(0, int), [2]], [1, 1]),
    ],
)
def test_event_may_cross_file_boundary(write_files, parts, sizes):
    paths = write_files(*({"event": events} for events in parts))
    assert hitmill.cluster(paths).clusters["size"].to_pylist() == sizes


def test_single_event_file_continues_if_modules_ascend(write_files):
    first, second = {"event": [0, 0], "module": [1, 2]}, {"event": [0, 1], "module": [2, 0]}
    assert hitmill.cluster(write_files(first, second)).clusters["size"].to_pylist() == [1, 2, 1]
    with pytest.raises(hitmill.InputError, match="starts again"):
        hitmill.cluster(write_files(first, first))


def test_file_times_may_overlap_slightly(write_files):
    paths = write_files({"time": [0, 990, 1000]}, {"time": [995, 3000]})
    assert hitmill.cluster(paths, time_window=200).clusters["size"].to_pylist() == [1, 3, 1]


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (
            {"event": [0, 1]},
            {},
            "part1.parquet starts again at event 0, but .*part0.parquet runs from 0 to 1",
        ),
        ({"event": [4]}, {}, "starts again at event 4"),
        ({"time": [0, 1000]}, {"time_window": 5}, "starts again at time 0"),
        ({"charge": [1]}, {}, "neither events nor times"),
    ],
)
def test_restarting_files_need_separate_files(write_files, table, settings, message):
    paths = write_files(table, table)
    with pytest.raises(hitmill.InputError, match=f"{message}.*separate_files"):
        hitmill.cluster(paths, **settings)
    with pytest.raises(hitmill.InputError, match=message):
        list(open_batches(paths, settings, 1))
    result = hitmill.cluster(paths, separate_files=True, **settings)
    assert len(result.clusters) == result.counters.hits_in


def test_separate_files_offsets_event_numbers(write_files):
    paths = write_files({"event": [0, 7]}, {"event": [0, 7]})
    assert hitmill.read(paths, separate_files=True)["event"].to_pylist() == [0, 7, 10**12, 10**12 + 7]
    with pytest.raises(hitmill.InputError, match="outside 0 to 10"):
        hitmill.read(write_files({"event": [0]}, {"event": [10**12]}), separate_files=True)


def test_files_without_events_may_be_one_event(write_files):
    assert len(hitmill.cluster(write_files({"charge": [1]}, {"charge": [1]}), columns="event=").clusters) == 1


@pytest.mark.parametrize("separate_files", [False, True])
def test_each_cells_file_is_one_event(tmp_path, separate_files):
    path = tmp_path / "cells.csv"
    path.write_text("geometry_id,measurement_id,channel0,channel1,timestamp,value\n9,0,1,1,0,0.5\n")
    clusters = hitmill.cluster([path] * 3, separate_files=separate_files).clusters
    assert clusters["event"].to_pylist() == [0, 1, 2]


def test_files_with_different_columns_are_refused(write_files):
    with pytest.raises(hitmill.InputError, match="need the same columns"):
        hitmill.read(write_files({"event": [0]}, {"event": [1], "module": [3]}))


def test_error_row_counts_over_all_files(write_files):
    with pytest.raises(hitmill.InputError, match=r"part1\.parquet: column 'event', row 3"):
        hitmill.read(write_files({"event": [0, 1]}, {"event": [2, None]}))


def test_column_types_widen_exactly_across_files(write_files):
    paths = write_files({"event": np.array([1], np.int8)}, {"event": np.array([2**63 + 1], np.uint64)})
    assert hitmill.read(paths)["event"].to_pylist() == [1, 2**63 + 1]
    with pytest.raises(ColumnsWidenedError) as widened:
        list(open_batches(paths, {}, 1))
    batches = open_batches(paths, {}, 1, widened.value.types)
    assert [batch.columns["event"].dtype for batch in batches] == [np.uint64] * 2
    with pytest.raises(hitmill.InputError, match="both negative and unsigned"):
        hitmill.read(write_files({"event": [-1]}, {"event": np.array([2**63 + 1], np.uint64)}))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"time": np.array([1], "m8[s]")}, {"time": np.array([2000], "m8[ms]")}, "'time in ms'.*'time in s'"),
        ({"time [ns]": [1]}, {"time [us]": [2]}, "its time is"),
        ({"tot": [1]}, {"energy": [1]}, r"part1\.parquet: its charge is 'energy'.*'tot'"),
    ],
)
def test_files_must_share_time_and_charge_units(write_files, first, second, message):
    with pytest.raises(hitmill.InputError, match=message):
        hitmill.read(write_files({"event": [0]} | first, {"event": [1]} | second))
    capitals = {name.upper(): values for name, values in first.items()}
    assert len(hitmill.read(write_files({"event": [0]} | first, {"event": [1]} | capitals))) == 2
