"""The pixel chain the slow, obvious way: every pair of hits, in Python's own numbers."""

from collections import Counter
from fractions import Fraction
from math import inf, sqrt
from types import SimpleNamespace

import numpy as np
import pytest


def parse_picture(*lines):
    """Hits from a picture, one line per x."""
    pixels = [(x, y) for x, line in enumerate(lines) for y, mark in enumerate(line) if mark == "#"]
    return make_hits(pixels)


def make_hits(rows, names=("x", "y", "charge", "time")):
    return {name: list(values) for name, values in zip(names, zip(*rows, strict=True), strict=False)}


def cluster_by_brute_force(
    columns,
    connectivity=8,
    reach_x=1,
    reach_y=1,
    time_window=None,
    mask=(),
    duplicates="keep",
    min_charge=0,
    min_size=1,
    max_clusters=None,
    shape=False,
    radius=None,
    min_hit_charge=None,
    min_seed_charge=0,
    max_size=inf,
    max_charge=inf,
    stages=(),
    **estimators,
):
    count = len(columns["x"])
    lists = {"event": [0] * count, "module": [0] * count, "charge": [1] * count, "time": [0] * count}
    lists |= {name: np.asarray(values).tolist() for name, values in columns.items()}
    hits = [SimpleNamespace(row=i, **{name: lists[name][i] for name in lists}) for i in range(count)]
    counters = Counter(hits_in=count)

    def remove_hits(counter, is_removed):
        nonlocal hits
        counters[counter] = sum(map(is_removed, hits))
        hits = [hit for hit in hits if not is_removed(hit)]

    remove_hits("hits_masked", lambda hit: (hit.x, hit.y) in mask or (hit.x, hit.y, hit.module) in mask)
    remove_hits(
        "hits_below_threshold", lambda hit: min_hit_charge is not None and hit.charge < min_hit_charge
    )
    copies = Counter((h.event, h.module, h.x, h.y, h.time) for h in hits)
    remove_hits(
        "hits_duplicate", lambda h: duplicates == "drop" and copies[h.event, h.module, h.x, h.y, h.time] > 1
    )

    def is_linked(a, b):
        dx, dy = abs(a.x - b.x), abs(a.y - b.y)
        near = dx <= reach_x and dy <= reach_y and (connectivity == 8 or dx == 0 or dy == 0)
        if radius is not None:
            near = dx**2 + dy**2 <= radius**2 * (1 + 1e-9)
        return (
            near and (a.event, a.module) == (b.event, b.module) and abs(a.time - b.time) <= (time_window or 0)
        )

    labels, rows, per_event = [-1] * count, [], Counter()
    while hits:
        members = [hits.pop(0)]
        for member in members:
            members += [hit for hit in hits if is_linked(member, hit)]
            hits = [hit for hit in hits if not is_linked(member, hit)]
        row = compute_cluster_row(members, time_window is not None, shape, **estimators)
        has_seed = any(hit.charge >= min_seed_charge for hit in members)
        if not (
            has_seed and min_size <= row["size"] <= max_size and min_charge <= row["charge"] <= max_charge
        ):
            counters["hits_cut"] += row["size"]
            continue
        per_event[row["event"]] += 1
        if max_clusters is not None and per_event[row["event"]] > max_clusters:
            counters.update(hits_overflow=row["size"], cluster_overflow=1)
            continue
        counters.update(hits_clustered=row["size"], clusters=1)
        for member in members:
            labels[member.row] = len(rows)
        rows.append(row)
    for stage in stages:
        names = ["event", "module", "x", "y", "charge", *(["time"] if "time_window" in stage else [])]
        # Objects, because NumPy would round a list of 64-bit ids to floats.
        table = {name: np.array([row[name] for row in rows], object) for name in names}
        stage_labels, rows, _ = cluster_by_brute_force(table, **stage)
        labels = [label if label < 0 else stage_labels[label] for label in labels]
        cut_count = counters["hits_clustered"] - sum(label >= 0 for label in labels)
        counters.update(hits_cut=cut_count, hits_clustered=-cut_count)
        counters["clusters"] = len(rows)
    return labels, rows, counters


def compute_cluster_row(
    members, timed, shape, weighting="charge", weight_offset=0, time_walk=None, time_estimator="earliest"
):
    def get_time(hit):
        if time_walk is None:
            return hit.time
        return hit.time - (time_walk["a"] / (hit.charge + time_walk["b"]) + time_walk["c"])

    charge = sum(hit.charge for hit in members)
    weights = [Fraction(hit.charge) + Fraction(weight_offset) for hit in members]
    if weighting == "none" or not any(weights):
        weights = [Fraction(1)] * len(members)
    seed = min(members, key=lambda hit: (-hit.charge, hit.x, hit.y, get_time(hit)))
    row = {"event": seed.event, "module": seed.module, "size": len(members), "charge": charge}
    for axis in "xy":
        values = [getattr(hit, axis) for hit in members]
        exact = [Fraction(value) for value in values]
        mean = sum(w * v for w, v in zip(weights, exact, strict=True)) / sum(weights)
        row[axis] = float(mean)
        if shape:
            spread = sum(w * (v - mean) ** 2 for w, v in zip(weights, exact, strict=True)) / sum(weights)
            row |= {f"sigma_{axis}": sqrt(spread), f"{axis}_min": min(values), f"{axis}_max": max(values)}
            row |= {f"seed_{axis}": getattr(seed, axis), "seed_charge": seed.charge}
    time = get_time(seed) if time_estimator == "seed" else min(map(get_time, members))
    return row | ({"time": time} if timed else {})


def assert_as_reference(result, columns, **settings):
    labels, rows, counters = cluster_by_brute_force(columns, **settings)
    assert result.labels.tolist() == labels
    assert +Counter(result.counters.model_dump(exclude={"overflows"})) == +counters
    for actual, expected in zip(result.clusters.to_pylist(), rows, strict=True):
        close = {
            name: pytest.approx(value, rel=1e-12, abs=1e-9)
            if isinstance(value, float) and name != "time"
            else value
            for name, value in expected.items()
        }
        assert actual == close
