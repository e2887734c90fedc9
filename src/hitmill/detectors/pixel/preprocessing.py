"""Prepares pixel hits for the kernels: upload, filtering, validation, calibration and time walk."""

from dataclasses import dataclass, field
from functools import partial
from itertools import product

import numpy as np

from hitmill.detectors.batch import HitBatch
from hitmill.detectors.pixel.calibration import (
    PixelTable,
    SettingTables,
    apply_calibration,
    select_unmasked_rows,
)
from hitmill.kernels.language import Array
from hitmill.kernels.pixel.adjacency import PixelHits, Ranges
from hitmill.kernels.pixel.column_ranges import compute_ranges
from hitmill.kernels.pixel.corrections import TimeWalkCurve, correct_time_walk, select_hits_by_charge
from hitmill.kernels.primitives.sort import gather
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import INDEX, MAX_ROWS, Target
from hitmill.schemas.errors import InputError
from hitmill.schemas.pixel import PixelChainSettings
from hitmill.schemas.reconstruction import MAX_CHARGE, MAX_POSITION, TimeWalk
from hitmill.schemas.settings import cache_per_settings
from hitmill.validation import TableValidator

MAX_FLOAT = float(np.finfo(np.float64).max)
MIN_WALK_DIVISOR = 1e-100
"""The smallest ``charge + b`` of a time walk, which keeps the corrected time finite."""


@dataclass(slots=True)
class PreprocessedHits:
    """The hits that take part in clustering, on the target."""

    hits: PixelHits
    indices: Array | None = None
    """Their indices in the batch, or None if no hit was removed."""
    ranges: Ranges = field(default_factory=dict)
    hits_invalid: int = 0
    hits_masked: int = 0
    hits_below_threshold: int = 0

    def keep_hits(self, target: Target, indices: Array) -> int:
        """Keep only the hits at ``indices``, and return the number of removed hits."""
        removed_count = len(self.hits.x) - len(indices)
        if removed_count:
            gather_column = partial(gather, target, permutation=indices)
            apply = target.map if len(indices) > target.tile_rows else map
            self.hits = PixelHits._make(apply(gather_column, self.hits))
            self.indices, self.ranges = self.get_batch_indices(indices), {}
        return removed_count

    def get_batch_indices(self, indices: Array) -> Array:
        """Convert indices of these hits to indices of the batch."""
        return indices if self.indices is None else self.indices[indices]


def preprocess_hits(
    batch: HitBatch, settings: PixelChainSettings, tables: SettingTables, target: Target, timer: StageTimer
) -> PreprocessedHits:
    """Upload, filter, validate and calibrate a batch. Unless hits are removed, one device read suffices.

    Args:
        batch: The hits.
        settings: Their settings.
        tables: The mask and the calibration.
        target: The target that receives the hits.
        timer: Receives the stages ``upload`` and ``check``.

    Raises:
        InputError: A value is out of range, or a hit's pixel has no calibration.
        UnexpectedRangeError: The hits are outside ``batch.expected_ranges``.
    """
    if batch.hit_count > MAX_ROWS:
        raise InputError(f"{batch.hit_count:,} hits cannot be split into batches of at most {MAX_ROWS:,}.")
    result = PreprocessedHits(PixelHits(**target.upload_columns(batch.columns)))
    if target.on_gpu:
        timer.record_stage("upload")

    has_float_positions = "f" in (result.hits.x.dtype.kind, result.hits.y.dtype.kind)
    if has_float_positions:
        x, y = (column.astype(np.float64, copy=False) for column in result.hits[:2])
        result.hits = result.hits._replace(x=x, y=y)
    valid_ranges, names = _get_valid_ranges(settings)[has_float_positions, result.hits.time.dtype.kind == "f"]
    if target.on_gpu or batch.expected_ranges:
        group_names = ["time", "event", "module"] if target.on_gpu and "time" in batch.columns else []
        names = list(dict.fromkeys([*names, *group_names, *batch.expected_ranges]))
    if (target.on_gpu or batch.boundaries) and (known_ranges := batch.get_known_ranges()):
        absent_names = [name for name in names if name not in known_ranges]
        result.ranges = known_ranges | compute_ranges(target, result.hits, absent_names)
    if (invalid_module := settings.spec.invalid_module) is not None:
        result.ranges = result.ranges or compute_ranges(target, result.hits, names)
        if result.ranges["module"][1] >= invalid_module:
            valid_indices = target.xp.flatnonzero(result.hits.module != invalid_module).astype(INDEX)
            result.hits_invalid = result.keep_hits(target, valid_indices)
    if tables.mask is not None:
        result.hits_masked = result.keep_hits(target, select_unmasked_rows(target, tables.mask, result.hits))
    result.ranges = result.ranges or compute_ranges(target, result.hits, names)
    if batch.expected_ranges and len(result.hits.x):
        batch.verify_ranges(result.ranges)
    for name, (minimum, maximum) in valid_ranges.items():
        if not minimum <= result.ranges[name][0] <= result.ranges[name][1] <= maximum:
            _raise_range_error(batch, result, name, minimum, maximum)
    raw_charge, min_raw_charge = result.hits.charge, result.ranges["charge"][0]
    if tables.calibration is not None:
        _calibrate_hits(batch, tables.calibration, target, result)
    if settings.min_hit_charge is not None and result.ranges["charge"][0] < settings.min_hit_charge:
        indices = _apply_threshold(settings.min_hit_charge, target, result)
        raw_charge = gather(target, raw_charge, indices) if settings.time_walk else None
    if settings.time_walk is not None:
        _correct_times(batch, settings.time_walk, target, result, raw_charge, min_raw_charge)
    timer.record_stage("check")
    return result


@cache_per_settings
def _get_valid_ranges(settings: PixelChainSettings) -> dict[tuple[bool, bool], tuple[Ranges, list[str]]]:
    """Return the columns' limits and the names of all needed ranges, by float positions and float time."""
    cases = {}
    for has_float_positions, has_float_time in product((False, True), repeat=2):
        ranges: Ranges = {"charge": (0 if settings.min_hit_charge is None else -MAX_CHARGE, MAX_CHARGE)}
        if has_float_positions:
            ranges |= dict.fromkeys("xy", (-MAX_POSITION, MAX_POSITION))
        if has_float_time:
            ranges["time"] = (-MAX_FLOAT, MAX_FLOAT)
        ranges |= {name: (0, count - 1) for name, count in (settings.spec.sensor_shape or {}).items()}
        cases[has_float_positions, has_float_time] = ranges, list(dict.fromkeys(["x", "y", *ranges]))
    return cases


def create_charge_overflow_error(column_name: str) -> InputError:
    """Return the error for a cluster whose integer charge does not fit 64 bits."""
    return InputError(f"column {column_name!r}: a cluster's charge exceeds 2^63; store the charges as floats")


def _get_input_row(batch: HitBatch, result: PreprocessedHits, index: int) -> int:
    return batch.get_input_row(int(result.get_batch_indices(index)))


def _raise_range_error(
    batch: HitBatch, result: PreprocessedHits, name: str, minimum: float, maximum: float
) -> None:
    table = TableValidator(
        {name: getattr(result.hits, name)},
        names=batch.source.names,
        get_input_row=lambda index: _get_input_row(batch, result, index),
    )
    values, settings = table[name].astype(np.float64), batch.source.settings
    rule = "be finite" if maximum == MAX_FLOAT else f"be in {minimum}..{maximum}"
    if name in (settings.spec.sensor_shape or ()):
        rule += f" for detector={settings.detector!r}"
    problem = f"is not valid: {name} must {rule}. Correct or remove the row."
    if name == "charge" and minimum == 0 and (values < 0).any():
        problem += " To ignore hits with a negative charge, set `min_hit_charge`."
    table.require(name, (values >= minimum) & (values <= maximum), problem)


def _apply_threshold(threshold: float, target: Target, result: PreprocessedHits) -> Array:
    """Remove the hits with a charge below ``threshold``, and return the former indices of the others."""
    ranges, indices = result.ranges, select_hits_by_charge(target, result.hits.charge, threshold)
    result.hits_below_threshold = result.keep_hits(target, indices)
    # The old ranges still bound the values, which spares a pass and a read from the device.
    result.ranges = ranges | {"charge": (threshold, max(threshold, ranges["charge"][1]))}
    return indices


def _correct_times(
    batch: HitBatch,
    walk: TimeWalk,
    target: Target,
    result: PreprocessedHits,
    charge: Array,
    min_charge: float,
) -> None:
    """``charge`` has the raw charges, and ``min_charge`` is a lower bound on them."""
    if min_charge + walk.b < MIN_WALK_DIVISOR:
        table = TableValidator(
            {"charge": charge},
            names=batch.source.names,
            get_input_row=lambda index: _get_input_row(batch, result, index),
        )
        problem = (
            f"is not valid with time_walk: charge + b must be above 0, and b={walk.b}. Set `min_hit_charge`."
        )
        table.require("charge", table["charge"].astype(np.float64) + walk.b >= MIN_WALK_DIVISOR, problem)
    hits, curve = result.hits, TimeWalkCurve(walk.a, walk.b, walk.c)
    result.hits = hits._replace(
        corrected_time=correct_time_walk(target, hits.time, charge, curve),
        tof=hits.tof if np.isscalar(hits.tof) else correct_time_walk(target, hits.tof, charge, curve),
    )


def _calibrate_hits(
    batch: HitBatch, calibration: PixelTable, target: Target, result: PreprocessedHits
) -> None:
    energy = apply_calibration(target, calibration, result.hits)
    result.hits = result.hits._replace(charge=energy)
    result.ranges |= compute_ranges(target, result.hits, ["charge"])
    if 0 <= result.ranges["charge"][0] <= result.ranges["charge"][1] <= MAX_CHARGE:
        return
    if energy[index := int((energy < 0).argmax())] < 0:
        raise InputError(
            f"row {_get_input_row(batch, result, index)}: the calibration has no usable constants for pixel "
            f"x={result.hits.x[index]}, y={result.hits.y[index]}. Add them, or mask the pixel."
        )
    raise InputError(f"calibration: it gives an energy above {MAX_CHARGE}. Check its constants.")
