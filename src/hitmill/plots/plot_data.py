"""The input of the plots: a result's tables, and a repeatable scan over its hits."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import pyarrow as pa

from hitmill.arrays import to_arrow
from hitmill.plots.categories import Categories, encode_text_columns
from hitmill.plots.columns import (
    CHUNK_ROWS,
    ColumnRange,
    Columns,
    compute_range,
    count_rows,
    iterate_chunks,
    to_numpy,
)
from hitmill.readers import open_batches, retry_with_wider_types
from hitmill.readers.dataset import ColumnTypes
from hitmill.schemas.detectors import DetectorSpec
from hitmill.schemas.errors import InputError
from hitmill.schemas.images import PlotBins
from hitmill.schemas.settings import DETECTORS

BATCH_ROWS = 2**20

HitSource = Callable[[ColumnTypes, Categories], Iterable[Columns]]
"""Yields the hits in input order, in batches, with text ids encoded by the categories, which it extends."""


class Accumulator(Protocol):
    """A consumer of a scan."""

    def add_hits(self, hits: Columns) -> None:
        """Consume a non-empty chunk of hits. It has a ``cluster`` column if the result has labels."""


def read_file_hits(source: Any, options: Mapping[str, Any]) -> HitSource:
    """Return a hit source that reads ``source`` with the raw settings ``options`` on each scan."""
    return lambda types, categories: (
        batch.columns for batch in open_batches(source, options, BATCH_ROWS, types, categories=categories)
    )


def read_table_hits(table: pa.Table) -> HitSource:
    """Return a hit source for ``table``, whose columns have their standard names."""
    names = [name for name in table.column_names if name != "tof"]
    return lambda types, categories: iterate_chunks(encode_text_columns(table, categories), *names)


@dataclass
class PlotData:
    """The tables and hits of one result."""

    clusters: pa.Table
    labels: pa.Array | pa.ChunkedArray | None
    peaks: pa.Table | None
    hits: HitSource | None
    """None if the hits are unavailable. The plots that need them are then omitted."""
    hits_in: int
    progress: Callable[[float], None] = lambda fraction: None
    """Called with the completed fraction of the work."""
    categories: Categories = field(default_factory=dict)
    """The text ids. Those that occur only in hits without a cluster are added by the first scan."""
    bins: PlotBins = field(default_factory=PlotBins)
    """The bins that the user has set."""

    def __post_init__(self) -> None:
        self.clusters = encode_text_columns(self.clusters, self.categories)
        if self.peaks is not None:
            self.peaks = encode_text_columns(self.peaks, self.categories)
        for name in ("tof_bins", "tof_range"):
            if getattr(self.bins, name) and "tof" not in self.clusters.column_names:
                raise InputError(f"`{name}` needs the cluster column `tof`, which this result lacks.")
        if self.bins.super_resolution and "x" not in self.clusters.column_names:
            raise InputError("`super_resolution` needs a centroid map, which this detector lacks.")
        self._ranges: dict[str, ColumnRange | None] = {}

    @classmethod
    def from_result(cls, result: Any, hits: HitSource | None, bins: PlotBins | None = None) -> "PlotData":
        """Return the plot data of the ``hitmill.Result`` ``result``, which was computed from ``hits``."""
        labels = None if result.labels is None else to_arrow(result.labels)
        return cls(
            result.clusters, labels, result.peaks, hits, result.counters.hits_in, bins=bins or PlotBins()
        )

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings with which the result was computed."""
        settings: dict[str, Any] = json.loads(self.clusters.schema.metadata[b"hitmill"])
        return settings

    @property
    def spec(self) -> DetectorSpec:
        """The description of the result's detector."""
        return DETECTORS[self.settings["detector"]].spec

    def get_range(self, name: str) -> ColumnRange | None:
        """Return the cached range of the cluster column ``name``, or None if it is absent or empty."""
        if name not in self._ranges:
            self._ranges[name] = compute_range(self.clusters, name)
        return self._ranges[name]

    def has_several_values(self, name: str) -> bool:
        """Return whether the cluster column ``name`` has more than one distinct value."""
        values = self.get_range(name)
        return values is not None and values.minimum != values.maximum

    def scan_hits[T: Iterable[Accumulator]](self, create_accumulators: Callable[[], T], fraction: float) -> T:
        """Pass every hit to a new set of accumulators, and return them.

        Args:
            create_accumulators: Called again if a wider column type restarts the scan.
            fraction: The progress to report at the end of the scan.

        Raises:
            InputError: The hits cannot be read, or their number differs from ``hits_in``.
        """

        def scan_once(types: ColumnTypes) -> T:
            accumulators = create_accumulators()
            for hits in self._iterate_hits(types, fraction):
                for accumulator in accumulators:
                    accumulator.add_hits(hits)
            return accumulators

        return retry_with_wider_types(scan_once)

    def _iterate_hits(self, types: ColumnTypes, fraction: float) -> Iterator[Columns]:
        if self.hits is None:
            return
        row = 0
        for batch in self.hits(types, self.categories):
            for start in range(0, count_rows(batch), CHUNK_ROWS):
                hits = {name: values[start : start + CHUNK_ROWS] for name, values in batch.items()}
                first, row = row, row + count_rows(hits)
                if row > self.hits_in:
                    break
                if self.labels is not None:
                    hits["cluster"] = to_numpy(self.labels[first:row])
                yield hits
                self.progress(fraction * row / self.hits_in)
        if row != self.hits_in:
            raise InputError(
                f"The input no longer has the {self.hits_in:,} hits that were clustered. Cluster it again."
            )
