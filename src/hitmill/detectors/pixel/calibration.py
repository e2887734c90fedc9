"""The mask and the calibration: loaded, validated and indexed once, then applied to each batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from hitmill.detectors.columns import Columns, get_row_count, take_rows
from hitmill.kernels.language import ZEROS, Array
from hitmill.kernels.pixel.adjacency import PixelHits, slice_column
from hitmill.kernels.pixel.lookup import (
    Linear,
    Surrogate,
    TableIndex,
    build_table_index,
    compute_energies,
    is_unlisted,
)
from hitmill.kernels.primitives.hash_table import Keys
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.readers.normalization import Categories
from hitmill.readers.pixel_tables import POSITION_ROLES, read_calibration, read_mask
from hitmill.readers.table_cache import load_cached
from hitmill.schemas.pixel import AnyPixelSettings, PixelChainSettings
from hitmill.validation import TableValidator

CONSTANTS = Linear._fields + Surrogate._fields
MAX_INDEXES = 16
"""The limit on the targets and column types for which one table keeps an index."""


class PixelTable:
    """A host table whose rows are found by some of ``x``, ``y`` and ``module``, and its indexes.

    Args:
        keys: Those columns, in that order.
        constants: The other columns.
    """

    def __init__(self, keys: Columns, constants: Columns) -> None:
        self._keys, self._constants = keys, constants
        self._indexes: dict[tuple[Any, ...], tuple[TableIndex, Any]] = {}

    def prepare_lookup(self, target: Target, hits: PixelHits) -> tuple[TableIndex, Keys, Any]:
        """Return the index on ``target``, the keys of ``hits``, and the curve that the constants define."""
        columns = [getattr(hits, name) for name in self._keys]
        key = (target if target.on_gpu else None, *[column.dtype for column in columns])
        if (entry := self._indexes.get(key)) is None:
            if len(self._indexes) >= MAX_INDEXES:
                self._indexes.clear()
            entry = self._indexes[key] = self._build_index(target, key[1:])
        return entry[0], Keys(*columns or [ZEROS]), entry[1]

    def _build_index(self, target: Target, dtypes: tuple[Any, ...]) -> tuple[TableIndex, Any]:
        """Leave out the rows whose keys ``dtypes`` cannot represent. No hit has those."""
        is_kept = np.ones(get_row_count(self._keys | self._constants), np.bool_)
        columns = list(zip(self._keys.values(), dtypes, strict=True))
        for values, dtype in columns:
            is_kept &= (values >= np.iinfo(dtype).min) & (values <= np.iinfo(dtype).max)
        keys = [values[is_kept].astype(dtype) for values, dtype in columns]
        index = build_table_index(target, keys, int(np.count_nonzero(is_kept)))
        constants = {name: target.upload(values[is_kept]) for name, values in self._constants.items()}
        target.synchronize()  # Other streams use the arrays.
        if "gain" in constants:
            return index, Linear(**{"offset": np.float64(0), **constants})
        return index, Surrogate(**constants) if constants else None


class SettingTables(NamedTuple):
    """The loaded settings ``mask`` and ``calibration``."""

    mask: tuple[PixelTable, ...] | None = None
    """The masked pixels, lines of one x, and lines of one y."""
    calibration: PixelTable | None = None
    """Without the rows whose constants are unusable."""


NO_TABLES = SettingTables()


def load_setting_tables(settings: PixelChainSettings, categories: Categories) -> SettingTables:
    """Return the mask and the calibration of ``settings``: those of an earlier call, if they are unchanged.

    Args:
        settings: The settings of the hits.
        categories: The hits' text ids, so that a module name in a table gets the same code.

    Raises:
        InputError: A table cannot be read, or its columns or values are invalid.
    """
    if settings.mask is None and settings.calibration is None:
        return NO_TABLES

    def load_table(load: Callable[[AnyPixelSettings, Categories], Any], source: Any) -> Any:
        if source is None:
            return None
        context = load, type(settings), settings.file_role, *settings.columns.items()
        return load_cached(
            partial(load, cast(AnyPixelSettings, settings), categories), source, context, categories
        )

    return SettingTables(
        load_table(_load_mask, settings.mask), load_table(_load_calibration, settings.calibration)
    )


def _load_mask(settings: AnyPixelSettings, categories: Categories) -> tuple[PixelTable, ...]:
    mask = read_mask(settings.mask, settings, categories)
    tables = mask.pixels, mask.x_lines, mask.y_lines
    return tuple(PixelTable(TableValidator(table).columns, {}) for table in tables)


def _load_calibration(settings: AnyPixelSettings, categories: Categories) -> PixelTable:
    columns = read_calibration(settings.calibration, settings, CONSTANTS, categories)
    table = TableValidator(columns, "calibration")
    pixels = {name: table[name] for name in POSITION_ROLES if name in columns}
    if pixels:
        table.require_unique(pixels)
    constants = {name: table[name].astype(np.float64) for name in CONSTANTS if name in columns}
    if set(constants) not in ({"gain"}, set(Linear._fields), set(Surrogate._fields)):
        table.raise_error(
            f"found {', '.join(constants) or 'no constants'}; give gain and offset, or a, b, c and t"
        )
    # Dead pixels often hold 0 or NaN, which is an error only if one of them has a hit.
    usable = np.logical_and.reduce([np.isfinite(c) for c in constants.values()]) & (constants.get("a", 1) > 0)
    return PixelTable(take_rows(pixels, usable), take_rows(constants, usable))


def select_unmasked_rows(target: Target, mask: tuple[PixelTable, ...], hits: PixelHits) -> Array:
    """Return the indices of the ``hits`` whose pixel, column and row are not in ``mask``."""

    def select_rows(rows: PixelHits) -> Array:
        lookups = [argument for table in mask for argument in table.prepare_lookup(target, rows)[:2]]
        return target.select(is_unlisted, len(rows.x), *lookups)

    def select_slice(rows: slice) -> Array:
        indices = select_rows(PixelHits._make(slice_column(column, rows) for column in hits))
        indices += rows.start
        return indices

    if target.threads == 1 or len(hits.x) <= target.tile_rows:
        return select_rows(hits)
    parts = target.map(select_slice, target.split_into_sweeps(len(hits.x)))
    return np.concatenate(parts, out=target.empty(sum(map(len, parts)), INDEX))


def apply_calibration(target: Target, calibration: PixelTable, hits: PixelHits) -> Array:
    """Return the energy of each hit, which is negative if its pixel has no usable constants."""
    index, pixels, curve = calibration.prepare_lookup(target, hits)
    return compute_energies(target, index, pixels, hits.charge, curve)
