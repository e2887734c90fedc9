"""Small tables of TPC digits, in the simulator's column types so that they share compiled kernels."""

import numpy as np
import pyarrow as pa

from hitmill.schemas.tpc import load_alice_geometry
from hitmill.simulate.tpc import SCHEMA


def get_alice_pad_count(sector, row):
    return load_alice_geometry()["n_pads"][row]


def make_digits(*rows):
    """Build a table from tuples of (event, sector, row, pad, time, charge)."""
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, row, strict=True)) for row in rows], SCHEMA)


def replace_columns(table, **columns):
    return pa.table({name: columns.get(name, table[name]) for name in table.column_names})


def make_noise(rng, shape=(2, 2, 2, 12, 24), occupancy=0.6):
    """Return shuffled digits in a box of (events, sectors, rows, pads, times), with many tied charges."""
    cells = rng.permutation(np.argwhere(rng.random(shape) < occupancy))
    levels = np.append(rng.exponential(rng.choice([4, 40, 600]), rng.choice([3, 8, 200])).clip(max=4095), 0)
    return pa.table([*cells.T, rng.choice(levels, len(cells)).astype(np.float32)], SCHEMA.names).cast(SCHEMA)
