"""Each algorithm that sorts and indexes digits is selected where expected, and gives the same clusters."""

import sys

import numpy as np
import pytest

import hitmill
from hitmill.detectors.tpc.pad_layout import load_layout, upload_layout
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.kernels.tpc import sorting
from hitmill.kernels.tpc.cell_index import BitmapIndex, HashIndex
from hitmill.kernels.tpc.digit_encoding import Digits
from hitmill.schemas.tpc import TpcSettings
from support.device_array import statistics
from support.host_target import HostTarget
from support.tpc_digits import get_alice_pad_count, make_noise, replace_columns
from support.tpc_reference import compute_reference


def sort_table(target, table):
    digits = Digits(*(target.upload(table[name].to_numpy()) for name in Digits._fields))
    layout = upload_layout(target, load_layout(TpcSettings()))
    return sorting.sort_digits(target, digits, layout, 2**32 - 1, target.zeros(1, np.bool_))[0]


@pytest.mark.parametrize(("event_step", "index_type"), [(1, BitmapIndex), (10**5, HashIndex)])
@pytest.mark.parametrize("occupancy", [0.1, 0.9])
def test_windows_cross_index_blocks_at_every_offset(cluster, target, event_step, index_type, occupancy):
    table = make_noise(np.random.default_rng(0), (2, 1, 1, 138, 17), occupancy)
    table = replace_columns(
        table, event=table["event"].to_numpy() * np.uint32(event_step), row=np.full(len(table), 151, np.uint8)
    )
    if target.on_gpu:
        assert [type(tile.cell_index) for tile in sort_table(target, table)] == [index_type]
    expected = [row for _, row in compute_reference(table, get_alice_pad_count, q_max_cut=0) if row]
    assert len(expected) > 50
    assert cluster(table, q_max_cut=0).clusters.to_pylist() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="CuPy generates the GPU source, and needs Linux")
@pytest.mark.parametrize("offset", [0, 10**4, 2**31], ids=["bitmap", "hash table", "sort by columns"])
@pytest.mark.parametrize("occupancy", [0.3, 1])
def test_gpu_reads_and_probes_are_within_budget(offset, occupancy):
    table = make_noise(np.random.default_rng(2), (2, 1, 2, 60, 40), occupancy)
    offsets = table["event"].to_numpy() * np.uint32(offset)
    table = replace_columns(table, **{name: table[name].to_numpy() + offsets for name in ("event", "time")})
    statistics.clear()
    hitmill.cluster(table, detector="alice-tpc", device=HostTarget(), peaks=True)
    assert statistics["reads"] == 3
    assert len(table) <= statistics["probes"] <= 8 * len(table)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("capacities", [{}, {"max_peaks": 20, "max_clusters": 15}])
def test_bits_that_a_word_drops_are_restored_for_each_tile(monkeypatch, threads, capacities):
    """The ids need 69 bits, so the event and the sector lie outside the word."""
    table = make_noise(np.random.default_rng(1), (2, 3, 2, 12, 24))
    table = replace_columns(
        table,
        event=np.uint32([7, 8])[table["event"]],
        sector=np.uint8([4, 5, 35])[table["sector"]],
        row=np.uint8([0, 151])[table["row"]],
        time=table["time"].to_numpy() + np.uint32([0, 2**31, 2**32 - 24])[table["sector"]],
    )
    target = CpuTarget(threads, tile_rows=200)
    settings = {"detector": "alice-tpc", "device": target, "peaks": True, "q_max_cut": 0, **capacities}
    assert len(sort_table(target, table)) == 1
    expected = hitmill.cluster(table, **settings)

    monkeypatch.setattr(sorting, "MIN_TILE_DIGITS", 1)
    assert len(sort_table(target, table)) >= 4
    actual = hitmill.cluster(table, **settings)
    assert actual.clusters["sector"].unique().to_pylist() == [4, 5, 35]
    assert actual.clusters.equals(expected.clusters)
    assert actual.peaks.equals(expected.peaks)
    assert actual.counters == expected.counters


def test_a_constant_event_is_restored_when_the_sort_does_not_read_it(monkeypatch):
    table = make_noise(np.random.default_rng(3), (1, 2, 2, 12, 24))
    table = replace_columns(table, event=table["event"].to_numpy() + np.uint32(77))
    expected = hitmill.cluster(table, detector="alice-tpc", device="cpu").clusters
    assert expected["event"].unique().to_pylist() == [77]
    monkeypatch.setattr(sorting, "MIN_DIGITS_FOR_SCALAR_EVENT", 1)
    assert hitmill.cluster(table, detector="alice-tpc", device="cpu").clusters.equals(expected)
