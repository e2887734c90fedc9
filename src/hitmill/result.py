"""The result types of the library and the client, and the construction of their Arrow tables."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from hitmill.arrays import ARROW_TYPES, to_arrow
from hitmill.grouped_sums import sum_by_key
from hitmill.schemas.counters import Counters
from hitmill.schemas.errors import InputError
from hitmill.schemas.settings import cache_per_settings

if TYPE_CHECKING:
    from hitmill.plots.report import Report

CORRECTION_SETTINGS = ("mask", "calibration", "gain_map", "geometry")
"""Table settings, which are too large for the metadata. It lists the names of those that were applied."""

_wrap_buffers, _create_table = pa.Array.from_buffers, pa.Table.from_arrays


def wrap_column(column: Any) -> Any:
    """Return an array as an Arrow column, without a copy if it is numeric and on the host."""
    if getattr(column, "dtype", None) == np.bool_:  # ``pa.array`` would import pandas.
        return to_arrow(column.view(np.uint8)).cast(pa.bool_())
    return to_arrow(column)


def create_result_table(columns: Mapping[str, Any], settings: BaseModel) -> pa.Table:
    """Return ``columns`` as an Arrow table, with ``settings`` in its metadata."""
    arrays, key = [], [*_format_metadata(settings), *columns]
    for column in columns.values():
        arrow_type = ARROW_TYPES.get(column.dtype) if type(column) is np.ndarray else None
        if arrow_type is not None and column.flags.c_contiguous:
            # The checks of ``to_arrow`` would add a tenth to a call on 100 hits.
            arrays.append(_wrap_buffers(arrow_type, len(column), (None, pa.py_buffer(column)), 0))
            key.append(column.dtype)
        else:
            arrays.append(wrap_column(column))
            key.append(arrays[-1].type)
    return _create_table(arrays, None, _create_schema(*key))


@cache_per_settings
def _format_metadata(settings: BaseModel) -> tuple[Any, ...]:
    applied = tuple(name for name in CORRECTION_SETTINGS if vars(settings).get(name) is not None)
    return settings.model_dump_json(), applied


@lru_cache(32)
def _create_schema(settings_json: str, applied: tuple[str, ...], *names_and_types: Any) -> pa.Schema:
    names, types = names_and_types[: len(names_and_types) // 2], names_and_types[len(names_and_types) // 2 :]
    arrow_types = [ARROW_TYPES[t] if isinstance(t, np.dtype) else t for t in types]
    metadata = {"hitmill": settings_json} | ({"hitmill_applied": json.dumps(applied)} if applied else {})
    return pa.schema(zip(names, arrow_types, strict=True), metadata)


class DeviceTable(dict[str, Any]):
    """An output table on a GPU: one CuPy array for each column name."""

    def __init__(self, columns: Mapping[str, Any], settings: BaseModel) -> None:
        super().__init__(columns)
        self._settings = settings

    def to_arrow(self) -> pa.Table:
        """Copy the table to the host, as ``output="host"`` would return it."""
        return create_result_table(self, self._settings)


@dataclass(kw_only=True)
class Outcome:
    """The counters and diagnostics of a call."""

    counters: Counters
    device: str = "cpu"
    """The device that did the work: ``cpu``, or ``gpu:N`` and the card's name."""
    stages_s: dict[str, float] = field(default_factory=dict)
    """Seconds spent in each stage."""
    columns: dict[str, str] = field(default_factory=dict)
    """For each standard column that was used, its name in the input."""
    unused_columns: list[str] = field(default_factory=list)
    """The input's columns that had no effect on the result."""
    warnings: list[str] = field(default_factory=list)
    """Facts about the data that the user should know, such as a camera's lost-data markers."""

    @property
    def complete(self) -> bool:
        """False if a capacity setting dropped a peak or a cluster."""
        return self.counters.complete


@dataclass(kw_only=True)
class Result(Outcome):
    """The clusters of a set of hits."""

    clusters: pa.Table
    """One row per cluster. The schema's metadata holds the settings as JSON, under ``hitmill``.

    With ``output="device"`` this and ``peaks`` are a ``DeviceTable``, and ``labels`` is a CuPy array.
    """
    labels: NDArray[np.signedinteger[Any]] | None
    """For each input hit, its row in ``clusters`` or -1. None for the TPC, and with ``labels=False``."""
    peaks: pa.Table | None = None
    """The TPC's peaks, with ``peaks=True``."""
    load_hits: Callable[[], pa.Table] = field(repr=False, compare=False)
    """Returns the input hits under their standard names, for ``modules`` and ``plot``."""

    def to_host(self) -> "Result":
        """Return a result of ``output="device"`` as a copy on the host, and any other result as it is."""
        if not isinstance(self.clusters, DeviceTable):
            return self
        labels = None if self.labels is None else self.labels.get()  # type: ignore[attr-defined]
        peaks = None if self.peaks is None else self.peaks.to_arrow()
        return replace(self, clusters=self.clusters.to_arrow(), labels=labels, peaks=peaks)

    @cached_property
    def modules(self) -> pa.Table:
        """The number of hits and of clusters in each event and module (sector for the TPC).

        The input is not copied, and is read again here, so it must not have changed since the call.

        Raises:
            InputError: The input no longer agrees with the clusters.
        """
        if (host_result := self.to_host()) is not self:
            return host_result.modules
        keys = ["event", "sector" if "sector" in self.clusters.column_names else "module"]
        hits = self.load_hits()
        for key in set(keys) - set(hits.column_names):
            hits = hits.append_column(key, pa.repeat(pa.scalar(0, self.clusters[key].type), len(hits)))

        hit_counts = sum_by_key(hits.select(keys), {"hits": None})
        cluster_counts = sum_by_key(self.clusters.select(keys), {"clusters": None})
        both = pa.concat_tables(
            [hit_counts.select(keys), cluster_counts.select(keys)], promote_options="permissive"
        )
        hit_sums, cluster_sums = np.zeros((2, len(both)), np.int64)
        hit_sums[: len(hit_counts)] = hit_counts["hits"].to_numpy()
        cluster_sums[len(hit_counts) :] = cluster_counts["clusters"].to_numpy()
        counts = sum_by_key(both, {"hits": hit_sums, "clusters": cluster_sums})
        if len(counts) != len(hit_counts) or not self._matches_hits(hits, keys):
            raise InputError(
                "The input has changed since it was clustered. Read `modules` before changing it, "
                "or cluster a copy."
            )
        return counts

    def _matches_hits(self, hits: pa.Table, keys: list[str]) -> bool:
        """Return whether the hit count is unchanged, and each hit has its cluster's values of ``keys``."""
        if len(hits) != self.counters.hits_in:
            return False
        if self.labels is None:
            return True
        is_dropped = self.labels < 0
        return not len(self.clusters) or all(
            ((hits[key].to_numpy() == self.clusters[key].to_numpy().take(self.labels)) | is_dropped).all()
            for key in keys
        )

    def image(
        self,
        super_resolution: float = 1,
        tof_bins: Any = None,
        module: int | str | None = None,
        frame: tuple[int, int] | None = None,
    ) -> NDArray[np.int32]:
        """Return the number of clusters in each cell, indexed ``[y, x]``, or ``[tof, y, x]`` with bins.

        Args:
            super_resolution: Cells per pixel. A centroid is in cell ``floor((x + 0.5) * super_resolution)``.
            tof_bins: The edges, or ``(count, (start, stop))``, or ``(count, (start, stop), "log")``. A bin
                includes its lower edge and excludes its upper edge.
            module: The module to show. Required if the clusters lie in several.
            frame: The width and height in pixels, from pixel 0. By default the sensor, or else the smallest
                frame that holds the clusters.

        Raises:
            InputError: An argument is invalid, the clusters lack a column, or there are over 10^9 cells.

        Example:
            >>> import hitmill
            >>> hitmill.cluster({"x": [0, 2, 2], "y": [0, 0, 1]}).image().tolist()
            [[1, 0, 0], [0, 0, 1]]
        """
        from hitmill.schemas.images import parse_image_settings

        settings = parse_image_settings(
            {"super_resolution": super_resolution, "tof_bins": tof_bins, "module": module, "frame": frame}
        )
        # Loaded by name, because the client imports this module and must not import kernels.
        compute_table_image = resolve_name("hitmill.images.accumulator:compute_table_image")
        counts: NDArray[np.int32] = compute_table_image(self.to_host().clusters, settings).counts
        return counts

    def plot(
        self,
        *,
        super_resolution: float | None = None,
        tof_bins: Any = None,
        tof_range: tuple[float, float] | None = None,
        **position: float | str,
    ) -> "Report":
        """Return the dashboard's plots. A notebook shows them; ``save(path)`` writes them as one HTML file.

        As for ``modules``, the input must not have changed since the call.

        Args:
            super_resolution: Bins per pixel in the centroid map.
            tof_bins: The bins of the time-of-flight plot, in any form that ``image`` takes.
            tof_range: The centroid map shows only the clusters with ``start <= tof < stop``.
            position: Where the event display starts: ``event``, ``module``, ``sector``, ``row`` or ``time``.

        Raises:
            InputError: No hit is at that position, or the bins are invalid.
        """
        from hitmill.plots.report import create_report

        bins = {"super_resolution": super_resolution, "tof_bins": tof_bins, "tof_range": tof_range}
        return create_report(self.to_host(), position, bins)


@dataclass(kw_only=True)
class Tracks(Outcome):
    """The tracks of a set of segments. ``hits_in`` counts the segments and ``clusters`` the tracks."""

    tracks: pa.Table
    """One row per segment, in input order."""
