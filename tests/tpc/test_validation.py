import numpy as np
import pytest

import hitmill
from support.tpc_digits import make_digits, replace_columns

VALID_ROWS = [(0, 0, 0, pad, time, 20) for time in range(10) for pad in range(20)]


@pytest.mark.parametrize(
    ("invalid_row", "message"),
    [
        ((0, 36, 0, 0, 0, 5), "'sector', row 150: 36 .* < 36"),
        ((0, 0, 152, 0, 0, 5), "'row', row 150: 152 .* < 152"),
        ((0, 0, 0, 66, 0, 5), "'pad', row 150: 66 .* < 66"),
        ((0, 35, 151, 138, 0, 5), "'pad', row 150: 138 .* < 138"),
        ((0, 1, 0, 0, 0, 4096), "'charge', row 150: 4096"),
        ((0, 1, 0, 0, 0, -0.01), "'charge', row 150: -0.0"),
        ((0, 1, 0, 0, 0, np.nan), "'charge', row 150: nan"),
        ((0, 1, 0, 0, 0, np.inf), "'charge', row 150: inf"),
        ((0, 0, 0, 3, 1, 99), "row 150 is a duplicate of row 23 .*time 1, pad 3"),
    ],
)
@pytest.mark.parametrize(
    "last",
    [(0, 0, 0, 0, 20, 5), (0, 0, 0, 0, 10**6, 5), (2**32 - 1, 0, 0, 0, 2**32 - 1, 5)],
    ids=["dense", "sparse", "wider than a word"],
)
def test_invalid_digit_error_names_row(cluster, invalid_row, message, last):
    with pytest.raises(hitmill.InputError, match=message):
        cluster(make_digits(*VALID_ROWS[:150], invalid_row, *VALID_ROWS[150:], last))


@pytest.mark.parametrize(
    ("name", "value"),
    [("sector", -1), ("row", -1), ("pad", -1), ("pad", 2**50), ("time", -1), ("time", 2**32)],
)
def test_wide_column_cannot_wrap_into_range(cluster, name, value):
    table = make_digits(*VALID_ROWS)
    columns = {
        column: table[column].to_numpy().astype("f8" if column == "charge" else "i8")
        for column in table.column_names
    }
    columns[name][7] = value
    with pytest.raises(hitmill.InputError, match=f"'{name}', row 7: {value} "):
        cluster(columns)


def test_large_time_is_rejected_only_with_packed(cluster):
    last = make_digits((0, 0, 0, 9, 2**18 - 1, 4095.9))
    assert cluster(last, packed=True).clusters["time_packed"].to_pylist() == [2**24 - 64]
    late = replace_columns(last, time=np.uint32([2**18]))
    assert cluster(late).clusters["time"].to_pylist() == [2**18]
    with pytest.raises(hitmill.InputError, match=r"row 0: 262144 .* leave out packed"):
        cluster(late, packed=True)


def make_gain_settings(*rows):
    return {"gain_map": list(rows)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dip_rel": 256}, "dip_rel"),
        ({"q_max_cut": -1}, "q_max_cut"),
        ({"min_charge": 1}, "no setting 'min_charge'"),
        (make_gain_settings((0, 0, 1, 1.0), (0, 0, 66, 1.0)), "gain_map: column 'pad', row 1: 66"),
        (make_gain_settings((36, 0, 1, 1.0)), "gain_map: column 'sector', row 0: 36"),
        (make_gain_settings((0, 0, 1, -1.0)), "gain_map: column 'gain', row 0: -1"),
        (make_gain_settings((0, 0, 1, np.inf)), "gain_map: column 'gain', row 0: inf"),
        (make_gain_settings((0, 0, 1, 1.0), (0, 0, 1, 2.0)), "gain_map: row 1 is a duplicate of row 0"),
        ({"gain_map": {"pad": [1]}}, "gain_map: no column is named sector, row, gain"),
        ({"pad_layout": []}, "pad_layout: it is empty"),
        ({"pad_layout": [(0, 0)]}, "pad_layout: column 'n_pads', row 0: 0"),
        ({"pad_layout": [(10**9, 20)]}, "pad_layout: column 'row', row 0"),
        ({"pad_layout": [(0, 20), (0, 30)]}, "pad_layout: row 1 is a duplicate of row 0"),
        ({"pad_layout": [(0, 19)]}, "'pad', row 19: 19 .* < 19"),
        ({"pad_layout": [(1, 20)]}, "'pad', row 0: 0 .* < 0"),
        ({"pad_layout": [(0, 1025)], "packed": True}, "pad_packed holds 1024"),
    ],
)
def test_invalid_setting_is_rejected(settings, message):
    with pytest.raises(hitmill.InputError, match=message):
        hitmill.cluster(make_digits(*VALID_ROWS), detector="alice-tpc", device="cpu", **settings)
