"""O2's TPC cluster finder, one cell at a time: slow, and easy to check against the manual."""

from collections import defaultdict
from itertools import product
from math import floor

import numpy as np

DEFAULTS = {
    "q_max_cut": 3,
    "dip_abs": 10,
    "dip_rel": 76,
    "inner_threshold": 0,
    "min_split": 1,
    "q_tot_cut": 5,
    "single_pad_cut": 0,
    "single_time_cut": 0,
}
SQUARE = list(product(range(-2, 3), repeat=2))
INNER = [d for d in SQUARE if max(map(abs, d)) == 1]
OUTER = [d for d in SQUARE if max(map(abs, d)) == 2]
f32 = np.float32


def get_sign(x):
    return (x > 0) - (x < 0)


def round_half_up(x):
    return floor(float(x) + 0.5)


class Plane:
    """One pad row. ``charges`` maps (pad, time) to sixteenths of an ADC count."""

    def __init__(self, charges, n_pads, cuts):
        self.charges, self.n_pads, self.cuts = charges, n_pads, cuts
        self.peaks = {cell for cell in charges if self.is_peak(*cell)}
        self.kept = {cell for cell in self.peaks if self.is_kept(*cell)}
        self.claims = {cell: self.count_claims(*cell) for cell in charges}

    def get_charge(self, pad, time):
        return self.charges.get((pad, time), 0)

    def is_peak(self, p, t):
        q = self.get_charge(p, t)
        comparisons = (
            q >= self.get_charge(p + dp, t + dt) if (dp, dt) < (0, 0) else q > self.get_charge(p + dp, t + dt)
            for dp, dt in INNER
        )
        return q > 16 * self.cuts["q_max_cut"] and all(comparisons)

    def is_kept(self, p, t):
        q = self.get_charge(p, t)
        for dp, dt in product(range(-2, 3), range(-3, 4)):
            if (p + dp, t + dt) in self.peaks and self.get_charge(p + dp, t + dt) > q:
                steps = [1, 2] if abs(dt) == 3 else [1]
                depths = [q - self.get_charge(p + get_sign(dp), t + step * get_sign(dt)) for step in steps]
                if not any(
                    d > 16 * self.cuts["dip_abs"] and 255 * d > self.cuts["dip_rel"] * q for d in depths
                ):
                    return False
        return True

    def count_claims(self, p, t):
        """Return the number of peaks that claim the digit, and whether it is in the inner ring of one."""
        if (p, t) in self.kept:
            return 1, True
        if inner := sum((p + dp, t + dt) in self.kept for dp, dt in INNER):
            return inner, True
        connecting_cells = [
            (p + int(dp / 2), t + int(dt / 2)) for dp, dt in OUTER if (p + dp, t + dt) in self.kept
        ]
        return sum(
            self.get_charge(*b) > 16 * self.cuts["inner_threshold"] or b in self.peaks
            for b in connecting_cells
        ), False

    def get_share(self, p, t):
        return self.get_charge(p, t) // max(self.claims.get((p, t), (0,))[0], 1)

    def iterate_members(self, p, t):
        for dp, dt in SQUARE:
            claim_count, near = self.claims.get((p + dp, t + dt), (0, False))
            is_connected = (
                self.get_share(p + get_sign(dp), t + get_sign(dt)) > 16 * self.cuts["inner_threshold"]
            )
            if (dp, dt) not in OUTER or (is_connected and not near):
                yield (dp, dt), self.get_share(p + dp, t + dt), claim_count > 1

    def compute_cluster(self, p, t, packed):
        """Return the cluster's columns, or None if a cut drops it."""
        members = list(self.iterate_members(p, t))
        weight = f32(sum(share for _, share, _ in members))
        means, sigmas, flags = [], [], 0
        for axis in 0, 1:
            mean, square = (
                f32(sum(s * d[axis] ** power for d, s, _ in members)) / weight for power in (1, 2)
            )
            means.append(mean)
            sigmas.append(np.sqrt(square - mean * mean))
            flags |= (
                sum(split and d[axis] != 0 for d, _, split in members) >= self.cuts["min_split"]
            ) << axis
        pad = means[0] + f32(p)
        if p < 2:
            pad, flags = min(pad, f32(p)), flags | 4
        if p >= self.n_pads - 2:
            pad, flags = max(pad, f32(p)), flags | 4
        q_max, q_tot = self.get_charge(p, t) / 16, float(weight) / 16
        fails_single_cut = [
            s == 0 and q_max <= self.cuts[f"single_{n}_cut"]
            for s, n in zip(sigmas, ("pad", "time"), strict=True)
        ]
        if round_half_up(q_tot) <= self.cuts["q_tot_cut"] or any(fails_single_cut):
            return None
        time = float(means[1] + f32(t)) if packed else float(means[1]) + t
        columns = {"peak_pad": p, "peak_time": t, "pad": float(pad), "time": time}
        columns |= {
            "sigma_pad": float(sigmas[0]),
            "sigma_time": float(sigmas[1]),
            "q_max": q_max,
            "q_tot": q_tot,
        }
        columns["flags"] = flags | 8 * (0 in sigmas)
        if packed:
            for name, scale in ("pad", 64), ("time", 64), ("sigma_pad", 32), ("sigma_time", 32), ("q_tot", 1):
                columns[f"{name}_packed"] = round_half_up(scale * columns[name])
            columns["q_max_packed"] = floor(q_max)
        return columns


def compute_reference(digits, n_pads, packed=False, **cuts):
    """Return each peak in order, with its cluster or None. ``n_pads`` is a function of sector and row."""
    planes = defaultdict(dict)
    for digit in digits.to_pylist():
        plane = planes[digit.get("event", 0), digit["sector"], digit["row"]]
        plane[digit["pad"], digit["time"]] = min(floor(16 * digit["charge"]), 16383)
    results = []
    for (event, sector, row), charges in sorted(planes.items()):
        plane, ids = (
            Plane(charges, n_pads(sector, row), DEFAULTS | cuts),
            {"event": event, "sector": sector, "row": row},
        )
        for p, t in sorted(plane.peaks, key=lambda cell: cell[::-1]):
            kept = (p, t) in plane.kept
            cluster = plane.compute_cluster(p, t, packed) if kept else None
            results.append((ids | {"pad": p, "time": t, "kept": kept}, cluster and ids | cluster))
    return results
