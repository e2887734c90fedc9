from collections import Counter

import numpy as np
import pytest

from support.tpc_digits import get_alice_pad_count, make_digits, make_noise
from support.tpc_reference import compute_reference

CUTS = {"q_max_cut": 0, "q_tot_cut": 60}
TABLE = make_noise(np.random.default_rng(11))
ALL_PEAKS = compute_reference(TABLE, get_alice_pad_count, **CUTS)


def apply_capacity(entries, kind, capacity):
    """Return the entries within ``capacity`` of each event and sector, and the overflows."""
    counts, retained = Counter(), []
    for peak, cluster in entries:
        counts[key := (peak["event"], peak["sector"])] += 1
        if capacity is None or counts[key] <= capacity:
            retained.append((peak, cluster))
    overflows = [
        {"kind": kind, "event": event, "sector": sector, "needed": needed, "capacity": capacity}
        for (event, sector), needed in counts.items()
        if capacity is not None and needed > capacity
    ]
    return retained, overflows


def count_largest_sector(entries):
    return max(Counter((peak["event"], peak["sector"]) for peak, _ in entries).values())


MAX_PEAKS, MAX_KEPT = (
    count_largest_sector(ALL_PEAKS),
    count_largest_sector(entry for entry in ALL_PEAKS if entry[0]["kept"]),
)


def test_sample_has_suppressed_peaks_and_cut_clusters():
    outcomes = Counter((peak["kept"], cluster is not None) for peak, cluster in ALL_PEAKS)
    assert min(outcomes[False, False], outcomes[True, False], outcomes[True, True]) > 10


@pytest.mark.parametrize(
    ("max_peaks", "max_clusters", "complete"),
    [
        *((MAX_PEAKS + margin, None, margin >= 0) for margin in (-1, 0, 1)),
        *((None, MAX_KEPT + margin, margin >= 0) for margin in (-1, 0, 1)),
        (0, 5, False),
        (None, 0, False),
        (30, 10, False),
        (10, 30, False),
    ],
)
def test_capacity_keeps_first_entries_and_counts_the_rest(cluster, max_peaks, max_clusters, complete):
    peaks, peak_overflows = apply_capacity(ALL_PEAKS, "peak", max_peaks)
    kept = [entry for entry in peaks if entry[0]["kept"]]
    clusters, cluster_overflows = apply_capacity(kept, "cluster", max_clusters)
    result = cluster(TABLE, peaks=True, max_peaks=max_peaks, max_clusters=max_clusters, **CUTS)
    assert result.peaks.to_pylist() == [peak for peak, _ in peaks]
    assert result.clusters.to_pylist() == [row for _, row in clusters if row]
    counters = result.counters
    assert counters.peaks == len(peaks)
    assert counters.peak_overflow == len(ALL_PEAKS) - len(peaks)
    assert counters.cluster_overflow == len(kept) - len(clusters)
    expected_overflows = sorted(
        peak_overflows + cluster_overflows, key=lambda overflow: (overflow["event"], overflow["sector"])
    )
    assert [overflow.model_dump() for overflow in counters.overflows] == expected_overflows
    assert result.complete == complete


def test_overflow_list_is_limited_to_100_but_counters_are_complete(cluster):
    table = make_digits(*((event, 3, 0, pad, 0, 50) for event in range(120) for pad in (10, 20, 30)))
    counters = cluster(table, max_peaks=2, max_clusters=1).counters
    assert (counters.peak_overflow, counters.cluster_overflow, counters.clusters) == (120, 120, 120)
    listed = [(overflow.event, overflow.kind, overflow.needed) for overflow in counters.overflows]
    assert listed == [(event, *rest) for event in range(50) for rest in (("peak", 3), ("cluster", 2))]
