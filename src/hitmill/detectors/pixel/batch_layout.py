"""Extracts from a clustered batch what the merger needs. Only the few hits concerned leave the device."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hitmill.detectors.batch import NO_ROWS, HitBatch
from hitmill.detectors.columns import Columns, find_first_occurrences, find_longest_gap, take_rows
from hitmill.detectors.pixel.boundary_merge import LINK_COLUMNS
from hitmill.detectors.pixel.fragments import create_fragments
from hitmill.detectors.pixel.preprocessing import PreprocessedHits
from hitmill.kernels.language import Array
from hitmill.kernels.pixel.reductions import Estimators
from hitmill.kernels.primitives.nonzero import find_nonzero
from hitmill.kernels.targets.base import INDEX, Target

FRAGMENT_COLUMNS = ("x", "y", "charge")
TIME_COLUMNS = ("time", "tof", "corrected_time")


class BatchLayout(NamedTuple):
    """The position of a batch's hits and clusters in the whole result: its ``merge_state``.

    Clusters are in order of their first input row. The *interior* clusters are complete and consecutive, and
    no cluster of another batch lies between them, so they move as one block. The others are *exterior*.
    """

    ranges: Columns
    """The start and stop of the contiguous input ``rows``, and of the ``interior`` clusters."""
    scattered_hits: Columns
    """The ``row`` and ``label`` of each hit outside the contiguous rows."""
    exterior: Columns
    """The exterior clusters, each with its ``first_row``."""
    fragments: Columns
    """The exterior clusters that have a hit near a boundary."""
    boundary_hits: Columns
    """Those hits, each with the first row of its ``fragment``."""

    @property
    def row_stop(self) -> int:
        """The input row after the batch's last hit."""
        return max([int(self.ranges["rows"][1]), *(self.scattered_hits["row"][-1:] + 1).tolist()])


class LayoutBuilder:
    """Describes a clustered batch to the merger. It reads no scalar from a GPU.

    The constructor starts its downloads, so that they share the synchronisation of the cluster table's.

    Args:
        batch: The batch.
        target: The target that holds the arrays.
        preprocessed: The hits that were clustered.
        labels: The label of each of these hits.
        batch_labels: The label of each hit of ``batch``.
        boundary_indices: The indices in ``preprocessed`` of the hits near a boundary.
    """

    def __init__(
        self,
        batch: HitBatch,
        target: Target,
        preprocessed: PreprocessedHits,
        labels: Array,
        batch_labels: Array,
        boundary_indices: Array,
    ) -> None:
        self._rows, self._target, self._preprocessed, self._labels = batch.rows, target, preprocessed, labels
        inside = batch.rows.contiguous_indices
        self._scattered_labels = np.empty(0, INDEX)
        if len(batch.rows.scattered):
            scattered_labels = np.concatenate([batch_labels[: inside.start], batch_labels[inside.stop :]])
            self._scattered_labels = target.start_download(scattered_labels)
        self._last_label = None
        """The largest label up to the end of the contiguous rows, if other rows follow them."""
        if inside.stop < len(batch_labels):
            self._last_label = target.start_download(batch_labels[: inside.stop].max().reshape(1))
        self._boundary_hits = {"label": np.empty(0, INDEX)}
        if len(boundary_indices):
            names = [name for name in LINK_COLUMNS if name in batch.columns]
            self._boundary_hits = self._start_download(boundary_indices, names)

    def build(self, clusters: Columns, has_interior: bool, estimators: Estimators) -> BatchLayout:
        """Return the layout. The target must have been synchronised since the constructor.

        Args:
            clusters: The cluster table, on the host or on the target.
            has_interior: False if the merger must see every cluster.
            estimators: Those of ``clusters``.
        """
        rows = self._rows
        interior = self._find_interior(len(clusters["size"])) if has_interior else range(0)
        boundary_hits = take_rows(self._boundary_hits, self._boundary_hits["label"] >= 0)
        boundary_labels = boundary_hits.pop("label")
        exterior: Columns = {"first_row": NO_ROWS}
        fragments: Columns = {}
        if len(interior) < len(clusters["size"]):
            exterior, hits = self._download_exterior(clusters, interior, len(boundary_labels) > 0)
        if len(boundary_labels):
            labels = hits.pop("label")
            fragment_labels, fragment_indices = np.unique(boundary_labels, return_inverse=True)
            member_indices = fragment_labels.searchsorted(
                labels
            )  # ``np.isin`` would fill a table of all labels.
            is_member = fragment_labels.take(member_indices, mode="clip") == labels
            skipped_counts = np.where(fragment_labels < interior.start, 0, len(interior))
            fragments = create_fragments(
                take_rows(exterior, fragment_labels - skipped_counts),
                take_rows(hits, is_member),
                member_indices[is_member],
                estimators,
            )
            boundary_hits["fragment"] = fragments["first_row"][fragment_indices]
        bounds = np.array(
            [[rows.contiguous.start, rows.contiguous.stop], [interior.start, interior.stop]], np.int64
        )
        return BatchLayout(
            {"rows": bounds[0], "interior": bounds[1]},
            {"row": rows.scattered, "label": self._scattered_labels},
            exterior,
            fragments,
            boundary_hits if fragments else {},
        )

    def _start_download(self, indices: Array, names: Iterable[str]) -> Columns:
        """Start to download the ``label`` and the columns ``names`` of the hits at ``indices``."""
        columns = {"label": self._labels} | {name: getattr(self._preprocessed.hits, name) for name in names}
        return {
            name: np.full(len(indices), column)
            if np.isscalar(column)
            else self._target.start_download(column[indices])
            for name, column in columns.items()
        }

    def _find_interior(self, cluster_count: int) -> range:
        """Return the longest run of clusters that start in the contiguous rows and are no fragments."""
        start = int(self._scattered_labels[: self._rows.offset].max(initial=-1)) + 1
        stop = cluster_count if self._last_label is None else int(self._last_label[0]) + 1
        labels = self._boundary_hits["label"]
        return find_longest_gap(np.sort(labels), start, stop) if len(labels) else range(start, stop)

    def _download_exterior(
        self, clusters: Columns, interior: range, with_columns: bool
    ) -> tuple[Columns, Columns]:
        """Return the exterior clusters, and their hits: the labels, and optionally the reduced columns."""
        target, preprocessed = self._target, self._preprocessed
        exterior = {
            name: np.concatenate([column[: interior.start], column[interior.stop :]])
            for name, column in clusters.items()
        }
        if not isinstance(exterior["size"], np.ndarray):
            exterior = target.download_columns(exterior)
        indices = _find_exterior_hits(target, self._labels, interior, int(exterior["size"].sum()))
        times = [name for name in TIME_COLUMNS if not np.isscalar(getattr(preprocessed.hits, name))]
        hits = self._start_download(indices, [*FRAGMENT_COLUMNS, *times] if with_columns else [])
        batch_indices = target.download(preprocessed.get_batch_indices(indices))
        first_indices = batch_indices[find_first_occurrences(hits["label"])]
        return exterior | {"first_row": self._rows.get_input_rows(first_indices)}, hits


def _find_exterior_hits(target: Target, labels: Array, interior: range, hit_count: int) -> Array:
    """Return the indices of the ``hit_count`` hits of the exterior clusters."""

    def mark_exterior(subset: Array) -> Array:
        """As an unsigned integer, the label -1 is not below the interior."""
        return (subset.view(np.uint32) < interior.start) | (subset >= interior.stop)

    if not target.on_gpu:  # They usually lie at both ends.
        low, high = len(labels) // 32, len(labels) - len(labels) // 32
        head, tail = np.flatnonzero(mark_exterior(labels[:low])), np.flatnonzero(mark_exterior(labels[high:]))
        if len(head) + len(tail) == hit_count:
            return np.concatenate([head, high + tail])
    return find_nonzero(target, mark_exterior(labels), hit_count)
