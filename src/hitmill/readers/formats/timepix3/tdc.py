"""Collects the TDC edges of a run, selects one kind, and checks it for missing edges."""

import numpy as np
from numpy.typing import NDArray

from hitmill.kernels.timepix3 import words
from hitmill.kernels.timepix3.records import Edges
from hitmill.schemas.errors import InputError

EDGE_SUBTYPES = {
    "tdc1-rising": words.TDC1_RISING,
    "tdc1-falling": words.TDC1_FALLING,
    "tdc2-rising": words.TDC2_RISING,
    "tdc2-falling": words.TDC2_FALLING,
}
MAX_PENDING_EDGES = 2**16
MIN_STEADY_INTERVALS = 3
MIN_STEADY_FRACTION = 0.9
"""Edges are periodic if this fraction of their intervals are multiples of the median interval."""
PERIOD_TOLERANCE = 0.02

type Times = NDArray[np.float64]


class EdgeCollector:
    """The edges of the files that share a clock."""

    def __init__(self) -> None:
        self._times: dict[str, list[Times]] = {}
        self._pending: list[Edges] = []
        self._pending_count = 0

    def add_edges(self, edges: Edges) -> None:
        """Add the edges of one batch."""
        if len(edges.subtypes):
            self._pending.append(Edges(edges.subtypes.copy(), edges.times_ns.copy()))
            self._pending_count += len(edges.subtypes)
            if self._pending_count > MAX_PENDING_EDGES:
                self._group_pending()

    def get_kinds(self) -> set[str]:
        """Return the keys of ``EDGE_SUBTYPES`` that have an edge."""
        self._group_pending()
        return set(self._times)

    def get_times(self, kind: str) -> Times:
        """Return the distinct times in ns of the edges of ``kind``, ascending."""
        self._group_pending()
        return _sort_distinct(np.concatenate([np.empty(0), *self._times.get(kind, [])]))

    def discard_times(self) -> None:
        """Forget the times of the edges so far. Their kinds remain."""
        self._times = {kind: [] for kind in self.get_kinds()}

    def _group_pending(self) -> None:
        if not self._pending:
            return
        subtypes, times = map(np.concatenate, zip(*self._pending, strict=True))
        self._pending, self._pending_count = [], 0
        subtype_bytes = subtypes.tobytes()
        for kind, subtype in EDGE_SUBTYPES.items():
            if subtype in subtype_bytes:
                self._times.setdefault(kind, []).append(_sort_distinct(times[subtypes == subtype]))


def _sort_distinct(times: Times) -> Times:
    """A quad repeats each edge on every chip. The edges of one chip usually need no sort."""
    return times if (times[1:] > times[:-1]).all() else np.unique(times)


def select_edge_kind(setting: str, collectors: list[EdgeCollector]) -> str | None:
    """Return the kind of edge that the setting ``tdc`` selects, or None if there is to be no ``tof``.

    Raises:
        InputError: ``setting`` names a kind that the run does not have.
    """
    present = set().union(*(collector.get_kinds() for collector in collectors))
    kinds = [kind for kind in EDGE_SUBTYPES if kind in present]
    if setting == "auto":
        return kinds[0] if kinds else None
    if setting not in (*kinds, "none"):
        raise InputError(f"the run has no {setting} edge. Set `tdc` to {' or '.join([*kinds, 'none'])}.")
    return None if setting == "none" else setting


def describe_missing_edges(kind: str, times: Times) -> str | None:
    """Return a warning if periodic edges, ascending in ``times``, have gaps of several periods; else None."""
    intervals = np.diff(times)
    if len(intervals) <= MIN_STEADY_INTERVALS or intervals.max() < 1.5 * intervals.min():
        return None
    middle = (len(intervals) - 1) // 2
    period = np.partition(intervals, middle)[middle]
    multiples = np.rint(intervals / period)
    is_multiple = (multiples > 0) & (np.abs(intervals - multiples * period) <= PERIOD_TOLERANCE * period)
    gaps = np.flatnonzero(is_multiple & (multiples > 1))
    is_steady = np.count_nonzero(is_multiple) - len(gaps) >= MIN_STEADY_INTERVALS
    if not len(gaps) or not is_steady or is_multiple.mean() < MIN_STEADY_FRACTION:
        return None
    return (
        f"missing {kind} edges: {int(multiples[gaps].sum()) - len(gaps)}, at a period of {period:.0f} ns. "
        f"The first gap starts at {times[gaps[0]]:.0f} ns. In a gap, `tof` counts from the edge before it."
    )
