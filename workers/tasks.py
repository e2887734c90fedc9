"""Executes each type of task."""

import time
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from hitmill.detectors.batch import UnexpectedRangeError
from hitmill.pipeline.api import cluster_to_writers
from hitmill.pipeline.mapped_input import cluster_batches, get_batch_rows, map_hits, slice_mapped_hits
from hitmill.pipeline.sinks import WriterSink
from hitmill.readers import Hits
from hitmill.schemas.errors import InputError
from hitmill.store.errors import BlobNotFoundError
from hitmill.store.records import JobSplit, TaskOutcome
from hitmill.tracks import resolve
from hitmill.workers import parts
from hitmill.workers.small_jobs import cluster_small_table, read_small_table
from hitmill.workers.streams import run_stream_task
from hitmill.workers.task_context import LargeTaskError, TaskContext, create_task_outcome
from hitmill.workers.work_estimate import estimate_rows, get_max_batch_hits, is_large_work

FOLLOW_UPS = {
    "plots": "hitmill.workers.plots:compute_plots",
    "image": "hitmill.workers.images:compute_image",
    "chunk": "hitmill.workers.stream_helpers:cluster_stored_batch",
}
"""The function of each follow-up action. It takes a ``TaskContext`` and returns the outputs to store."""


def execute_task(context: TaskContext) -> TaskOutcome | JobSplit | None:
    """Run the task of ``context`` and store its outputs. The caller commits the returned value, if any.

    Raises:
        LargeTaskError: The task belongs on the large queue.
        TaskAborted: The task has lost its lease.
        HitmillError: The input, the device or the store has failed.
    """
    task = context.task
    if task.spec.kind == "stream" and task.action == "job":
        return run_stream_task(context)
    if task.action == "part":
        return parts.run_part_task(context)
    if task.action != "job":
        return TaskOutcome(outputs=context.save_outputs(resolve_name(FOLLOW_UPS[task.action])(context)))
    may_slice, may_split = True, True
    if task.parts:
        part_records = parts.list_parts(context)
        if any(part.outcome and part.outcome.is_misplanned for part in part_records):
            may_slice, may_split = False, "hits" not in part_records[0].arguments  # No plan is tried twice.
        else:
            try:
                return parts.join_job(context, part_records)
            except BlobNotFoundError:  # The input is still intact, because it was flushed before the 202.
                may_split = False
        context.intermediate_blobs += [blob for part in part_records for blob in part.outputs.values()]
    arguments = context.load_arguments()
    table = read_small_table(arguments)
    row_count = estimate_rows(task.spec, arguments) if table is None else len(table)
    if task.queue == "small" and is_large_work(task.spec, row_count):
        raise LargeTaskError
    if task.spec.kind == "resolve":
        return _resolve_tracks(context, arguments, row_count)
    if table is not None and (outcome := cluster_small_table(context, arguments, table)):
        return outcome
    mapped_hits = _map_hits(context, arguments, row_count) if may_slice else None
    split = parts.plan_split(context, arguments, row_count, mapped_hits) if may_split else None
    return split or _cluster_hits(context, arguments, row_count, mapped_hits)


def _map_hits(context: TaskContext, arguments: dict[str, Any], row_count: int) -> Hits | None:
    if row_count < 2 * get_batch_rows(context.device):
        return None
    settings = {name: value for name, value in arguments.items() if name != "hits"}
    return map_hits(arguments["hits"], settings, get_max_batch_hits(context.store.deployment))


def _cluster_hits(
    context: TaskContext, arguments: dict[str, Any], row_count: int, mapped_hits: Hits | None
) -> TaskOutcome:
    options = context.get_writer_options(row_count)
    if mapped_hits and (batches := slice_mapped_hits(mapped_hits, get_batch_rows(context.device))):
        sink = WriterSink(context.open_table_writers, *options)
        with suppress(UnexpectedRangeError):
            outcome = cluster_batches(batches, sink, context.device, context.threads, context.report_progress)
            return create_task_outcome(outcome, context.outputs)
    outcome = cluster_to_writers(
        open_writers=context.open_table_writers,
        **options._asdict(),
        device=context.device,
        threads=context.threads,
        progress=context.report_progress,
        max_buffered_rows=get_max_batch_hits(context.store.deployment),
        **arguments,
    )
    return create_task_outcome(outcome, context.outputs)


def _resolve_tracks(context: TaskContext, arguments: dict[str, Any], row_count: int) -> TaskOutcome:
    if row_count > (limit := get_max_batch_hits(context.store.deployment)):
        raise InputError(
            f"The input has about {row_count:,} rows, and the worker's limit is {limit:,} "
            "(HITMILL_MAX_BATCH_HITS). Split it by event."
        )
    tracks = resolve(**arguments, device=context.device, threads=context.threads)
    started_at = time.perf_counter()
    outputs = context.save_outputs({"tracks": tracks.tracks})
    tracks.stages_s["write"] = time.perf_counter() - started_at
    return create_task_outcome(tracks, outputs)
