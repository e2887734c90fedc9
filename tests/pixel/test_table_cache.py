"""A mask, calibration or geometry is loaded once, and again after any change."""

import os

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import hitmill
from hitmill.detectors.pixel import calibration
from hitmill.readers import Upload, table_cache

HITS = {"x": [1, 5, 9], "y": [1, 1, 1], "charge": [2, 2, 2]}


@pytest.fixture(autouse=True)
def mask_reads(monkeypatch):
    """The sources of all calls of ``read_mask``."""
    sources, read_mask = [], calibration.read_mask

    def record_read(source, *arguments):
        sources.append(source)
        return read_mask(source, *arguments)

    monkeypatch.setattr(table_cache, "_entries", ())
    monkeypatch.setattr(calibration, "read_mask", record_read)
    return sources


def find_masked_hits(mask, hits=HITS, **settings):
    return np.flatnonzero(hitmill.cluster(hits, mask=mask, **settings).labels < 0).tolist()


def wrap_in_arrow(x):
    return pa.table({"x": pa.Array.from_buffers(pa.int64(), 1, [None, pa.py_buffer(x)]), "y": [1]})


@pytest.mark.parametrize(
    "create_mask",
    [
        lambda x: {"x": x, "y": np.ones(1, int)},
        lambda x: {"x": x.tolist(), "y": [1]},
        lambda x: [(int(x[0]), 1)],
        lambda x: [(x[0], 1)],
        lambda x: np.rec.fromarrays([x, [1]], names="x,y"),
        lambda x: np.outer(np.arange(2) == 1, np.arange(10) == x[0]),
        lambda x: pd.DataFrame({"x": x, "y": [1]}, copy=False),
        lambda x: pl.DataFrame({"x": x, "y": [1]}),
        lambda x: Upload(b"x,y\n%d,1\n" % x[0]),
        wrap_in_arrow,
    ],
)
def test_mask_is_read_again_only_after_change(create_mask, mask_reads):
    x = np.array([1])
    first = create_mask(x)
    assert find_masked_hits(first) == find_masked_hits(first) == [0]
    assert len(mask_reads) == 1
    x[0] = 5
    assert find_masked_hits(create_mask(x)) == [1]


def test_cached_table_shares_no_memory_with_caller(mask_reads):
    mask = {"x": np.array([1]), "y": np.array([1])}
    assert find_masked_hits(mask) == [0]
    mask["x"][0] = 5
    narrow_hits = {name: np.array(values, np.uint16) for name, values in HITS.items()}
    assert find_masked_hits({"x": np.array([1]), "y": np.array([1])}, narrow_hits) == [0]
    assert len(mask_reads) == 1


@pytest.mark.parametrize("wrap", [str, lambda path: path, lambda path: [path], lambda path: {0: str(path)}])
def test_file_that_keeps_its_size_and_time_is_read_again(tmp_path, wrap, mask_reads):
    for x, expected in (1, [0]), (1, [0]), (5, [1]):
        (path := tmp_path / "mask.csv").write_text(f"x,y\n{x},1\n")
        os.utime(path, (0, 0))
        assert find_masked_hits(wrap(path)) == expected
    assert len(mask_reads) == 2


def test_hdf5_file_whose_data_is_in_another_file_is_read_again(tmp_path):
    (data_path := tmp_path / "data.bin").write_bytes(bytes([1, 1]))
    with h5py.File(tmp_path / "mask.h5", "w") as file:
        file.create_dataset("mask", (1,), [("x", "u1"), ("y", "u1")], external=[(data_path, 0, 2)])
    assert find_masked_hits(tmp_path / "mask.h5") == [0]
    data_path.write_bytes(bytes([5, 1]))
    assert find_masked_hits(tmp_path / "mask.h5") == [1]


def test_change_during_loading_is_not_cached():
    source = np.array([1])

    def load_after_change():
        source[0] = 2
        return 2

    assert table_cache.load_cached(load_after_change, source, "context") == 2
    assert table_cache.load_cached(lambda: 1, np.array([1]), "context") == 1


def test_same_mask_follows_column_names_and_module_names_of_hits():
    hits = {"row": [1, 5], "col": [5, 1]}
    mask = {"row": [1], "col": [5]}
    assert find_masked_hits(mask, hits) == find_masked_hits(mask, hits, columns="x=row,y=col") == [0]
    mask = {"module": ["C", "B"], "x": [1, 1], "y": [1, 1]}
    for modules, expected in ("AB", [1]), ("BA", [0]), ("AB", [1]):
        assert find_masked_hits(mask, {"module": [*modules], "x": [1, 1], "y": [1, 1]}) == expected


def test_cached_table_adds_its_module_names_again():
    def load():
        categories["module"].append("B")

    for _ in range(2):
        categories = {"module": ["A"]}
        table_cache.load_cached(load, [1], "context", categories)
        assert categories == {"module": ["A", "B"]}


def test_changed_calibration_and_geometry_take_effect():
    gain, pitch = np.ones((2, 10)), np.ones(1)
    for factor in 1, 3:
        gain[1, 5] = pitch[0] = factor
        clusters = hitmill.cluster(
            HITS, calibration={"gain": gain}, geometry={"pitch_x": pitch, "pitch_y": pitch}
        ).clusters
        assert clusters.select(["charge", "local_x"]).to_pylist()[1] == {
            "charge": 2 * factor,
            "local_x": 5.5 * factor,
        }


def test_copies_stay_within_their_limit(monkeypatch):
    monkeypatch.setattr(table_cache, "MAX_SOURCE_BYTES", 100)
    for size in 60, 61, 101:
        table_cache.load_cached(int, np.zeros(size, np.uint8), "context")
    assert [len(entry.copies[0]) for entry in table_cache._entries] == [61]


@pytest.mark.parametrize("spacing", [1, 2**40])
def test_dense_and_sparse_tables_equal_dictionary_lookup(cluster, spacing):
    rng = np.random.default_rng(3)
    x, y, module = rng.integers(-6, 6, (3, 900)) * spacing
    table = dict(zip(zip(x[:300], y[:300], module[:300], strict=True), rng.uniform(1, 2, 300), strict=True))
    table = {key: gain for key, gain in table.items() if abs(key[0]) < 5 * spacing}
    pixels = dict(zip(["x", "y", "module"], np.array([*table]).T, strict=True))
    gains = np.array([table.get(key, np.nan) for key in zip(x, y, module, strict=True)])
    hits = {"event": np.arange(900), "x": x, "y": y, "module": module, "charge": np.ones(900, int)}
    is_listed = ~np.isnan(gains)
    np.testing.assert_array_equal(cluster(hits, mask=pixels).labels < 0, is_listed)
    listed = {name: values[is_listed] for name, values in hits.items()}
    result = cluster(listed, calibration=pixels | {"gain": [*table.values()]})
    np.testing.assert_array_equal(result.clusters["charge"], gains[is_listed])
