"""Units of time that an input states, and their conversion to nanoseconds."""

import re

import numpy as np

from hitmill.arrays import Array, ColumnLocation

COARSE_STEP_NS, FINE_STEP_NS = 25.0, 1.5625
"""The steps of Timepix3's ToA and FToA counters."""

_PREFIX_NS = {"": 1e9, "m": 1e6, "u": 1e3, "n": 1.0, "p": 1e-3}
_PREFIX_NS |= {"milli": 1e6, "micro": 1e3, "nano": 1.0, "pico": 1e-3, "\u00b5": 1e3, "\u03bc": 1e3}
TIME_UNIT = rf"({'|'.join(_PREFIX_NS)})s(?:ec(?:ond)?s?)?"
_SCALED_UNIT = re.compile(rf"(?:in )?(\d+(?:\.\d+)?)? ?{TIME_UNIT}")
_BRACKETED_UNIT = re.compile(r"(.*?)[\[(](.*)[\])].*", re.DOTALL)
# "times" and "ts" state no unit, so only a unit with a prefix may follow a name without a separator.
_UNIT_SUFFIX = re.compile(rf"(.+?)(?:[\W_]+(?:in[\W_])?|(?<=...)(?=[munp]s$))({TIME_UNIT})")


def split_unit(name: str) -> tuple[str, str]:
    """Split a name such as ``toa [s]`` or ``time_us`` into its stem and its unit, which may be empty."""
    name = name[:200].strip().lower()
    match = _BRACKETED_UNIT.fullmatch(name) or _UNIT_SUFFIX.fullmatch(name)
    return (match[1], match[2].strip()) if match else (name, "")


def parse_time_unit(unit: str) -> float | None:
    """Return the nanoseconds in a unit such as ``us`` or ``25 ns``, or None if it is not a unit of time."""
    match = _SCALED_UNIT.fullmatch(unit.lower())
    return float(match[1] or 1) * _PREFIX_NS[match[2]] if match else None


def convert_to_ns(times: Array, unit_ns: float, location: ColumnLocation) -> Array:
    """Multiply ``times`` by ``unit_ns``. Integers stay int64 if the factor is an integer.

    Raises:
        InputError: An integer time overflows int64.
    """
    if times.dtype.kind == "f" or not unit_ns.is_integer():
        # Rounding to 0.1 ps removes the error of the binary fraction, which would otherwise move
        # a difference of exactly `time_window` out of the inclusive window.
        rounded: Array = np.rint(times.astype(np.float64) * (unit_ns * 1e4)) / 1e4
        return rounded
    limit = (2**63 - 1) // int(unit_ns)
    if len(times) and (int(times.max()) > limit or int(times.min()) < -limit):
        row = int(((times > limit) | (times < -limit)).argmax())
        location.raise_error(row, f"{times[row]} overflows 64 bits in ns", "subtract the run's start time")
    return times.astype(np.int64) * int(unit_ns)
