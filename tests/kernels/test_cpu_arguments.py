from typing import NamedTuple

import numpy as np
import pytest

from hitmill.kernels.language import ZEROS, at, cpu_kernel
from hitmill.kernels.targets.cpu import CpuTarget


class Pair(NamedTuple):
    first: object
    second: object


@cpu_kernel
def read_nested_values(_, pair):
    return at(pair.first, 1), at(pair.second.first, 1), at(pair.second.second, 1)


@pytest.mark.parametrize(
    "values",
    [
        (-(2**63), True, 0.1),
        (np.int64(-5), np.True_, np.float64(0.3)),
        (np.int64(2**62), False, 2.0),
        (np.uint64(2**64 - 1), np.int8(-3), np.float32(0.25)),
    ],
)
def test_scalars_of_python_and_numpy_keep_their_values(values):
    first, second, third = values
    assert CpuTarget().call(read_nested_values, Pair(first, Pair(second, third))) == values


def test_arrays_of_another_type_or_order_get_their_own_code():
    signed, unsigned = np.array([0, 9, -1], np.int16)[1:], np.frombuffer(b"\0\0\xff\xff", np.uint16)
    assert CpuTarget().call(read_nested_values, Pair(signed, Pair(unsigned, ZEROS))) == (-1, 65535, 0)
    assert CpuTarget().call(read_nested_values, Pair(unsigned, Pair(signed, ZEROS))) == (65535, -1, 0)


@pytest.mark.parametrize("value", [np.arange(8)[::2], 2**63])
def test_strided_array_and_overflowing_integer_are_refused(value):
    with pytest.raises(ValueError, match="read_nested_values takes only contiguous arrays"):
        CpuTarget().call(read_nested_values, Pair(1, Pair(True, value)))
