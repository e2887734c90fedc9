"""Seeded toy simulation of zero-suppressed TPC digits.

Helices from the beam line cross the pad rows. Each crossing leaves a Landau-like
charge, spread as a Gaussian over pads and time bins. Overlapping deposits add up,
electronics noise is added, and cells at or below the threshold are dropped.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hitmill.schemas.tpc import load_alice_geometry

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Column = NDArray[np.generic]

GEOMETRY = load_alice_geometry()
N_PADS: Ints = np.array(GEOMETRY["n_pads"])
PAD_WIDTH: Floats = np.array(GEOMETRY["pad_width_cm"])
PAD_HEIGHT: Floats = np.array(GEOMETRY["pad_height_cm"])
ROW_X: Floats = np.array(GEOMETRY["row_x_cm"])
DRIFT_LENGTH: float = GEOMETRY["drift_length_cm"]
CM_PER_BIN: float = GEOMETRY["cm_per_time_bin"]
SECTORS_PER_SIDE: int = GEOMETRY["n_sectors"] // 2
SECTOR_ANGLE = 2 * np.pi / SECTORS_PER_SIDE
CURVATURE_AT_1_GEV = 0.0015  # 1/cm in a 0.5 T field
ADC_MAX = 1023.0
WINDOW = np.arange(-3, 4)  # cells around a crossing that receive charge

SCHEMA = pa.schema(
    [
        ("event", pa.uint32()),
        ("sector", pa.uint8()),
        ("row", pa.uint8()),
        ("pad", pa.uint8()),
        ("time", pa.uint32()),
        ("charge", pa.float32()),
    ]
)


@dataclass(frozen=True)
class Config:
    """The parameters of the simulation. Drift times wrap around, so occupancy is flat in time."""

    events: int = 1
    tracks: int = 2000  # per event, in the whole detector
    sectors: Sequence[int] = range(36)  # the sectors that are read out
    time_bins: int = 1000
    first_time: int = 0
    charge_per_cm: float = 90.0  # most probable deposit, ADC counts
    noise: float = 1.0  # Gaussian sigma, ADC counts
    noise_occupancy: float = 2e-4  # fraction of cells that fire with no signal
    threshold: float = 2.0  # zero suppression, ADC counts


def _simulate_crossings(rng: np.random.Generator, config: Config) -> tuple[Ints, Ints, Floats]:
    """Return sector, row and (pad, time, charge, sigma_pad, sigma_time) of every crossing."""
    shape = (config.tracks, 1)
    pt = 0.12 + rng.gamma(2.0, 0.25, shape)
    curvature = rng.choice([-1, 1], shape) * CURVATURE_AT_1_GEV / pt
    phi0 = rng.uniform(0, 2 * np.pi, shape)
    slope = np.sinh(rng.uniform(-0.9, 0.9, shape))
    t0 = rng.uniform(0, config.time_bins, shape)

    radius = np.broadcast_to(ROW_X, (config.tracks, len(ROW_X)))
    for _ in range(3):  # rows are straight, so the radius depends on the local angle
        bend = np.arcsin(np.clip(curvature * radius / 2, -0.9, 0.9))
        wedge, angle = np.divmod(phi0 + bend, SECTOR_ANGLE)
        angle -= SECTOR_ANGLE / 2
        radius = ROW_X / np.cos(angle)
    drift = DRIFT_LENGTH - np.abs(slope * 2 * bend / curvature)
    sector = wedge.astype(np.int64) % SECTORS_PER_SIDE + SECTORS_PER_SIDE * (slope < 0)
    track, row = np.nonzero((np.abs(bend) < 1.0) & (drift > 0) & np.isin(sector, config.sectors))

    sector, angle, drift = sector[track, row], angle[track, row], drift[track, row]
    tan_pad, tan_time = np.tan(angle + bend[track, row]), slope[track, 0]
    y = ROW_X[row] * np.tan(angle) * np.where(sector < SECTORS_PER_SIDE, 1, -1)
    pad = y / PAD_WIDTH[row] + (N_PADS[row] - 1) / 2
    time = (t0[track, 0] + drift / CM_PER_BIN) % config.time_bins
    path = PAD_HEIGHT[row] * np.sqrt((1 + tan_pad**2) * (1 + tan_time**2))
    # Moyal core with a 1/x^2 tail: close to a Landau distribution.
    core = -np.log(rng.standard_normal(len(row)) ** 2)
    charge = config.charge_per_cm * path * (1 + 0.15 * core + 0.05 * rng.pareto(1.0, len(row)))
    diffusion = 0.0004 * drift  # cm^2
    sigma_pad = np.sqrt(diffusion + (PAD_HEIGHT[row] * tan_pad) ** 2 / 12) / PAD_WIDTH[row]
    sigma_time = np.sqrt(diffusion + (PAD_HEIGHT[row] * tan_time) ** 2 / 12) / CM_PER_BIN
    widths = np.hypot(sigma_pad, 0.3), np.hypot(sigma_time, 0.45)
    return sector, row, np.stack([pad, time, np.maximum(charge, 0), *widths])


def _spread_charge(centre: Floats, sigma: Floats) -> tuple[Ints, Floats]:
    """Return the cells around each centre and the fraction of the charge that each gets."""
    cells = np.rint(centre).astype(np.int64)[:, None] + WINDOW
    weight = np.exp(-0.5 * ((cells - centre[:, None]) / sigma[:, None]) ** 2)
    return cells, weight / weight.sum(axis=1, keepdims=True)


def _digitise_sector(rng: np.random.Generator, config: Config, row: Ints, crossings: Floats) -> list[Column]:
    """Return row, pad, time and charge of one sector's digits, in (time, row, pad) order."""
    grid = (config.time_bins, len(N_PADS), int(N_PADS.max()))
    pads, pad_fraction = _spread_charge(crossings[0], crossings[3])
    times, time_fraction = _spread_charge(crossings[1], crossings[4])
    deposit = crossings[2][:, None, None] * time_fraction[:, :, None] * pad_fraction[:, None, :]
    t, r, p = np.broadcast_arrays(times[:, :, None], row[:, None, None], pads[:, None, :])
    keep_mask = (deposit > 0.05) & (t >= 0) & (t < grid[0]) & (p >= 0) & (p < grid[2])
    signal = np.ravel_multi_index((t[keep_mask], r[keep_mask], p[keep_mask]), grid)

    cell_count = int(np.prod(grid))
    noise_cells = rng.integers(0, cell_count, rng.poisson(config.noise_occupancy * cell_count))
    noise_charge = config.threshold + rng.exponential(config.noise, len(noise_cells))
    cells, index = np.unique(np.concatenate([signal, noise_cells]), return_inverse=True)
    charge = np.bincount(index, np.concatenate([deposit[keep_mask], noise_charge]))
    charge = np.minimum(charge + rng.normal(0, config.noise, len(cells)), ADC_MAX)
    time, row, pad = map(np.asarray, np.unravel_index(cells, grid))
    keep_mask = (charge > config.threshold) & (pad < N_PADS[row])
    return [row[keep_mask], pad[keep_mask], time[keep_mask] + config.first_time, charge[keep_mask]]


def simulate(seed: int, config: Config) -> pa.Table:
    """Return the digits for ``seed`` and ``config``, sorted by event, sector, time, row and pad."""
    rng = np.random.default_rng(seed)
    batches = []
    for event in range(config.events):
        sector, row, crossings = _simulate_crossings(rng, config)
        for sector_id in sorted(config.sectors):
            digits = _digitise_sector(
                rng, config, row[sector == sector_id], crossings[:, sector == sector_id]
            )
            digit_count = len(digits[0])
            columns = [np.full(digit_count, event), np.full(digit_count, sector_id), *digits]
            batches.append(pa.record_batch(columns, names=SCHEMA.names).cast(SCHEMA))
    return pa.Table.from_batches(batches, SCHEMA).combine_chunks()
