"""Bad values, and calibration."""

import numpy as np
import pytest

from hitmill import InputError
from support.pixel_reference import make_hits


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_invalid_charge_is_rejected_with_its_column_and_row(cluster, bad):
    hits = {"x": np.arange(1000), "y": np.arange(1000), "adc": np.ones(1000)}
    hits["adc"][700] = bad
    with pytest.raises(InputError, match=rf"column 'adc', row 700: {bad} is not valid: .*remove the row"):
        cluster(hits)


def test_time_that_is_nan_is_rejected(cluster):
    with pytest.raises(InputError, match="column 'time', row 1"):
        cluster(make_hits([(0, 0, 1, 0.5), (0, 0, 1, np.nan)]), time_window=1)


@pytest.mark.parametrize(
    ("name", "bad"), [("x", 160), ("y", 416), ("module", 1856), ("module", 65535), ("x", -1)]
)
def test_value_outside_cms_is_rejected_but_not_in_skipped_row(cluster, name, bad):
    hits = {"module": [65534, 1855, 0], "x": [999, 159, 0], "y": [999, 415, 0], "charge": [-1, 4000, 2000]}
    assert cluster(hits, detector="cms-phase1").labels.tolist() == [-1, 0, 1]
    hits[name][2] = bad
    with pytest.raises(InputError, match=f"column '{name}', row 2: {bad} is not valid"):
        cluster(hits, detector="cms-phase1")


def test_gain_and_offset_apply_before_sums_and_cuts(cluster):
    calibration = {"x": [1, 0, 5], "y": [0, 0, 5], "gain": [3.0, 0.5, 1.0], "offset": [0.0, 5.0, -9.0]}
    result = cluster(make_hits([(0, 0, 10), (1, 0, 10), (5, 5, 8)]), calibration=calibration, min_charge=1)
    assert result.clusters.select(["charge", "x"]).to_pylist() == [{"charge": 40.0, "x": 0.75}]
    assert result.counters.hits_cut == 1


def test_timepix_curve_is_inverted_for_each_module(cluster):
    rng = np.random.default_rng(0)
    a, b, c, t, energy = rng.uniform([[1], [20], [100], [1], [10]], [[3], [40], [200], [3], [500]], (5, 200))
    pixels = {"x": np.arange(200) // 2 * 2, "y": np.zeros(200, np.int64), "module": np.arange(200) % 2}
    hits = pixels | {"charge": a * energy + b - c / (energy - t)}
    result = cluster(hits, calibration=pixels | {"a": a, "b": b, "c": c, "t": t})
    np.testing.assert_allclose(result.clusters["charge"], energy, rtol=1e-12)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (
            {"x": [0], "y": [0], "gain": [1.0]},
            "row 1: the calibration has no usable constants for pixel x=7, y=8",
        ),
        ({"x": [0, 7], "y": [0, 8], "gain": [1.0, np.nan]}, "row 1: .* or mask the pixel"),
        ({"x": [0, 7, 0], "y": [0, 8, 0], "gain": [1.0] * 3}, "row 2 is a duplicate of row 0"),
        ({"x": [0], "y": [0], "a": [1.0]}, "give gain and offset, or a, b, c and t"),
    ],
)
def test_calibration_that_does_not_cover_every_hit_is_rejected(cluster, calibration, message):
    with pytest.raises(InputError, match=message):
        cluster(make_hits([(0, 0, 1), (7, 8, 1)]), calibration=calibration)


def test_masked_pixel_needs_no_calibration(cluster):
    result = cluster(
        make_hits([(0, 0, 3), (7, 8, 1)]), calibration={"x": [0], "y": [0], "gain": [2.0]}, mask=[(7, 8)]
    )
    assert result.clusters["charge"].to_pylist() == [6.0]


@pytest.mark.parametrize(
    ("settings", "pixel"),
    [
        ({"detector": "cms-phase1"}, {"row": [1], "col": [5]}),
        ({"columns": "x=row,y=col"}, {"row": [1], "col": [5]}),
        ({"columns": "x=row,y=col"}, {"x": [1], "y": [5]}),
        ({}, {"row": [1], "col": [5]}),
    ],
)
def test_mask_and_calibration_use_column_names_of_hits(cluster, settings, pixel):
    hits = {"row": [1, 5], "col": [5, 1], "charge": [5000, 5000]}
    assert cluster(hits, mask=pixel, **settings).labels.tolist() == [-1, 0]
    first = {name: values[:1] for name, values in hits.items()}
    result = cluster(first, calibration=pixel | {"gain": [2.0]}, **settings)
    assert result.clusters["charge"].to_pylist() == [10000]


@pytest.mark.parametrize(
    ("hits", "columns", "mask"),
    [
        ({"x": [1, 5], "y": [5, 1]}, "x=y,y=x", {"x": [5], "y": [1]}),
        ({"y": [1, 5], "z": [5, 1]}, "x=y,y=z", {"x": [1], "y": [5]}),
        ({"y": [1, 5], "z": [5, 1]}, "x=y,y=z", {"y": [1], "z": [5]}),
        ({"strip": [1, 5]}, "x=strip,y=", {"strip": [1]}),
    ],
)
def test_mask_may_have_standard_names_or_those_of_hits(cluster, hits, columns, mask):
    assert cluster(hits, columns=columns, mask=mask).labels.tolist() == [-1, 0]


@pytest.mark.parametrize(
    ("module", "group"),
    [
        ("plane", {"plane": [1]}),
        ("plane", {"module": [1]}),
        ("plane+module", {"plane": [1], "module": [3]}),
        ("plane+module", {"module": [1 << 32 | 3]}),
    ],
)
def test_mask_applies_to_its_own_module(cluster, module, group):
    hits = {"event": [0, 0], "x": [1, 1], "y": [1, 1], "plane": [0, 1], "module": [3, 3]}
    result = cluster(hits, columns=f"module={module}", mask={"x": [1], "y": [1]} | group)
    assert result.labels.tolist() == [0, -1]


@pytest.mark.parametrize("group", [{"chip": [1]}, {"chip": [1.0]}, {"chip": [1], "module": [0]}])
@pytest.mark.parametrize("table", ["mask", "calibration"])
def test_unknown_column_of_mask_or_calibration_is_rejected(cluster, table, group):
    constants = {"gain": [1.0]} if table == "calibration" else {}
    with pytest.raises(InputError, match=f"{table}: unknown columns? 'chip'"):
        cluster({"x": [1], "y": [1], "charge": [1]}, **{table: {"x": [1], "y": [1]} | constants | group})


def test_mask_with_two_kinds_of_position_is_rejected(cluster):
    mask = {"x": [0.3], "y": [0.7], "row": [1], "col": [5]}
    with pytest.raises(InputError, match=r"mask: unknown columns 'x' .*'y'"):
        cluster({"row": [1], "col": [5]}, columns="x=row,y=col", mask=mask)
