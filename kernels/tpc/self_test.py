"""A small built-in input that launches every GPU kernel of the TPC chain."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.kernels.tpc.digit_encoding import Digits, Layout
from hitmill.kernels.tpc.peak_finding import Cuts
from hitmill.kernels.tpc.stages import TpcOptions, find_clusters

SHAPE = (2, 2, 3, 30, 20)
"""The number of events, sectors, rows, time bins and pads."""


def run_self_test(target: Target) -> list[NDArray[Any]]:
    """Cluster seeded noise in the usual column types, and return every column. All targets must agree."""
    rng = np.random.default_rng(0)
    cells = rng.permutation(np.argwhere(rng.random(SHAPE) < 0.4))
    columns = [*cells.T, rng.exponential(30, len(cells))]
    dtypes = np.uint32, np.uint8, np.uint8, np.uint32, np.uint8, np.float32
    digits = Digits(
        *(target.upload(column.astype(dtype)) for column, dtype in zip(columns, dtypes, strict=True))
    )
    _, sectors, rows, _, pads = SHAPE
    pad_counts, first_gain = (target.upload(np.full(sectors * rows, value, INDEX)) for value in (pads, 0))
    layout, cuts = Layout(sectors, rows, pads, pad_counts, first_gain, 1.0), Cuts(3, 10, 76, 1, 1, 5, 20, 20)
    wide_digits = digits._replace(event=digits.event << 31, time=digits.time + (digits.event << 31))
    results = []
    for batch, options in (digits, TpcOptions(True, True, 100, 50)), (wide_digits, TpcOptions()):
        output = find_clusters(target, batch, layout, cuts, options, StageTimer())
        results += [*output.clusters.values(), *(output.peaks or {}).values()]
    return [target.download(column) for column in results]
