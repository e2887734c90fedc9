"""One large input on several workers: plan its parts, run each anywhere, and join their results.

A part is one batch, or consecutive slices of a mapped input. The steps exchange JSON text and Arrow tables,
which can be stored as they are.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, chain, groupby
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from hitmill.detectors.base import BatchResult, Detector
from hitmill.detectors.batch import Boundary, HitBatch, RowChunk
from hitmill.detectors.columns import take_rows
from hitmill.detectors.registry import create_detector
from hitmill.devices.selection import activate_target, open_target
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import Target
from hitmill.pipeline import limits
from hitmill.pipeline.executor import cluster_with_splitting, merge_results
from hitmill.pipeline.geometry import load_geometry
from hitmill.pipeline.inputs import Progress
from hitmill.pipeline.mapped_input import (
    cluster_batches,
    open_batch_target,
    slice_mapped_hits,
    track_progress,
)
from hitmill.pipeline.partitioning import Partition, partition_by_value, split_into_blocks
from hitmill.pipeline.serialization import decode_data, decode_results, encode_data, encode_results
from hitmill.pipeline.sinks import MemorySink, OpenWriters, Sink, WriterSink
from hitmill.readers import ColumnsWidenedError, Hits, open_batches, open_hits
from hitmill.readers.files import open_files
from hitmill.result import Outcome, Result
from hitmill.schemas.errors import HitmillError
from hitmill.schemas.reading import get_table_settings
from hitmill.schemas.settings import parse_settings


class Plan(NamedTuple):
    """The parts of a job. With only one, ``cluster`` is faster."""

    parts: list[str]
    """The rows, boundaries and expected value ranges of each part's batches, as JSON."""
    decoded: list[pa.Table] | None
    """The hits of each part. None if the parts read the input in place."""


def plan_parts(
    count: int, *, hits: Any, in_place: bool = True, progress: Progress | None = None, **settings: Any
) -> Plan:
    """Partition an input at the values of its detector's partition keys.

    Args:
        count: The approximate number of parts.
        hits: Any input of ``cluster``.
        in_place: Whether every part can map the stored bytes. This is used for a single Arrow file.
        progress: Called once the input has been read.
        settings: ``detector`` and that detector's settings.

    Raises:
        InputError: The hits or the settings are invalid.
    """
    files = open_files(hits, settings.get("format")) if in_place else None
    in_place = files is not None and len(files) == 1 and files[0].format.is_zero_copy
    if in_place:
        try:
            source, blocks = _map_blocks(hits, settings, 0, None)
            in_place = not (source.categories or source.warnings)  # A part would see only some of these.
        except ColumnsWidenedError:  # The numbers are stored as text.
            in_place = False
    if not in_place:
        source = open_hits(hits, settings)
        blocks = split_into_blocks(source, limits.PLANNING_BLOCK_ROWS)
    if progress:
        progress(0.9)
    partitions = partition_by_value(blocks, create_detector(source), count, threads=1)
    decoded = (
        None if in_place else [_encode_batch(partition.create_batch(source)) for partition in partitions]
    )
    return Plan([json.dumps([(partition, None)]) for partition in partitions], decoded)


def plan_slices(count: int, source: Hits, batch_rows: int) -> Plan:
    """Group the slices of ``source``, a result of ``map_hits``, into at most ``count`` parts.

    This reads only a sample of the hits, so ``run_part`` can raise ``UnexpectedRangeError``.

    Returns:
        The plan. It has no parts if the sample is not sorted, or if every part would repeat the checks of
        unused columns on the whole input.
    """
    batches = [] if source.unused_columns else slice_mapped_hits(source, batch_rows)
    stops = accumulate(batch.hit_count for batch in batches)
    entries = [
        (Partition(list(batch.boundaries), stop - batch.hit_count, stop, stop), batch.expected_ranges)
        for batch, stop in zip(batches, stops, strict=True)
    ]
    groups = groupby(entries, lambda entry: (entry[0].start + entry[0].stop) * count // (2 * len(source)))
    return Plan([json.dumps(list(group)) for _, group in groups], None)


def run_part(
    part: str,
    decoded: pa.Table | None,
    *,
    hits: Any = None,
    labels: bool = True,
    device: str | Target = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
    final_sink: Sink[Outcome] | None = None,
    **settings: Any,
) -> pa.Table | Outcome:
    """Cluster one part of a ``Plan``.

    Args:
        part: An entry of ``Plan.parts``.
        decoded: The matching entry of ``Plan.decoded``, or None.
        hits: The input of ``plan_parts``. It is read only if ``decoded`` is None.
        final_sink: Receives the part's output if that is already final, as it is for the TPC. The output of
            the whole input is then the concatenation of the parts' outputs, and needs no ``join_parts``.
        labels, device, threads, progress, settings: As for ``cluster``.

    Returns:
        The outcome of ``final_sink`` if that was used, and otherwise the part's result for ``join_parts``.

    Raises:
        InputError: The hits or the settings are invalid.
        DeviceError: The GPU is absent or has failed.
        UnexpectedRangeError: The part is from ``plan_slices``, and the rows are not sorted.
    """
    timer = StageTimer()
    batches = _load_batches(part, decoded, hits, settings)
    source, detector = batches[0].source, create_detector(batches[0].source)
    # The overflows of text ids are sorted by the ids' codes, which the outcome of a sink no longer has.
    if final_sink and type(detector).create_merger is Detector.create_merger and not source.categories:
        return cluster_batches(batches, final_sink, device, threads, progress)
    target = open_batch_target(batches, device, threads)
    timer.record_stage("read")
    load_geometry(source)  # The join has no settings tables, so each part carries it.
    with activate_target(target):
        results = [
            result
            for batch in track_progress(batches, progress)
            for result in cluster_with_splitting(batch, detector, target, timer, labels)
        ]
        context = {
            "boundaries": batches[-1].boundaries,
            "complete_row_count": batches[-1].complete_row_count,
            "source": _describe_source(source),
            "settings": source.settings.model_dump(mode="json"),
            "tables": [
                n for n in get_table_settings(type(source.settings)) if vars(source.settings)[n] is not None
            ],
            "device": target.name,
            "stages_s": timer.stages_s,
        }
        return encode_results(results, context)


def join_parts(results: Iterable[pa.Table], threads: int | None = None) -> Result:
    """Return the result of the whole input. This needs neither the input nor a GPU.

    Args:
        results: The result of ``run_part`` for every part, in the order of the plan.
        threads: The number of CPU threads. By default, one for each core.

    Raises:
        HitmillError: Another release created a part.
    """
    return _join_into(results, MemorySink(with_labels=True, load_hits=_raise_no_hits), threads)


def join_parts_to_writers(
    results: Iterable[pa.Table],
    open_writers: OpenWriters,
    *,
    spill_directory: Path,
    labels: bool = True,
    label_dtype: DTypeLike = np.int64,
) -> Outcome:
    """Like ``join_parts``, but take one part at a time and write the output as ``cluster_to_writers`` does.

    ``labels`` must be false if it was for ``run_part``.
    """
    return _join_into(results, WriterSink(open_writers, spill_directory, labels, label_dtype), 1)


def _join_into[ResultT: Outcome](
    tables: Iterable[pa.Table], sink: Sink[ResultT], threads: int | None
) -> ResultT:
    parts = map(decode_results, tables)
    first_results, context = next(parts)
    source = Hits(parse_settings(context["settings"]), **context["source"])
    if source.geometry is not None:
        source.settings = source.settings.model_copy(update={"geometry": True})
    detector = create_detector(source)
    # The output's metadata only lists which table settings were given, so a marker stands for each.
    source.settings = source.settings.model_copy(update=dict.fromkeys(context["tables"], True))
    stages_s: Counter[str] = Counter()

    def iterate_batches() -> Iterator[tuple[list[BatchResult], HitBatch]]:
        for results, part_context in chain([(first_results, context)], parts):
            stages_s.update(part_context["stages_s"])
            boundaries = [Boundary(*side) for side in part_context["boundaries"]]
            yield results, HitBatch(source, [], boundaries, part_context["complete_row_count"])

    with sink.open(source, open_target("cpu", threads), StageTimer()):
        outcome = merge_results(iterate_batches(), detector, sink)
    stages_s.update(outcome.stages_s)
    outcome.device, outcome.stages_s = context["device"], dict(stages_s)
    return outcome


def _raise_no_hits() -> NoReturn:
    raise HitmillError("A result that was joined from parts does not hold its hits.")


def _load_batches(
    part: str, decoded: pa.Table | None, hits: Any, raw_settings: Mapping[str, Any]
) -> list[HitBatch]:
    entries = json.loads(part)
    partitions = [Partition([Boundary(*side) for side in sides], *rows) for (sides, *rows), _ in entries]
    if decoded is not None:
        return [_decode_batch(decoded, raw_settings, partitions[0])]
    if entries[0][1] is None:
        return [partitions[0].create_batch(*_map_blocks(hits, raw_settings, *partitions[0][1:3]))]
    whole = RowChunk.from_hits(source := open_hits(hits, raw_settings))
    return [
        HitBatch(source, [whole.slice(start, stop)], boundaries, complete_row_count, expected_ranges)
        for (boundaries, start, stop, complete_row_count), (_, expected_ranges) in zip(
            partitions, entries, strict=True
        )
    ]


def _map_blocks(
    hits: Any, raw_settings: Mapping[str, Any], start: int, stop: int | None
) -> tuple[Hits, list[RowChunk]]:
    """Return a block as the source, and views of the blocks that hold the rows from ``start`` to ``stop``."""
    blocks = []
    for source in open_batches(hits, raw_settings, limits.PLANNING_BLOCK_ROWS, join_blocks=False):
        end = source.first_row + len(source)
        if end > start and len(source):
            blocks.append(RowChunk.from_hits(source))
        if stop is not None and end >= stop:
            break
    return source, blocks


def _describe_source(source: Hits) -> dict[str, Any]:
    """Return the fields of ``source`` that hold for the whole input, with empty columns."""
    fields = ["names", "unused_columns", "warnings", "categories", "layout", "geometry"]
    fields += ["triggers", "trigger_events"]
    return {name: getattr(source, name) for name in fields} | {"columns": take_rows(source.columns, slice(0))}


def _encode_batch(batch: HitBatch) -> pa.Table:
    """The chunks stay separate, so that the worker of each part concatenates them."""
    return encode_data([batch.source.settings.detector, _describe_source(batch.source), batch.chunks])


def _decode_batch(table: pa.Table, raw_settings: Mapping[str, Any], partition: Partition) -> HitBatch:
    detector_name, fields, chunks = decode_data(table)
    source = Hits(parse_settings(raw_settings, detector_name), **fields)
    rows = [RowChunk(*chunk) for chunk in chunks]
    return HitBatch(source, rows, partition.boundaries, partition.complete_row_count)
