from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from hitmill.grouped_sums import sum_by_key


@pytest.mark.parametrize("row_count", [0, 1, 500])
@pytest.mark.parametrize(
    "values",
    [
        np.int8([-128, 0, 127]),
        np.uint16([7, 8, 9]),
        np.int32([-(2**31), 5, 2**31 - 1]),
        np.int64([-(2**63), 0, 2**63 - 1]),
        np.uint64([2**64 - 3, 2**64 - 2, 2**64 - 1]),
        np.array(["b", "é", "a"]),
    ],
    ids=lambda values: values.dtype.name,
)
def test_sums_equal_those_of_dictionary(values, row_count):
    rng = np.random.default_rng(0)
    first, second = rng.choice(values, row_count), rng.integers(-2, 2, row_count)
    weights = rng.integers(0, 2**40, row_count)
    counts, sums = Counter(), Counter()
    for *key, weight in zip(first.tolist(), second.tolist(), weights.tolist(), strict=True):
        counts[*key] += 1
        sums[*key] += weight
    table = sum_by_key(pa.table({"first": first, "second": second}), {"count": None, "sum": weights})
    expected = [(*key, counts[key], sums[key]) for key in sorted(counts)]
    assert [tuple(row.values()) for row in table.to_pylist()] == expected
