"""Advacam's .t3pa files."""

import numpy as np
import pandas as pd
import pytest

import hitmill
from hitmill.readers import Upload
from hitmill.readers.formats.timepix3.t3pa_clock import ToaUnwrapper
from support.timepix3 import read_hits

HEADER = ["Index", "Matrix Index", "ToA", "ToT", "FToA", "Overflow"]


def encode_rows(*rows, delimiter="\t", newline="\n"):
    return newline.join([*(delimiter.join(map(str, row)) for row in [HEADER, *rows]), ""]).encode()


def encode_times(counts, indices=None):
    indices = indices or range(len(counts))
    return encode_rows(*[(index, 5, count, 1, 0, 0) for index, count in zip(indices, counts, strict=True)])


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"delimiter": "    "},
        {"delimiter": ","},
        {"delimiter": ";"},
        {"newline": "\r\n"},
        {"newline": "\r"},
    ],
)
def test_rows_are_hits_except_markers(form):
    markers = [(1, 116, 5, 0, 0, 1), (2, 117, 9, 0, 0, 1), (3, 117, 9, 0, 0, 1)]
    hits = read_hits(encode_rows((0, 513, 2**40, 7, 31, 0), *markers, (4, 65535, 2, 9, 0, 0), **form))
    assert hits.pop("warnings").endswith("lost data: 2")
    assert hits == {
        "module": [0, 0],
        "x": [1, 255],
        "y": [2, 255],
        "charge": [7, 9],
        "time": [2**44 - 31, 32],
    }


@pytest.mark.parametrize("options", [{}, {"index": False}, {"sep": "\t"}, {"sep": ";", "quoting": 1}])
def test_file_saved_again_by_pandas_gives_same_hits(tmp_path, options):
    rows = [(0, 1795, 4000, 30, 3, 0), (1, 1796, 4001, 10, 9, 0)]
    pd.DataFrame(rows, columns=HEADER).to_csv(tmp_path / "run.csv", encoding="utf-8-sig", **options)
    assert hitmill.read(tmp_path / "run.csv") == hitmill.read(Upload(encode_rows(*rows)))


def test_chips_stay_apart_or_are_stitched():
    data = encode_rows((0, 513, 1, 1, 0, 0), (1, 65536 + 513, 1, 1, 0, 1))
    assert len(hitmill.cluster(Upload(data)).clusters) == 2
    assert read_hits(data, layout="quad")["x"] == [257, 510]


def test_appended_measurement_is_not_merged_with_first():
    first = [(0, 5, 10, 1, 0, 0), (1, 5, 2**30 - 1, 1, 0, 0)]
    with pytest.raises(hitmill.InputError, match="from row 2 starts again"):
        read_hits(encode_rows(*first, *first))
    hits = read_hits(encode_rows(*first, *first), separate_files=True)
    assert (hits["event"], hits["time"]) == ([0, 0, 1, 1], [160, 2**34 - 16] * 2)
    assert len(read_hits(encode_rows(*first, (0, 5, 2**30, 1, 0, 0)))["x"]) == 3


@pytest.mark.parametrize("period", [2**28, 2**30, 2**64])
@pytest.mark.parametrize("seed", range(3))
def test_toa_is_unwrapped_in_any_blocks(period, seed):
    rng = np.random.default_rng(seed)
    bursts = np.cumsum([10**6, *rng.integers(2**26, size=200)])
    bursts = np.sort([*bursts, 2**30, 2**31])  # These straddle a roll-over.
    counts = (bursts[:, None] + rng.integers(-(10**5), 10**5, (len(bursts), 6))).ravel()
    raw = np.array([count % period for count in counts.tolist()])
    unwrapper, bounds = ToaUnwrapper(), np.sort(rng.integers(len(raw), size=30))
    blocks = map(unwrapper.unwrap, np.split(raw, bounds), np.split(np.arange(len(raw)), bounds))
    assert np.concatenate(list(blocks)).tolist() == counts.tolist()
    assert read_hits(encode_times(raw))["time"] == (16 * counts).tolist()


def test_pause_across_rollover_moves_time_forward():
    counts = [2**30 - 5, 2**30 + 5, 2**30 + 2**28, 2**31 + 2**27]
    assert read_hits(encode_times([count % 2**30 for count in counts]))["time"] == [
        16 * count for count in counts
    ]


def test_reordered_rows_are_no_rollover():
    assert read_hits(encode_times([2**30 - 5, 5], indices=[2, 1]))["time"] == [2**34 - 80, 80]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encode_rows((0, 5, 1, 1, 0, 0), (1, 5, 1)), "row 1"),
        (encode_rows((0, 5, 1, 70000, 0, 0)), "'ToT', row 0: 70000 is outside"),
        (b"x,y\n1,2\n", "expected the .t3pa header"),
        (encode_times([2**28 - 5, 5, 2**29]), "counter was reset"),
        (encode_times([2**30 - 5, 5, 9], indices=[1, 3, 2]), "Sort them by 'Index'"),
        (encode_rows(*[(index, 5, "1.23457E+11", 1, 0, 0) for index in (0, 1)], delimiter=","), "rounded"),
    ],
)
def test_invalid_file_is_rejected(data, message):
    with pytest.raises(hitmill.InputError, match=message):
        hitmill.read(Upload(data, "t3pa"))


def test_edited_csv_may_have_title_other_order_and_extra_column():
    table = b"ToT;matrix_index;Index;ToA;FToA;Overflow;Remarks;\n30;1795;0;4000;3;0;checked;\n"
    hits = read_hits(b"sep=;\nRun report\n\n" + table, format="t3pa")
    assert hits.pop("warnings").endswith("ignored: ['Remarks']")
    assert hits == read_hits(encode_rows((0, 1795, 4000, 30, 3, 0)))
