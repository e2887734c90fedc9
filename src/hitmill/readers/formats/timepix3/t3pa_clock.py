"""Unwraps the ``ToA`` column of a ``.t3pa`` file, whose range depends on the device and is not stated."""

import numpy as np
from numpy.typing import NDArray

from hitmill.schemas.errors import InputError

QUAD_PERIOD, ADVAPIX_PERIOD = 2**28, 2**30
"""The ranges of ``ToA`` in counts of 25 ns. A MiniPIX does not roll over."""
MAX_DISORDER = 2**25
"""0.84 s. Once the range is known, a larger step back is a roll-over, during a pause if need be."""

type Counts = NDArray[np.int64]


class ToaUnwrapper:
    """The clock of one measurement.

    The first step back by over half a range fixes the range: the smaller one above every earlier value.
    """

    def __init__(self) -> None:
        self._period = self._offset = self._maximum = self._last_toa = 0
        self._last_index = -1
        self._is_reordered = False

    def unwrap(self, toa: Counts, row_indices: Counts) -> Counts:
        """Return the next values of ``ToA`` without roll-overs.

        Args:
            row_indices: The column ``Index``. A step back in it shows rows that were reordered.

        Raises:
            InputError: A value exceeds the range, or a clock that rolls over has reordered rows.
        """
        if not len(toa):
            return toa
        maximum = max(self._maximum, int(toa.max()))
        if self._maximum >= ADVAPIX_PERIOD:
            return toa
        steps = np.diff(toa, prepend=self._last_toa)
        is_in_order = np.diff(row_indices, prepend=self._last_index) > 0
        self._is_reordered |= not is_in_order.all()
        start = 0 if self._period else self._find_first_rollover(toa, steps, is_in_order)
        self._maximum, self._last_toa, self._last_index = maximum, int(toa[-1]), int(row_indices[-1])
        if not self._period:
            return toa
        self._check_rollovers()
        # A step forward by nearly the range is a delayed hit from before the roll-over.
        rollovers = (steps < -MAX_DISORDER).astype(np.int64) - (steps >= self._period - MAX_DISORDER)
        rollovers[:start] = 0
        offsets = self._offset + self._period * np.cumsum(rollovers)
        self._offset = int(offsets[-1])
        return toa + offsets

    def _find_first_rollover(self, toa: Counts, steps: Counts, is_in_order: NDArray[np.bool_]) -> int:
        """Return the row after the first roll-over and set the period, or return 0 if there is none."""
        if steps.min() >= -QUAD_PERIOD // 2:
            return 0
        maxima = np.maximum(np.maximum.accumulate(toa), self._maximum)
        periods = np.where(maxima < QUAD_PERIOD, QUAD_PERIOD, ADVAPIX_PERIOD)
        is_rollover = (steps < -periods // 2) & (maxima < ADVAPIX_PERIOD) & is_in_order
        row = int(is_rollover.argmax())
        self._period = int(periods[row]) if is_rollover[row] else 0
        return row

    def _check_rollovers(self) -> None:
        if self._is_reordered:
            raise InputError("'ToA' rolls over, so the rows must be in readout order. Sort them by 'Index'.")
        if self._maximum >= self._period:
            raise InputError(
                f"'ToA' steps back as if it rolled over at {self._period}, but later reaches "
                f"{self._maximum}: the counter was reset, or rolled over during a pause. Split the file at "
                "the step back."
            )
