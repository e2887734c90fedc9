"""Loads the pad layout and the gains of a TPC, and validates pad coordinates against the layout."""

from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hitmill.arrays import RequiredType
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.kernels.tpc.clusters import PACKED_PADS
from hitmill.kernels.tpc.digit_encoding import Layout
from hitmill.readers import read_columns
from hitmill.readers.table_cache import load_cached
from hitmill.schemas.errors import InputError
from hitmill.schemas.tpc import TpcSettings, load_alice_geometry
from hitmill.validation import TableValidator

MAX_SECTORS, MAX_PAD_ROWS, MAX_PADS = 1024, 1024, 32768
MAX_GAINS = 2**27
MAX_GAIN = 10**6


def load_layout(settings: TpcSettings) -> Layout:
    """Return the layout and gains that ``settings`` name. The default is ALICE's layout with gains of 1.

    Raises:
        InputError: ``pad_layout`` or ``gain_map`` is invalid.
    """
    pad_layout, gain_map = settings.pad_layout, settings.gain_map
    if pad_layout is None:
        layout = _load_alice_layout()
    else:
        layout = load_cached(partial(_read_layout, pad_layout), pad_layout, _read_layout)
    if settings.packed and layout.max_pads > PACKED_PADS:
        raise InputError(
            f"pad_layout has a row of {layout.max_pads} pads, but pad_packed holds {PACKED_PADS}; "
            "leave out packed"
        )
    if gain_map is None:
        return layout
    context = _add_gains, layout.sectors, layout.pads.tobytes()
    return load_cached(partial(_add_gains, layout, gain_map), gain_map, context)


def upload_layout(target: Target, layout: Layout) -> Layout:
    """Return ``layout`` with its arrays on ``target``."""
    return Layout._make(target.upload(field) if isinstance(field, np.ndarray) else field for field in layout)


def _create_layout(pads: NDArray[np.int32]) -> Layout:
    """``pads`` has the number of pads by sector and row."""
    sectors, rows = pads.shape
    return Layout(sectors, rows, int(pads.max()), pads.ravel(), np.zeros(pads.size, INDEX), 1.0)


@cache
def _load_alice_layout() -> Layout:
    geometry = load_alice_geometry()
    return _create_layout(np.tile(np.array(geometry["n_pads"], INDEX), (geometry["n_sectors"], 1)))


def _read_layout(source: Any) -> Layout:
    column_types: dict[str, RequiredType] = {"row": "integer", "n_pads": "integer"}
    table = TableValidator(
        read_columns(source, column_types, {"sector": "integer"}, "pad_layout"), "pad_layout"
    )
    if not len(table["row"]):
        table.raise_error("it is empty; give one line for each pad row")
    stops = {"sector": MAX_SECTORS, "row": MAX_PAD_ROWS, "n_pads": MAX_PADS + 1}
    for name in table.columns:
        table.require_range(name, int(name == "n_pads"), stops[name], "that is the limit of a layout")
    table.require_unique(["sector", "row"])
    sector = table.columns.get("sector")
    pads = np.zeros(
        (MAX_SECTORS if sector is None else int(sector.max()) + 1, int(table["row"].max()) + 1), INDEX
    )
    pads[slice(None) if sector is None else sector, table["row"]] = table["n_pads"]
    return _create_layout(pads)


def _add_gains(layout: Layout, source: Any) -> Layout:
    """Pad rows that the gain map does not list share one run of ones."""
    column_types: dict[str, RequiredType] = {
        "sector": "integer",
        "row": "integer",
        "pad": "integer",
        "gain": "number",
    }
    table = TableValidator(read_columns(source, column_types, {}, "gain_map"), "gain_map")
    rows = require_pads(table, layout)
    table.require_range("gain", 0, MAX_GAIN, "give the factor for the pad's charge")
    lengths = np.zeros(len(layout.pads), np.int64)
    lengths[rows] = layout.pads[rows]
    if lengths.sum() > MAX_GAINS:
        table.raise_error(
            f"its rows have {lengths.sum():,} pads, over the limit of {MAX_GAINS:,}; split it by sector"
        )
    first = np.where(lengths, layout.max_pads + lengths.cumsum() - lengths, 0).astype(INDEX)
    gains = np.full(layout.max_pads + lengths.sum(), np.nan, np.float32)
    gains[first[rows] + table["pad"].astype(INDEX)] = table["gain"]
    unlisted = np.isnan(gains)
    if len(gains) - np.count_nonzero(unlisted) < len(rows):
        table.require_unique(["sector", "row", "pad"])
    gains[unlisted] = 1
    return layout._replace(first_gain=first, gains=gains)


def require_pads(table: TableValidator, layout: Layout) -> NDArray[np.int64]:
    """Return the index in ``layout.pads`` of each row of ``table``.

    Raises:
        InputError: ``layout`` has no such sector, row or pad.
    """
    remedy = "check that pad_layout, by default ALICE's, matches this detector"
    table.require_range("sector", 0, layout.sectors, remedy)
    table.require_range("row", 0, layout.rows, remedy)
    rows = table["sector"].astype(np.int64) * layout.rows + table["row"].astype(np.int64)
    table.require_range("pad", 0, layout.pads[rows], remedy)
    return rows
