"""A CPU's selection of the few values that lie outside an interval."""

from typing import NamedTuple

from hitmill.kernels.language import Array, Number, cpu_kernel, device_function
from hitmill.kernels.targets.base import INDEX, Target

BLOCK_ROWS = 256


class _Limits(NamedTuple):
    lower: Number
    upper: Number
    has_lower: bool
    has_upper: bool


@device_function
def _is_outside(limits: _Limits, value: Number) -> Number:
    return (limits.has_lower & (value <= limits.lower)) | (limits.has_upper & (value >= limits.upper))


@cpu_kernel
def collect_outside_indices(_: int, count: int, values: Array, limits: _Limits, indices: Array) -> None:
    """Stream compaction that skips a block after a vectorised test. ``indices[count]`` gets the total."""
    selected_count = 0
    for start in range(0, count, BLOCK_ROWS):
        stop, match_count = min(start + BLOCK_ROWS, count), 0
        for i in range(start, stop):
            match_count += _is_outside(limits, values[i])
        for i in range(start, stop if match_count else start):
            indices[selected_count] = i
            selected_count += _is_outside(limits, values[i])
    indices[count] = selected_count


def select_outside(target: Target, values: Array, lower: Number | None, upper: Number | None) -> Array:
    """Return the ascending indices of the ``values`` that are at most ``lower`` or at least ``upper``.

    The limits are NumPy scalars of one type. One of them may be None.
    """
    either = upper if lower is None else lower
    limits = _Limits(either, either if upper is None else upper, lower is not None, upper is not None)
    indices = target.empty(len(values) + 1, INDEX)
    target.launch(collect_outside_indices, 1, len(values), values, limits, indices)
    return indices[: indices[-1]].copy()
