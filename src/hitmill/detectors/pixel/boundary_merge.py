"""Merges clusters across batches: links the hits near boundaries, and merges the fragments they connect."""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from hitmill.detectors.batch import NO_ROWS, Boundary
from hitmill.detectors.columns import HOST, Columns, Indices, concatenate_rows, get_row_count, take_rows
from hitmill.detectors.pixel.fragments import merge_fragments
from hitmill.kernels.language import Array
from hitmill.kernels.pixel.adjacency import RADIUS_MARGIN, PixelHits
from hitmill.kernels.pixel.column_ranges import compute_ranges
from hitmill.kernels.pixel.relabel import union_fragments
from hitmill.kernels.pixel.stages import PixelParameters, run_pixel_stages
from hitmill.kernels.primitives.nonzero import start_nonzero
from hitmill.kernels.primitives.outliers import select_outside
from hitmill.kernels.primitives.union_find import label_components, make_singleton_sets
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import INDEX, Target

LINK_COLUMNS = ("event", "module", "x", "y", "time")
"""The columns that decide whether two hits are linked."""


class _Margin(NamedTuple):
    """The hits with the values ``ids``, and with ``axis`` at ``limit`` or further towards a boundary."""

    ids: list[tuple[str, Any]]
    axis: str
    limit: Any
    is_upper: bool


def start_boundary_search(
    target: Target, columns: Mapping[str, Array], boundaries: Iterable[Boundary], parameters: PixelParameters
) -> Callable[[], Array] | None:
    """Start to find the hits of ``columns`` that a hit beyond one of ``boundaries`` could link to.

    Returns:
        A function that returns their ascending indices. Call it only after this thread's next
        synchronisation of ``target``. None if no link can cross the boundaries.
    """
    widths = {"time": parameters.time_window, "x": int(parameters.reach.x), "y": int(parameters.reach.y)}
    if parameters.radius is not None:
        widths |= dict.fromkeys("xy", parameters.radius * RADIUS_MARGIN)
    margins = []
    for key, is_upper in boundaries:
        *ids, (axis, value) = key.items()
        if axis in widths:
            limit = _compute_limit(columns[axis].dtype, value, widths[axis], is_upper)
            margins.append(_Margin(ids, axis, limit, is_upper))
    if not margins or not len(columns["x"]):
        return None
    if target.on_gpu or any(margin.ids or margin.axis != "time" for margin in margins):
        return start_nonzero(target, reduce(or_, (_mark_margin(columns, margin) for margin in margins)))
    # The few hits at the ends of a time series are found in one pass, with no mask.
    time = columns["time"]
    lower = [margin.limit for margin in margins if not margin.is_upper]
    upper = [margin.limit for margin in margins if margin.is_upper]
    indices = select_outside(target, time, max(lower, default=None), min(upper, default=None))
    return lambda: indices


def _compute_limit(dtype: np.dtype[Any], value: Any, width: float, is_upper: bool) -> Any:
    """Return the scalar at the distance ``width`` from a boundary at ``value``, on the batch's side."""
    if dtype.kind == "f":
        width = width * (1 + 1e-9) + abs(value) * 1e-15  # Covers the rounding error of any difference.
        return np.float64(value - width if is_upper else value + width)
    limit, type_range = value - int(width) if is_upper else value + int(width), np.iinfo(dtype)
    return dtype.type(min(max(limit, type_range.min), type_range.max))


def _mark_margin(columns: Mapping[str, Array], margin: _Margin) -> Array:
    values = columns[margin.axis]
    mask = values >= margin.limit if margin.is_upper else values <= margin.limit
    for name, value in margin.ids:
        mask &= columns[name] == value
    return mask


class BoundaryMerger:
    """Holds the open fragments: clusters with a hit near a boundary. Each is identified by its first row."""

    def __init__(self, parameters: PixelParameters) -> None:
        self._parameters = PixelParameters(parameters.reach, parameters.time_window, radius=parameters.radius)
        self._estimators = parameters.estimators
        self._fragments: list[Columns] = []
        self._hits: list[Columns] = []
        self._members: dict[int, list[int]] = {}

    def add(self, fragments: Columns, boundary_hits: Columns) -> None:
        """Take ``fragments``, sorted by ``first_row``, and their hits near a boundary."""
        if get_row_count(fragments):
            self._fragments.append(fragments)
            self._hits.append(boundary_hits)

    @property
    def first_open_row(self) -> float:
        """The smallest first row of an open fragment, or infinity."""
        return min((int(fragments["first_row"][0]) for fragments in self._fragments), default=np.inf)

    @property
    def boundary_hit_count(self) -> int:
        """The number of hits that the next ``close_fragments`` links."""
        return sum(map(get_row_count, self._hits))

    def close_fragments(self, frontier: Iterable[Boundary]) -> Columns:
        """Merge the connected fragments, and return those that no hit beyond ``frontier`` can extend.

        Raises:
            ChargeOverflowError: The integer charge of a merged fragment exceeds 2**63.
        """
        if not self._fragments:
            return {}
        fragments, hits = concatenate_rows(self._fragments), concatenate_rows(self._hits)
        fragments = take_rows(fragments, fragments["first_row"].argsort())
        fragment_indices = fragments["first_row"].searchsorted(hits["fragment"])
        cluster_indices = self._label_fragments(hits, fragment_indices, get_row_count(fragments))
        merged = merge_fragments(fragments, cluster_indices, self._estimators)
        old_ids, new_ids = fragments["first_row"], merged["first_row"][cluster_indices]
        changed = old_ids != new_ids
        for old_id, new_id in zip(old_ids[changed].tolist(), new_ids[changed].tolist(), strict=True):
            self._members.setdefault(new_id, [new_id]).extend(self.pop_members(old_id))

        get_open_hits = start_boundary_search(HOST, hits, frontier, self._parameters)
        open_hits = get_open_hits() if get_open_hits else NO_ROWS
        open_clusters = cluster_indices[fragment_indices[open_hits]]
        is_open = np.zeros(get_row_count(merged), np.bool_)
        is_open[open_clusters] = True
        self._fragments, self._hits = [], []
        hits = take_rows(hits, open_hits) | {"fragment": merged["first_row"][open_clusters]}
        self.add(take_rows(merged, is_open), hits)
        return take_rows(merged, ~is_open)

    def pop_members(self, first_row: int) -> list[int]:
        """Return the first rows of the fragments that were merged into a cluster, and forget them."""
        return self._members.pop(first_row, [first_row])

    def _label_fragments(self, hits: Columns, fragment_indices: Indices, fragment_count: int) -> Indices:
        """Cluster the boundary hits, and return the connected component of each fragment."""
        pixel_hits = PixelHits(**{name: hits[name] for name in LINK_COLUMNS if name in hits})
        ranges = compute_ranges(HOST, pixel_hits, ["x", "y", "charge"])
        labels = run_pixel_stages(HOST, pixel_hits, ranges, self._parameters, StageTimer()).labels
        representatives = np.empty_like(fragment_indices)
        representatives[labels] = fragment_indices
        parent, components = make_singleton_sets(HOST, fragment_count), np.empty(fragment_count, INDEX)
        HOST.launch(union_fragments, len(labels), fragment_indices, representatives[labels], parent)
        label_components(HOST, parent, components)
        return components
