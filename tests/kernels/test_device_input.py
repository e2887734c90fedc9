"""Columns that are already on the target give the results of host columns."""

import numpy as np
import pytest

import hitmill
from hitmill.simulate import pixels, segments, tpc


def upload_table(target, table):
    return {name: target.upload(table[name].to_numpy()) for name in table.column_names}


@pytest.mark.parametrize("settings", [{}, {"detector": "cms-phase1", "mask": [(3, 4)], "shape": True}])
def test_pixels(target, settings):
    hits = pixels.generate("telescope", 0, 100)
    actual = hitmill.cluster(upload_table(target, hits), device=target, **settings)
    expected = hitmill.cluster(hits, device="cpu", **settings)
    assert actual.clusters.equals(expected.clusters)
    assert actual.modules.equals(expected.modules)
    np.testing.assert_array_equal(actual.labels, expected.labels)


def test_tpc_digits(target):
    digits = tpc.simulate(0, tpc.Config(tracks=100, sectors=[0]))
    actual = hitmill.cluster(upload_table(target, digits), device=target, detector="alice-tpc")
    assert actual.clusters.equals(hitmill.cluster(digits, device="cpu", detector="alice-tpc").clusters)


def test_segments(target):
    graph = segments.generate(0, 500)
    actual = hitmill.resolve(*(upload_table(target, table) for table in graph), device=target)
    assert actual.tracks.equals(hitmill.resolve(*graph, device="cpu").tracks)


def test_invalid_value_is_named_by_its_row(target):
    hits = {name: target.upload(np.array([1, -1])) for name in ("x", "y", "charge")}
    with pytest.raises(hitmill.InputError, match="column 'charge', row 1: -1"):
        hitmill.cluster(hits, device=target)
