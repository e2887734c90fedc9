"""A small built-in input that launches every pixel kernel."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hitmill.kernels.language import ZEROS
from hitmill.kernels.pixel.adjacency import PixelHits, Reach, slice_column
from hitmill.kernels.pixel.column_ranges import compute_ranges
from hitmill.kernels.pixel.compact import Cuts, shift_label
from hitmill.kernels.pixel.corrections import TimeWalkCurve, correct_time_walk, select_hits_by_charge
from hitmill.kernels.pixel.lookup import Linear, Surrogate, build_table_index, compute_energies, is_unlisted
from hitmill.kernels.pixel.reductions import Estimators
from hitmill.kernels.pixel.relabel import LabelMapping, compose_label, write_final_labels
from hitmill.kernels.pixel.small_batch import MAX_SMALL_ROWS
from hitmill.kernels.pixel.stages import PixelParameters, run_pixel_stages
from hitmill.kernels.primitives.hash_table import Keys
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import INDEX, Target

DEFAULTS = PixelParameters(Reach(np.uint64(1), np.uint64(1), True))
WIDE_REACH = PixelParameters(Reach(np.uint64(2), np.uint64(2), True))
HIT_COUNT = 8192
SENSOR_WIDTH = 160


def _create_hits(target: Target, modules: NDArray[np.integer]) -> PixelHits:
    """Return hits in the types that detectors usually write."""
    limits = [[SENSOR_WIDTH], [SENSOR_WIDTH], [50]]
    x, y, charge = np.random.default_rng(1).integers(0, limits, (3, HIT_COUNT), np.uint16)
    event = np.zeros(HIT_COUNT, np.uint32)
    return PixelHits(*map(target.upload, (x, y, event, modules.astype(np.uint16), charge)))


def _cluster_hits(target: Target, hits: PixelHits, parameters: PixelParameters) -> list[NDArray[Any]]:
    ranges, uncut_rows = compute_ranges(target, hits, ["x", "y", "charge"]), target.xp.arange(99, dtype=INDEX)
    result = run_pixel_stages(target, hits, ranges, parameters, StageTimer(), lambda: uncut_rows)
    return [target.download(array) for array in (result.labels, *result.columns.values())]


def warm_up(target: Target) -> list[NDArray[Any]]:
    """Launch the kernels of a call with default settings, and return the labels and the cluster columns."""
    hits = _create_hits(target, np.arange(HIT_COUNT) // 1000)
    few_hits = PixelHits(*(slice_column(column, slice(MAX_SMALL_ROWS)) for column in hits))
    return _cluster_hits(target, hits, DEFAULTS) + _cluster_hits(target, few_hits, DEFAULTS)


def _run_reconstruction(target: Target, hits: PixelHits) -> list[NDArray[Any]]:
    """Launch the kernels of the estimators and the radius. Their float sums are exact."""
    time = correct_time_walk(target, hits.time, hits.charge, TimeWalkCurve(778.0, 4.0, -9.0))
    points = hits._replace(x=hits.x / 4, y=hits.y / 4, corrected_time=time)
    cuts, estimators = Cuts(min_seed_charge=9, max_size=30), Estimators(weight_offset=1, uses_seed_time=True)
    # The window is so full that only the cell tree applies.
    parameters = PixelParameters(DEFAULTS.reach, 0.5, cuts=cuts, estimators=estimators, radius=0.5)
    selected = select_hits_by_charge(target, hits.charge, 20)
    return [*_cluster_hits(target, points, parameters), target.download(selected)]


def run_self_test(target: Target) -> list[NDArray[Any]]:
    """Launch every pixel kernel, and return results that are equal on all targets, bit for bit."""
    rng = np.random.default_rng(2)
    untimed = _create_hits(target, np.zeros(HIT_COUNT, int))
    timed = untimed._replace(time=target.upload(rng.integers(0, 4, HIT_COUNT) / 2))
    results = warm_up(target)
    # Windows so full that the GPU's scan gives up, then windows that are nearly empty.
    for window in 1.5, 0.001:
        all_settings = PixelParameters(DEFAULTS.reach, window, True, Cuts(1, 3), 999, ("shape",))
        results += _cluster_hits(target, timed, all_settings)
        timed = timed._replace(time=target.upload(rng.integers(0, 4000, HIT_COUNT) / 2000))
    results += _run_reconstruction(target, timed)
    for modules in np.arange(HIT_COUNT)[::-1] // 1000, rng.integers(0, 9, HIT_COUNT):
        for parameters in replace(DEFAULTS, drop_duplicates=True), WIDE_REACH:
            results += _cluster_hits(target, _create_hits(target, modules), parameters)

    x, y = np.divmod(np.arange(SENSOR_WIDTH**2, dtype=np.uint16), SENSOR_WIDTH)
    grid, pixels = build_table_index(target, [x, y], len(x)), Keys(untimed.x, untimed.y)
    hash_table = build_table_index(target, [x[:999] ** 6, y[:999]], 999)
    constants = [target.upload(column) for column in rng.uniform(1, 2, (4, SENSOR_WIDTH**2))]
    arrays = [
        compute_energies(target, grid, pixels, untimed.charge, curve)
        for curve in (Linear(*constants[:2]), Surrogate(*constants))
    ]
    lines = build_table_index(target, [y[:9]], 9), Keys(untimed.x), ZEROS, Keys(ZEROS)
    arrays.append(target.select(is_unlisted, HIT_COUNT, hash_table, pixels, *lines))
    target.launch(shift_label, len(arrays[-1]), np.int32(7), arrays[-1])
    results.append(np.empty(4, INDEX))
    labels = target.upload(np.array([2, -1, 1, 0], INDEX))
    target.launch(compose_label, len(labels), target.upload(np.array([1, 2, 0], INDEX)), labels)
    write_final_labels(target, labels, LabelMapping(1, 2, 5, np.array([7, 9])), results[-1])
    return results + [target.download(array) for array in arrays]
