"""The merger of the pixel detectors: gives clusters the order and labels that a single batch would.

A cluster's label is the number of kept clusters that start in an earlier input row. The result is therefore
final up to the first row that is in no batch yet, or that starts an open cluster.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush
from math import inf

import numpy as np
from numpy.typing import NDArray

from hitmill.detectors.base import (
    BatchResult,
    HoldResult,
    LabelSegment,
    Merger,
    OutputChunk,
    record_overflows,
)
from hitmill.detectors.batch import NO_ROWS, Boundary
from hitmill.detectors.columns import (
    HOST,
    Columns,
    Indices,
    concatenate_rows,
    create_empty_table,
    get_row_count,
    take_rows,
)
from hitmill.detectors.pixel.batch_layout import BatchLayout
from hitmill.detectors.pixel.boundary_merge import BoundaryMerger
from hitmill.detectors.pixel.fragments import finalize_fragments
from hitmill.detectors.pixel.preprocessing import create_charge_overflow_error
from hitmill.kernels.language import ZEROS
from hitmill.kernels.pixel.reductions import ChargeOverflowError
from hitmill.kernels.pixel.relabel import LabelMapping, mark_within_cuts
from hitmill.kernels.pixel.stages import PixelParameters
from hitmill.kernels.primitives.capacity import Overflows, apply_capacity


def _find_slice(ascending_rows: Indices, rows: range) -> slice:
    return slice(*ascending_rows.searchsorted([rows.start, rows.stop]).tolist())


class _ActiveBatch:
    """A batch result whose output has begun. It releases its large arrays with its contiguous rows."""

    def __init__(self, result: BatchResult) -> None:
        layout, clusters = BatchLayout(**result.merge_state), result.tables["clusters"]
        self.rows = range(*layout.ranges["rows"].tolist())
        self._start, self._stop = layout.ranges["interior"].tolist()
        self.interior = take_rows(clusters, slice(self._start, self._stop))
        self._labels, self._has_labels = result.labels, result.labels is not None
        self._scattered, self._first_rows = layout.scattered_hits, layout.exterior["first_row"]
        self._exterior = layout.exterior if len(self._first_rows) else {}
        self._is_fragment = np.zeros(len(self._first_rows), np.bool_)
        if layout.fragments:
            self._is_fragment[self._first_rows.searchsorted(layout.fragments["first_row"])] = True
        self._exterior_labels = np.empty(len(self._first_rows), np.int64)
        self._shift = 0
        self.interior_row = max([self.rows.start, *(self._first_rows[: self._start][-1:] + 1).tolist()])
        """Exterior clusters of any batch that start before this row precede the interior."""

    def find_next_row(self, row: int) -> float:
        """Return the batch's first input row from ``row`` on, or infinity."""
        later: list[float] = self._scattered["row"][self._scattered["row"].searchsorted(row) :][:1].tolist()
        return min([*later, self.rows.start if row <= self.rows.start else inf])

    def get_complete_clusters(self, rows: range) -> Columns:
        """Return the exterior clusters that start in ``rows`` and are no fragments."""
        if not self._exterior:
            return {}
        ready = _find_slice(self._first_rows, rows)
        return take_rows(self._exterior, ready.start + np.flatnonzero(~self._is_fragment[ready]))

    def set_exterior_labels(
        self, rows: range, first_rows: Indices, labels: Indices, fragment_labels: dict[int, int]
    ) -> None:
        """Record the final labels of the exterior clusters that start in ``rows``."""
        if self._exterior:
            ready = _find_slice(self._first_rows, rows)
            ids, is_fragment, final = (
                self._first_rows[ready],
                self._is_fragment[ready],
                self._exterior_labels[ready],
            )
            final[~is_fragment] = labels[first_rows.searchsorted(ids[~is_fragment])]
            final[is_fragment] = [fragment_labels.pop(first_row) for first_row in ids[is_fragment].tolist()]

    def set_interior_label(self, first_label: int) -> None:
        """Record the final label of the first interior cluster."""
        self._shift = first_label - self._start

    def pop_label_segments(self, rows: range) -> list[LabelSegment]:
        """Return the labels of the batch's hits in ``rows``."""
        mapping = LabelMapping(self._start, self._stop, self._shift, self._exterior_labels)
        scattered = take_rows(self._scattered, _find_slice(self._scattered["row"], rows))
        segments = (
            [LabelSegment(scattered["row"], scattered["label"], mapping)] if len(scattered["row"]) else []
        )
        if self.rows.start in rows:
            segments.append(LabelSegment(self.rows, self._labels, mapping))
            self._labels, self.interior = None, {}
        return segments if self._has_labels else []


class PixelMerger(Merger):
    """Merges fragments, applies the cuts and ``max_clusters`` to exterior clusters, and assigns labels."""

    def __init__(self, parameters: PixelParameters, charge_name: str, hold_result: HoldResult) -> None:
        super().__init__()
        self._parameters, self._charge_name, self._hold_result = parameters, charge_name, hold_result
        self._boundary_merger = BoundaryMerger(parameters)
        self._empty_table: Columns = {}
        self._closed: Columns = {}
        """Merged clusters that are complete and not yet output."""
        self._fragment_labels: dict[int, int] = {}
        """The label of each fragment whose cluster has been output, until its own first row is."""
        self._row_stops: list[tuple[int, int]] = []
        """A heap of the stop and start of the batches' contiguous rows. Each stop ends one output chunk."""
        self._waiting: list[tuple[int, Callable[[], BatchResult]]] = []
        self._active: list[tuple[float, _ActiveBatch]] = []
        self._event_counts: Counter[int] = Counter()
        self._output_row_count = self._output_cluster_count = self._next_link_hit_count = 0

    def add(self, result: BatchResult) -> None:
        self.counters.add(result.counters)
        if not self._empty_table:
            self._empty_table = create_empty_table(result.tables["clusters"])
        if result.counters.hits_in:
            layout = BatchLayout(**result.merge_state)
            self._boundary_merger.add(layout.fragments, layout.boundary_hits)
            start, stop = layout.ranges["rows"].tolist()
            first_row = min([start, *layout.scattered_hits["row"][:1].tolist()])
            heappush(self._waiting, (first_row, self._hold_result(result)))
            heappush(self._row_stops, (stop, start))

    def drain(self, frontier: Sequence[Boundary], complete_row_count: int) -> Iterator[OutputChunk]:
        # A time window may span many batches. Linking only after as many new hits as are carried is linear.
        if not frontier or self.counters.hits_in >= self._next_link_hit_count:
            try:
                closed = self._boundary_merger.close_fragments(frontier)
            except ChargeOverflowError:
                raise create_charge_overflow_error(self._charge_name) from None
            if get_row_count(closed):
                closed = finalize_fragments(
                    closed, [*self._empty_table, "first_row"], self._parameters.estimators
                )
                self._closed = concatenate_rows([self._closed, closed])
            self._next_link_hit_count = self.counters.hits_in + self._boundary_merger.boundary_hit_count
        final_row_count = min(complete_row_count, self._boundary_merger.first_open_row)
        while self._row_stops and self._row_stops[0][0] <= final_row_count:
            yield self._create_chunk(heappop(self._row_stops)[0])

    def drain_partial(self, complete_row_count: int) -> Iterator[OutputChunk]:
        next_start = self._row_stops[0][1] if self._row_stops else inf
        stop = int(min(complete_row_count, self._boundary_merger.first_open_row, next_start))
        if stop > self._output_row_count:
            yield self._create_chunk(stop)

    def finish(self) -> Iterator[OutputChunk]:
        yield from super().finish()
        yield self._create_chunk(self.counters.hits_in)
        self.counters.clusters = self._output_cluster_count
        if (capacity := self._parameters.max_clusters) is not None:
            exceeded = sorted(
                (event, 0, count) for event, count in self._event_counts.items() if count > capacity
            )
            columns = np.array(exceeded, object).reshape(-1, 3).T  # No integer type holds every event id.
            record_overflows(self.counters, "cluster", Overflows(*columns), capacity, by_sector=False)

    def _create_chunk(self, stop: int) -> OutputChunk:
        """Output the input rows up to ``stop``, which include the contiguous rows of at most one batch."""
        rows, self._output_row_count = range(self._output_row_count, stop), stop
        batches = [batch for row, batch in self._active if row < stop]
        while self._waiting and self._waiting[0][0] < stop:
            batches.append(_ActiveBatch(heappop(self._waiting)[1]()))
        main = next((batch for batch in batches if batch.rows.start in rows), None)
        interior, interior_row = (main.interior, main.interior_row) if main else (self._empty_table, stop)

        merged: Columns = {}
        if self._closed:
            is_ready = self._closed["first_row"] < stop
            merged, self._closed = take_rows(self._closed, is_ready), take_rows(self._closed, ~is_ready)
        exterior = concatenate_rows([merged, *(batch.get_complete_clusters(rows) for batch in batches)])
        tables, first_rows, labels, leading_count = [interior], NO_ROWS, NO_ROWS, 0
        if get_row_count(exterior):
            exterior = take_rows(exterior, exterior["first_row"].argsort(kind="stable"))
            first_rows, keep_mask = exterior.pop("first_row"), self._select_clusters(exterior)
            is_leading = first_rows < interior_row
            ranks = keep_mask.cumsum() - 1 + np.where(is_leading, 0, get_row_count(interior))
            labels = np.where(keep_mask, self._output_cluster_count + ranks, -1)
            if merged:
                merged_labels = labels[first_rows.searchsorted(merged["first_row"])]
                for first_row, label in zip(
                    merged["first_row"].tolist(), merged_labels.tolist(), strict=True
                ):
                    self._fragment_labels |= dict.fromkeys(
                        self._boundary_merger.pop_members(first_row), label
                    )
            leading_count = int(np.count_nonzero(keep_mask & is_leading))
            kept = exterior if keep_mask.all() else take_rows(exterior, keep_mask)
            tables = [
                take_rows(kept, slice(leading_count)),
                interior,
                take_rows(kept, slice(leading_count, None)),
            ]

        if main:
            main.set_interior_label(self._output_cluster_count + leading_count)
        self._output_cluster_count += sum(map(get_row_count, tables))
        segments = []
        for batch in batches:
            batch.set_exterior_labels(rows, first_rows, labels, self._fragment_labels)
            segments += batch.pop_label_segments(rows)
        self._active = [(row, batch) for row, batch in self._active if row >= stop]
        self._active += [(row, batch) for batch in batches if (row := batch.find_next_row(stop)) < inf]
        if (
            "shape" not in self._parameters.optional_columns and "seed_charge" in interior
        ):  # Only for its cut.
            tables = [{name: table[name] for name in table if name != "seed_charge"} for table in tables]
        return OutputChunk({"clusters": tables}, rows, segments)

    def _select_clusters(self, clusters: Columns) -> NDArray[np.bool_]:
        """Return which of the next exterior clusters pass the cuts and ``max_clusters``. Updates counters."""
        sizes, charges = clusters["size"], clusters["charge"]
        keep_mask, cuts = np.empty(len(sizes), np.bool_), self._parameters.cuts.for_charge(charges)
        seed_charges = clusters["seed_charge"] if cuts.min_seed_charge else ZEROS
        HOST.launch(
            mark_within_cuts, len(sizes), sizes, charges, seed_charges, clusters["module"], cuts, keep_mask
        )
        cut_count = int(sizes[~keep_mask].sum())
        if (capacity := self._parameters.max_clusters) is not None:
            keep_mask[keep_mask] = self._apply_capacity(clusters["event"][keep_mask], capacity)
        dropped_count = int(sizes[~keep_mask].sum())
        self.counters.hits_cut += cut_count
        self.counters.hits_overflow += dropped_count - cut_count
        self.counters.hits_clustered -= dropped_count
        return keep_mask

    def _apply_capacity(self, events: Indices, capacity: int) -> NDArray[np.bool_]:
        """Return which clusters fit the capacity that earlier chunks have left to their ``events``."""
        distinct, inverse, counts = np.unique(events, return_inverse=True, return_counts=True)
        used = np.array([min(self._event_counts[event], capacity) for event in distinct.tolist()])[inverse]
        self._event_counts.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
        fits = np.empty(len(events), np.bool_)
        for used_count in np.unique(used).tolist():
            subset = events[used == used_count]
            fits[used == used_count] = apply_capacity(
                HOST, len(subset), subset, np.int32(0), capacity - used_count
            )[0]
        return fits
