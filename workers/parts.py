"""Splits a large job over several workers: one plans the parts, all run them, and one joins the results."""

from collections import Counter
from functools import partial
from typing import Any

from hitmill.detectors.batch import UnexpectedRangeError
from hitmill.pipeline.mapped_input import get_batch_rows
from hitmill.pipeline.parts import join_parts_to_writers, plan_parts, plan_slices, run_part
from hitmill.pipeline.sinks import WriterSink
from hitmill.readers import Hits
from hitmill.readers.files import open_files
from hitmill.result import Outcome
from hitmill.schemas.counters import Counters
from hitmill.store.errors import BlobNotFoundError
from hitmill.store.records import Blob, JobSplit, TaskOutcome, TaskRecord
from hitmill.workers.task_context import TaskContext, create_task_outcome
from hitmill.workers.work_estimate import get_max_batch_hits

PARTS_PER_WORKER = 4
"""With 2, the parts of 30 M TPC digits take 15% more CPU time; with 7, 20% more."""
MAX_PART_SIZE = 8
"""In units of ``part_bytes``. It bounds a part's memory, and the work that a lost part repeats."""
MAX_PART_COUNT = 1000
MIN_UNCOMPRESSED_ROW_BYTES = 4


def plan_split(
    context: TaskContext, arguments: dict[str, Any], row_count: int, mapped_hits: Hits | None
) -> JobSplit | None:
    """Return the parts of a job.

    Args:
        context: The job's task.
        arguments: Its loaded arguments.
        row_count: The approximate number of hits.
        mapped_hits: The result of ``map_hits``, if the parts may be slices of it.

    Returns:
        None if one worker is faster, or if the planning would have to decode more hits than fit in memory.
    """
    input_bytes, deployment = context.task.spec.input_bytes, context.store.deployment
    max_count = input_bytes // deployment.part_bytes
    if max_count < 2 or (worker_count := len(context.store.list_workers())) < 2:
        return None
    in_place = context.has_local_input()  # A part must not fetch the whole input from Redis or S3.
    files = open_files(arguments["hits"]) or []
    is_mapped = in_place and len(files) == 1 and files[0].format.is_zero_copy
    is_uncompressed = input_bytes >= MIN_UNCOMPRESSED_ROW_BYTES * row_count
    if row_count > get_max_batch_hits(deployment) and not (is_mapped and is_uncompressed):
        return None
    part_count = min(
        max(PARTS_PER_WORKER * worker_count, max_count // MAX_PART_SIZE), max_count, MAX_PART_COUNT
    )
    parts, decoded_hits = [], None
    if in_place and mapped_hits:
        parts = plan_slices(part_count, mapped_hits, get_batch_rows(context.device)).parts
    if len(parts) < 2:
        parts, decoded_hits = plan_parts(
            part_count, in_place=in_place, progress=lambda _: context.report_progress(0), **arguments
        )
    if len(parts) < 2:
        return None
    part_arguments: list[dict[str, Any]] = [
        {"part": part, "row_count": row_count, "is_first": index == 0, "is_last": index == len(parts) - 1}
        for index, part in enumerate(parts)
    ]
    for index, hits in enumerate(decoded_hits or ()):
        part_arguments[index]["hits"] = context.save_outputs({"hits": hits})["hits"].model_dump()
    return JobSplit(part_arguments)


def run_part_task(context: TaskContext) -> TaskOutcome:
    """Cluster one part. Its outputs are segments of the job's tables, or else the intermediate ``part``."""
    arguments = context.task.arguments
    hits_blob = arguments.get("hits")
    open_writers = partial(
        context.open_table_writers, is_first=arguments["is_first"], is_last=arguments["is_last"]
    )
    try:
        decoded_hits = context.read_table(Blob(**hits_blob)) if hits_blob else None
    except BlobNotFoundError:  # They were never flushed, so a power loss can corrupt them.
        return TaskOutcome(is_misplanned=True)
    try:
        result = run_part(
            arguments["part"],
            decoded_hits,
            labels=context.with_labels,
            device=context.device,
            threads=context.threads,
            progress=context.report_progress,
            final_sink=WriterSink(open_writers, *context.get_writer_options(arguments["row_count"])),
            **context.load_arguments(excluded_field="hits" if hits_blob else None),
        )
    except UnexpectedRangeError:
        return TaskOutcome(is_misplanned=True)
    if isinstance(result, Outcome):
        return create_task_outcome(result, context.outputs)
    return TaskOutcome(outputs=context.save_outputs({"part": result}))


def list_parts(context: TaskContext) -> list[TaskRecord]:
    """Return the job's finished parts in order, and mark their decoded hits for deletion after the commit."""
    parts = [context.get_task(f"{context.task.job}.part-{index}") for index in range(context.task.parts)]
    context.intermediate_blobs = [
        Blob(**part.arguments["hits"]) for part in parts if "hits" in part.arguments
    ]
    return parts


def join_job(context: TaskContext, parts: list[TaskRecord]) -> TaskOutcome:
    """Return the outcome of the job from its finished ``parts``, and mark the blobs that it no longer needs.

    Raises:
        BlobNotFoundError: A power loss has corrupted the output of a part.
    """
    for blob in (blob for part in parts for blob in part.outputs.values()):
        context.store.blobs.get_local_path(context.task.job, blob)  # This verifies it.
    if "part" not in parts[0].outputs:
        return _concatenate_outcomes([part.outcome for part in parts if part.outcome])
    context.intermediate_blobs += [part.outputs["part"] for part in parts]
    results = (context.read_table(part.outputs["part"]) for part in parts)
    options = context.get_writer_options(parts[0].arguments["row_count"])
    return create_task_outcome(
        join_parts_to_writers(results, context.open_table_writers, **options._asdict()), context.outputs
    )


def _concatenate_outcomes(outcomes: list[TaskOutcome]) -> TaskOutcome:
    counters, stages_s = Counters(), Counter[str]()
    for outcome in outcomes:
        counters.add(outcome.counters or Counters())
        stages_s.update(outcome.stages_s)
    outputs = {
        name: Blob.concatenate(outcome.outputs[name] for outcome in outcomes) for name in outcomes[0].outputs
    }
    return outcomes[0].model_copy(
        update={"outputs": outputs, "counters": counters, "stages_s": dict(stages_s)}
    )
