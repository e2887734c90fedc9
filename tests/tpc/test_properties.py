"""Seeded digits and settings, against the slow reference."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import hitmill
from hitmill.kernels.tpc.dense_cpu import SHARING_TABLE
from hitmill.kernels.tpc.peak_finding import FACTOR_BITS
from support.tpc_digits import get_alice_pad_count, make_digits, make_noise, replace_columns
from support.tpc_reference import DEFAULTS, compute_reference


def assert_matches_reference(cluster, table, n_pads=get_alice_pad_count, table_settings=None, **settings):
    """Compare with the reference, which does not receive ``table_settings``."""
    expected = compute_reference(table, n_pads, **settings)
    result = cluster(table, peaks=True, **settings, **(table_settings or {}))
    assert result.peaks.to_pylist() == [peak for peak, _ in expected]
    assert result.clusters.to_pylist() == [row for _, row in expected if row]
    return result


@pytest.mark.parametrize("seed", range(40))
def test_random_settings_match_reference(cluster, seed):
    rng = np.random.default_rng(seed)
    table = make_noise(rng, occupancy=rng.choice([0.15, 0.5, 0.9, 1]))
    if seed % 2:  # Up to the last pad of these rows.
        table = replace_columns(table, pad=table["pad"].to_numpy() + np.uint8(54))
    cuts = {
        name: int(rng.choice([default, 0, 2, rng.integers(30), rng.integers(256)]))
        for name, default in DEFAULTS.items()
    }
    assert_matches_reference(cluster, table, packed=seed % 3 == 0, **cuts)


@pytest.mark.parametrize("occupancy", [0.05, 0.7])
def test_strip_boundaries_do_not_affect_a_long_row(cluster, occupancy):
    assert (
        len(
            assert_matches_reference(
                cluster, make_noise(np.random.default_rng(2), (1, 1, 1, 6, 1500), occupancy), q_max_cut=0
            ).clusters
        )
        > 50
    )


def test_fixed_point_share_equals_integer_division():
    charges = np.arange(2**14)
    for parts in range(1, 9):
        np.testing.assert_array_equal(charges * SHARING_TABLE[2 * parts] >> FACTOR_BITS, charges // parts)


def test_maximum_peak_density_is_complete(cluster):
    table = make_digits(
        *((0, 0, 151, pad, time, 50) for time in range(0, 1200, 2) for pad in range(0, 138, 2))
    )
    clusters = cluster(table).clusters
    assert clusters["peak_pad"].equals(table["pad"])
    assert clusters["peak_time"].equals(table["time"])


@pytest.mark.parametrize("events", [(0, 1), (7, 2**32 - 1)])
def test_times_reach_last_bin_with_long_gaps(cluster, events):
    rng = np.random.default_rng(3)
    table = make_noise(rng, (2, 2, 2, 8, 60))
    times = np.cumsum(rng.choice([1, 1, 1, 1, 2, 3, 4, 5, 10**7], 60))
    times[30:] += 2**32 - 1 - times[-1]
    table = replace_columns(
        table, time=times[table["time"]].astype(np.uint32), event=np.uint32(events)[table["event"]]
    )
    assert (
        max(assert_matches_reference(cluster, table, q_max_cut=0).clusters["time"].to_pylist())
        > 2**32 - 10**8
    )


@pytest.mark.parametrize("events", [(-5, 3), (-(2**63), 2**63 - 1)])
def test_ids_keep_types_and_values(cluster, events):
    table = make_noise(np.random.default_rng(4))
    columns = {name: table[name].to_numpy().astype(np.int64) for name in table.column_names}
    table = pa.table(
        columns | {"event": np.array(events)[columns["event"]], "charge": table["charge"].cast("f8")}
    )
    clusters = assert_matches_reference(cluster, table, q_max_cut=0).clusters
    assert set(clusters["event"].to_pylist()) == set(events)
    assert clusters.schema.types[:5] == [pa.int64()] * 5


def test_missing_event_column_gives_event_0(cluster):
    table = make_noise(np.random.default_rng(5), (1, 2, 2, 12, 24))
    table = replace_columns(table, charge=table["charge"].to_numpy().astype(np.uint16)).drop_columns("event")
    assert set(assert_matches_reference(cluster, table, q_max_cut=0).clusters["event"].to_pylist()) == {0}


def test_many_small_events_with_scattered_ids(cluster):
    table = make_noise(np.random.default_rng(6), (150, 1, 2, 4, 4))
    assert_matches_reference(cluster, replace_columns(table, event=table["event"].to_numpy() ** 3))


@pytest.mark.parametrize("pads", [1, 2, 3, 14, 15, 16, 255])
def test_custom_layout_moves_edges(cluster, pads):
    table = make_noise(np.random.default_rng(pads), (1, 2, 2, pads, 8), 0.8)
    table = replace_columns(table, sector=table["sector"].to_numpy() * np.uint8(200))
    layout = {"row": [1, 0], "n_pads": [pads, pads]}
    assert_matches_reference(cluster, table, lambda sector, row: pads, {"pad_layout": layout}, q_max_cut=0)


def test_layout_by_sector_loads_from_file(cluster, tmp_path):
    (path := tmp_path / "pads.csv").write_text("sector,row,n_pads\n0,0,12\n0,1,13\n1,0,32768\n1,1,12\n")
    pads = [[12, 13], [32768, 12]]
    assert_matches_reference(
        cluster,
        make_noise(np.random.default_rng(7)),
        lambda sector, row: pads[sector][row],
        {"pad_layout": path},
    )


def test_gain_map_scales_listed_pads_in_float32(cluster):
    rng = np.random.default_rng(8)
    table, gains = make_noise(rng), np.ones((2, 2, 12), np.float32)
    has_gain = rng.random(gains.shape) < 0.7
    has_gain[1, 0] = False
    gains[has_gain] = rng.choice([0, 0.7, 1.1, 1.3, 900], has_gain.sum())
    gain_map = dict(zip(["sector", "row", "pad"], np.nonzero(has_gain), strict=True), gain=gains[has_gain])
    scaled = replace_columns(
        table, charge=table["charge"].to_numpy() * gains[table["sector"], table["row"], table["pad"]]
    )
    expected = [row for _, row in compute_reference(scaled, get_alice_pad_count) if row]
    assert cluster(table, gain_map=gain_map).clusters.to_pylist() == expected


@pytest.mark.parametrize("rows", [[], [(0, 0, 0, 5, 5, 1)]])
def test_no_peaks_gives_empty_tables_with_all_columns(cluster, rows):
    settings = {"packed": True, "peaks": True, "max_peaks": 3, "max_clusters": 2}
    empty, non_empty = (
        cluster(make_digits(*rows), **settings),
        cluster(make_digits((0, 0, 0, 5, 5, 90)), **settings),
    )
    assert empty.clusters.equals(non_empty.clusters.slice(0, 0))
    assert empty.peaks.equals(non_empty.peaks.slice(0, 0))
    assert empty.complete


def test_memory_is_independent_of_time_span(monkeypatch):
    monkeypatch.setattr("hitmill.kernels.targets.cpu.MAX_POOLED_BYTES", 0)  # tracemalloc misses the pool.
    table = make_digits(
        *((0, sector, 151, 70, time, 50) for sector in (0, 35) for time in range(0, 2**32, 2**22))
    )
    hitmill.cluster(table, detector="alice-tpc", device="cpu")
    tracemalloc.start()
    result = hitmill.cluster(table, detector="alice-tpc", device="cpu")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(result.clusters) == len(table)
    assert peak_bytes < 2**21
