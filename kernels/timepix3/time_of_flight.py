"""The time since the latest TDC edge, by binary search."""

import numpy as np
from numpy.typing import NDArray

from hitmill.kernels.language import Array, Number, cpu_kernel, device_function, kernel
from hitmill.kernels.targets.base import Target


def compute_time_of_flight(
    target: Target,
    edges: NDArray[np.float64],
    times: Array,
    edge_events: NDArray[np.int64] | None = None,
    events: Array = None,
) -> Array:
    """Compute the time from the latest edge at or before each of ``times``.

    Args:
        edges: On the host: times in ns, ascending within each event.
        times: On ``target``: times in ns.
        edge_events: On the host: the event of each edge, ascending from 0. None if all share one clock.
        events: On ``target``: the event of each time. Used only with ``edge_events``.

    Returns:
        A float64 array on ``target``, in ns. It is NaN where the event has no earlier edge.
    """
    count = len(times)
    times = times.astype(np.float64, copy=False)
    if not target.on_gpu and (edge_events is None or events is None):
        result = target.empty(count, np.float64)
        target.launch(subtract_latest_edges, 1, count, edges, len(edges), times, result)
        return result
    result = target.full(count, np.nan, np.float64)
    if not count or not len(edges):
        return result
    if edge_events is not None and events is not None:
        event_count = int(edge_events[-1]) + 1
        offsets = target.upload(np.searchsorted(edge_events, np.arange(event_count + 1)))
        events = events.astype(np.int64, copy=False)
        target.launch(
            subtract_event_edge, count, target.upload(edges), offsets, event_count, events, times, result
        )
    else:
        if len(edges) > count:  # Upload only the edges that these times need.
            start, stop = np.searchsorted(edges, target.compute_min_max([times])[0], "right")
            edges = edges[max(start - 1, 0) : max(stop, 1)]
        target.launch(subtract_latest_edge, count, target.upload(edges), len(edges), times, result)
    return result


@device_function
def find_next_edge(edges: Array, start: int, stop: int, time: float) -> Number:
    """Return the index of the first edge in ``start:stop`` that is after ``time``, or ``stop``."""
    low, high = np.int64(start), np.int64(stop)
    while low < high:
        middle = (low + high) >> 1
        if edges[middle] <= time:
            low = middle + 1
        else:
            high = middle
    return low


@device_function
def _subtract_edge(i: int, edges: Array, start: int, stop: int, times: Array, result: Array) -> None:
    index = find_next_edge(edges, start, stop, times[i])
    if index > start:
        result[i] = times[i] - edges[index - 1]


@kernel
def subtract_latest_edge(i: int, edges: Array, edge_count: int, times: Array, result: Array) -> None:
    """One binary search for each time."""
    _subtract_edge(i, edges, 0, edge_count, times, result)


@kernel
def subtract_event_edge(
    i: int, edges: Array, offsets: Array, event_count: int, events: Array, times: Array, result: Array
) -> None:
    """One binary search for each time, among the edges of its event."""
    if events[i] >= 0 and events[i] < event_count:
        _subtract_edge(i, edges, offsets[events[i]], offsets[events[i] + 1], times, result)


@cpu_kernel
def subtract_latest_edges(
    _: int, count: int, edges: Array, edge_count: int, times: Array, result: Array
) -> None:
    """A binary search only where a time does not share its edge with the time before."""
    edge = next_edge = np.nan
    for i in range(count):
        if not edge <= times[i] < next_edge:
            index = find_next_edge(edges, 0, edge_count, times[i])
            edge = edges[index - 1] if index else np.nan
            next_edge = edges[index] if index < edge_count else np.inf
        result[i] = times[i] - edge
