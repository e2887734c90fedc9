"""Fragments: the parts of clusters that may continue in another batch.

A fragment holds the partial result of each reduction of ``kernels.pixel.cluster_columns``, and its
``first_row`` in the input. Its size does not depend on its number of hits.
"""

import numpy as np

from hitmill.detectors.columns import HOST, Columns, Indices, find_first_occurrences, get_row_count
from hitmill.kernels.pixel.adjacency import PixelHits, Ranges
from hitmill.kernels.pixel.cluster_columns import list_reductions, list_stored_reductions, write_columns
from hitmill.kernels.pixel.column_ranges import compute_ranges
from hitmill.kernels.pixel.reductions import Estimators, Extreme, Reducer, Spread
from hitmill.kernels.targets.base import INDEX


def create_fragments(
    clusters: Columns, hits: Columns, cluster_index: Indices, estimators: Estimators
) -> Columns:
    """Return ``clusters``, rows of a cluster table with their ``first_row``, as fragments.

    Args:
        hits: The columns of all hits of these clusters, except for ``event`` and ``module``.
        cluster_index: The row in ``clusters`` of each hit.
        estimators: Those of ``clusters``.
    """
    rows = PixelHits(**hits | {name: clusters[name][cluster_index] for name in ("event", "module")})
    ranges = compute_ranges(HOST, rows, ["x", "y", "charge"])
    reductions = list_reductions(clusters, estimators, rows.x.dtype.kind == "f")
    fragments = _reduce(rows.get_reduced_columns(), cluster_index, ranges, estimators, reductions, clusters)
    return fragments | {"first_row": clusters["first_row"]}


def merge_fragments(fragments: Columns, cluster_index: Indices, estimators: Estimators) -> Columns:
    """Return one fragment for each value of ``cluster_index``. Both are in order of their first rows.

    Raises:
        ChargeOverflowError: A merged integer charge does not fit 63 bits.
    """
    first_rows = {"first_row": fragments["first_row"][find_first_occurrences(cluster_index)]}
    reductions = list_stored_reductions(fragments, estimators)
    return _reduce(fragments, cluster_index, None, estimators, reductions, fragments) | first_rows


def finalize_fragments(fragments: Columns, names: list[str], estimators: Estimators) -> Columns:
    """Return the columns ``names`` of the clusters that the complete ``fragments`` stand for."""
    count = get_row_count(fragments)
    columns = {name: fragments[name].copy() if name in fragments else np.empty(count) for name in names}
    write_columns(Reducer(HOST, fragments, np.arange(count, dtype=INDEX), count, None, estimators), columns)
    return columns


def _reduce(
    rows: Columns,
    labels: Indices,
    ranges: Ranges | None,
    estimators: Estimators,
    reductions: list[Extreme | Spread],
    model: Columns,
) -> Columns:
    """Return the fragments of ``rows``. A column that ``model`` has too gets its type."""
    reducer = Reducer(HOST, rows, labels.astype(INDEX), int(labels.max(initial=-1)) + 1, ranges, estimators)
    return {
        name: values.astype(model[name].dtype, copy=False) if name in model else values
        for name, values in reducer.export_fragments(reductions).items()
    }
