"""The kernels that apply a setting to each hit before linking: the charge threshold and the time walk."""

from math import ceil, floor, inf
from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Number, kernel
from hitmill.kernels.targets.base import Target


class TimeWalkCurve(NamedTuple):
    """A hit is recorded ``a / (charge + b) + c`` too late."""

    a: float
    b: float
    c: float

    def get_max_delay(self, min_charge: float, is_integer: bool) -> float:
        """Return an upper bound on the delay of any valid hit with at least ``min_charge``, or infinity."""
        min_divisor = max(min_charge + self.b, floor(-self.b) + 1 + self.b if is_integer else 0)
        if self.a <= 0:
            return self.c
        return self.a / min_divisor + self.c if min_divisor > 0 else inf


@kernel
def meets_threshold(i: int, charge: Array, threshold: Number) -> Number:
    return charge[i] >= threshold


@kernel
def subtract_delay(i: int, time: Array, charge: Array, curve: TimeWalkCurve, corrected: Array) -> None:
    divisor = np.float64(charge[i]) + curve.b
    corrected[i] = np.float64(time[i]) - (curve.a / divisor + curve.c)


def select_hits_by_charge(target: Target, charge: Array, threshold: float) -> Array:
    """Return the indices of the hits with at least ``threshold``, which is not negative."""
    if charge.dtype.kind == "f":
        return target.select(meets_threshold, len(charge), charge, np.float64(threshold))
    limit = min(ceil(threshold), np.iinfo(charge.dtype).max)
    indices = target.select(meets_threshold, len(charge), charge, charge.dtype.type(limit))
    return indices if limit >= threshold else indices[:0]


def correct_time_walk(target: Target, time: Array, charge: Array, curve: TimeWalkCurve) -> Array:
    """Return each of ``time`` minus its hit's delay, as float64. Requires ``charge + curve.b > 0``."""
    corrected = target.empty(len(time), np.float64)
    target.launch(subtract_delay, len(time), time, charge, curve, corrected)
    return corrected
