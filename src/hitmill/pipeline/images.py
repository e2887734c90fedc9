"""From hits to an image file, without keeping the clusters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hitmill.detectors.base import BatchResult, OutputChunk
from hitmill.images.accumulator import ImageAccumulator
from hitmill.images.files import Image, validate_image_output
from hitmill.kernels.targets.base import Target
from hitmill.pipeline.api import cluster_to_sink
from hitmill.pipeline.inputs import Progress
from hitmill.pipeline.sinks import Sink
from hitmill.pipeline.spill import SpillBuffer
from hitmill.result import Outcome
from hitmill.schemas.counters import Counters
from hitmill.schemas.images import ImageSettings, parse_image_settings
from hitmill.schemas.settings import TABLE_SETTINGS
from hitmill.writers import FilePath


@dataclass(kw_only=True)
class ImageOutcome(Outcome):
    """The counters and diagnostics of ``image_file``, and the image that it has written."""

    image: Image


class HistogramSink(Sink[ImageOutcome]):
    """Counts the clusters as they become final. Results that must wait go to ``spill_directory``."""

    with_labels = False

    def __init__(self, settings: ImageSettings, spill_directory: Path) -> None:
        self._settings, self._spill_buffer = settings, SpillBuffer(spill_directory)

    def __enter__(self) -> "HistogramSink":
        source = self.source
        cluster_settings, module_names = vars(source.settings), source.categories.get("module")
        self._accumulator = ImageAccumulator(self.target, self._settings, cluster_settings, module_names)
        self._spill_buffer.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._spill_buffer.__exit__(*exception)

    def hold_result(self, result: BatchResult) -> Callable[[], BatchResult]:
        return self._spill_buffer.hold_result(result)

    def write(self, chunk: OutputChunk) -> None:
        self.timer.start()
        for table in chunk.tables["clusters"]:
            self._accumulator.add_clusters(
                self._add_time_of_flight(table) if self._settings.tof_bins else table
            )
        self.timer.record_stage("image")

    def finish(self, counters: Counters) -> ImageOutcome:
        return ImageOutcome(**self._get_outcome_fields(counters), image=self._accumulator.finish())


def image_file(
    inputs: Any,
    output: FilePath,
    *,
    super_resolution: float = 1,
    tof_bins: Any = None,
    module: int | str | None = None,
    frame: tuple[int, int] | None = None,
    overwrite: bool = False,
    device: str | Target = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> ImageOutcome:
    """Cluster a run of any length, and write the counts of ``Result.image`` with their edges and spectrum.

    Besides the image, it needs the memory of ``cluster_file``.

    Args:
        inputs: A path, or a list of paths that make one run. A pipe or a table in memory is read whole.
        output: A TIFF stack (``.tiff``, ``.tif``), HDF5 (``.h5``, ``.hdf5``) or ``.npy``.
        super_resolution, tof_bins, module, frame: As for ``Result.image``.
        overwrite, device, threads, progress, settings: As for ``cluster_file``.

    Returns:
        The counters, warnings, device and stage times, and the ``image``.

    Raises:
        InputError: The hits, the settings or the output path are invalid, or the image is too large.
        DeviceError: The GPU is absent or has failed.
        HitmillError: The file cannot be written.
    """
    image_settings = parse_image_settings(
        {"super_resolution": super_resolution, "tof_bins": tof_bins, "module": module, "frame": frame}
    )
    sources = [inputs, *(settings[name] for name in TABLE_SETTINGS & settings.keys())]
    path = validate_image_output(output, sources, overwrite=overwrite)
    create_sink = partial(HistogramSink, image_settings, path.parent)
    outcome = cluster_to_sink(inputs, create_sink, settings, device, threads, progress, writes_tables=False)
    outcome.image.save(path, overwrite=overwrite)
    return outcome
