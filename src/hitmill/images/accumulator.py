"""Fills an image from cluster tables, in any batches."""

import json
from collections.abc import Callable, Mapping, Sequence
from math import ceil, floor
from typing import Any

import numpy as np
import pyarrow as pa

from hitmill.arrays import ColumnLocation, is_text, to_array
from hitmill.images.files import Image
from hitmill.kernels.imaging.histogram import COUNT, ImageGrid, count_clusters
from hitmill.kernels.language import Array
from hitmill.kernels.targets.base import Target
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.schemas.errors import InputError
from hitmill.schemas.images import MAX_CELLS, ImageSettings
from hitmill.schemas.settings import DETECTORS

CHUNK_ROWS = 2**20


class ImageAccumulator:
    """The histogram of the clusters so far, on ``target``. Calls must not overlap.

    Args:
        target: An active target.
        settings: The bins.
        cluster_settings: The settings of the clustering, which say what the sensor is.
        module_names: The text of each module code, if the ids are text. It may grow between calls.
        max_cells: The limit on the size of the image.

    Raises:
        InputError: The image of the sensor has more than ``max_cells`` cells.
    """

    def __init__(
        self,
        target: Target,
        settings: ImageSettings,
        cluster_settings: Mapping[str, Any],
        module_names: Sequence[str] | None = None,
        max_cells: int = MAX_CELLS,
    ) -> None:
        self._target, self._settings, self._cluster_settings = target, settings, cluster_settings
        self._module_names, self._max_cells = module_names, max_cells
        self._edges = target.upload(np.array(settings.tof_bins or (-np.inf, np.inf), np.float64))
        self._counts = target.xp.zeros((len(self._edges) - 1, 0, 0), COUNT)
        self._extent = [1, 1]
        """The width and height in pixels that hold all centroids so far."""
        self._modules: set[int] = set()
        self._cluster_count = 0
        self._grow_image()

    def add_clusters(self, clusters: Mapping[str, Array]) -> None:
        """Count ``clusters``, a table on the host or on the target. This synchronises the device.

        Raises:
            InputError: A column is missing, the clusters lie in several modules, or the image is too large.
        """
        target, settings = self._target, self._settings
        if not {"module", "x", "y"} <= clusters.keys():
            raise InputError(f"detector={self._cluster_settings['detector']!r} has no pixels, so no image.")
        if settings.tof_bins and "tof" not in clusters:
            raise InputError(
                "`tof_bins` needs the cluster column `tof`, from a raw run with TDC edges or from a hit "
                "column `tof` with a `time_window`."
            )
        if not len(clusters["x"]):
            return
        rows = self._select_rows(clusters["module"])
        x, y = (target.upload(clusters[name][rows]) for name in "xy")
        if not len(x):
            return
        tof = target.upload(clusters["tof"][rows]) if settings.tof_bins else target.zeros(len(x), np.float64)
        if settings.frame is None:
            maxima = (floor(maximum + 0.5) + 1 for _, maximum in target.compute_min_max([x, y]))
            self._extent = list(map(max, self._extent, maxima))
            self._grow_image()
        _, height, width = self._counts.shape
        grid = ImageGrid(float(settings.super_resolution), width, height, self._edges, len(self._edges))
        count_clusters(target, x, y, tof, grid, self._counts.reshape(-1))
        target.synchronize()
        self._cluster_count += len(x)

    def finish(self) -> Image:
        """Return the image, on the host.

        Raises:
            InputError: No module has the requested name, or a count does not fit its type.
        """
        settings, names = self._settings, self._module_names
        if names is not None and settings.module is not None and str(settings.module) not in names:
            raise InputError(f"module={settings.module!r:.60} does not occur; found {list(names)!r:.200}.")
        counts = self._counts.get() if hasattr(self._counts, "get") else self._counts
        can_overflow = self._cluster_count > np.iinfo(COUNT).max
        if can_overflow and counts.min() < 0:
            raise InputError("A cell has more than 2^31 clusters. Use finer bins, or split the run.")
        # A sum in COUNT needs no conversion, and takes less than half the time.
        spectrum = counts.sum((1, 2), np.int64 if can_overflow else COUNT).astype(np.int64)
        edges = None if settings.tof_bins is None else np.array(settings.tof_bins)
        outside_count = self._cluster_count - int(spectrum.sum())
        counts = counts[0] if edges is None else counts
        return Image(counts, edges, spectrum, outside_count, settings.super_resolution)

    def _select_rows(self, modules: Array) -> Any:
        """Return the rows of the requested module, as a slice or a mask."""
        requested, names = self._settings.module, self._module_names
        if requested is None:
            self._modules |= {int(modules.min()), int(modules.max())}
            if len(self._modules) > 1:
                first, second = (names[code] if names else code for code in sorted(self._modules)[:2])
                raise InputError(
                    f"The clusters lie in several modules, such as {first!r:.60} and {second!r:.60}. "
                    "Select one with `module`."
                )
            return slice(None)
        if names is not None:
            return modules == names.index(str(requested)) if str(requested) in names else slice(0)
        try:
            module = int(requested)
        except ValueError:
            raise InputError(f"`module` must be an integer for this input, got {requested!r:.60}.") from None
        limits = np.iinfo(modules.dtype)
        return modules == modules.dtype.type(module) if limits.min <= module <= limits.max else slice(0)

    def _grow_image(self) -> None:
        frame = self._settings.frame or _get_frame(self._cluster_settings, self._extent)
        width, height = (ceil(side * self._settings.super_resolution) for side in frame)
        bin_count, old_height, old_width = self._counts.shape
        if (height, width) == (old_height, old_width):
            return
        if bin_count * height * width > self._max_cells:
            raise InputError(
                f"An image of {bin_count:,} x {height:,} x {width:,} cells (tof, y, x) exceeds the limit of "
                f"{self._max_cells:,} cells. Reduce `tof_bins`, `super_resolution` or `frame`."
            )
        counts = self._target.xp.zeros((bin_count, height, width), COUNT)
        if self._cluster_count:
            counts[:, :old_height, :old_width] = self._counts
        self._target.synchronize()  # The next call may use another stream.
        self._counts = counts


def _get_frame(cluster_settings: Mapping[str, Any], extent: list[int]) -> list[int]:
    """Return the width and height of the sensor, or ``extent`` where that is unknown or larger."""
    spec = DETECTORS[cluster_settings["detector"]].spec
    sides = [(spec.sensor_shape or {}).get(name, 1) for name in "xy"]
    if spec.map_sizes:
        chip_side, quad_side = spec.map_sizes
        is_quad = cluster_settings.get("layout") == "quad" or max(extent) > chip_side
        sides = [quad_side + cluster_settings.get("chip_gap", 0) if is_quad else chip_side] * 2
    return list(map(max, sides, extent))


def compute_table_image(
    clusters: pa.Table,
    settings: ImageSettings,
    max_cells: int = MAX_CELLS,
    progress: Callable[[float], None] | None = None,
) -> Image:
    """Return the image of a cluster table of hitmill, computed on the CPU.

    Raises:
        InputError: As for ``ImageAccumulator``.
    """
    names = [name for name in ("module", "x", "y", "tof") if name in clusters.column_names]
    cluster_settings, module_names = json.loads(clusters.schema.metadata[b"hitmill"]), None
    clusters = clusters.select(names)
    if "module" in names and is_text(clusters["module"].type):
        modules = clusters["module"].combine_chunks().dictionary_encode()
        clusters, module_names = clusters.set_column(0, "module", modules.indices), modules.dictionary
    accumulator = ImageAccumulator(
        CpuTarget(threads=1), settings, cluster_settings, module_names and module_names.to_pylist(), max_cells
    )
    accumulator.add_clusters(dict.fromkeys(names, ()))  # A table without rows may have no batch.
    row_count = 0
    for batch in clusters.to_batches(CHUNK_ROWS):
        accumulator.add_clusters({n: to_array(batch[n], "number", ColumnLocation(n)) for n in names})
        row_count += len(batch)
        if progress:
            progress(row_count / max(len(clusters), 1))
    return accumulator.finish()
