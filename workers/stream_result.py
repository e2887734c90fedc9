"""The last task of a stream: it concatenates the published rows into one table, like that of any job."""

from collections.abc import Iterator

import pyarrow as pa

from hitmill.store.records import TaskOutcome
from hitmill.store.stream_records import BLOB_PREFIX, ResultIndex, SegmentIndex, StreamOutput
from hitmill.store.stream_segments import decode_segment
from hitmill.workers.stream_storage import StreamStorage
from hitmill.workers.task_context import LargeTaskError, TaskContext

MAX_SMALL_RESULT_BYTES = 2**24
RECORD_BATCH_BYTES = 2**23
MAX_RECORD_BATCH_SEGMENTS = 4096
"""Each segment is memory-mapped until its record batch is written, and the system limits the mappings."""


def concatenate_segments(
    context: TaskContext, storage: StreamStorage, output: StreamOutput, outcome: TaskOutcome
) -> TaskOutcome:
    """Store the cluster table of ``output`` and its ``ResultIndex``, and return ``outcome`` with that table.

    Raises:
        LargeTaskError: The table is too large for the small queue.
    """
    if context.task.queue == "small" and output.byte_count > MAX_SMALL_RESULT_BYTES:
        raise LargeTaskError
    schema = decode_segment(storage.read_blob(output.index.segments[-1].blob)).schema
    index = ResultIndex(rows=[0], offsets=[schema.serialize().size])
    with context.open_table_writers({"clusters": schema}) as writers:
        for batch in _read_record_batches(storage, output.index):
            writers["clusters"].write(pa.Table.from_batches([batch]))
            index.rows.append(index.rows[-1] + len(batch))
            index.offsets.append(index.offsets[-1] + pa.ipc.get_record_batch_size(batch))
            context.report_progress(index.rows[-1] / output.index.row_count)
    context.store.blobs.sync_files(context.task.job, context.outputs.values())  # A stream has no rerun.
    output.result_index = storage.save_blob("result-index-", index.model_dump_json().encode())
    storage.get_flush_future().result()
    storage.run_operation("publish_rows", output=output.model_dump_json())
    outcome.outputs, context.intermediate_prefix = context.outputs, BLOB_PREFIX
    return outcome


def _read_record_batches(storage: StreamStorage, index: SegmentIndex) -> Iterator[pa.RecordBatch]:
    """Yield all rows, with small segments combined up to ``RECORD_BATCH_BYTES``."""
    row = byte_count = 0
    tables: list[pa.Table] = []
    while segments := index.find_segments(row, lambda page: storage.read_blob(page).to_pybytes()):
        for segment in segments:
            tables.append(decode_segment(storage.read_blob(segment.blob)))
            byte_count += tables[-1].get_total_buffer_size()
            is_full = byte_count >= RECORD_BATCH_BYTES or len(tables) >= MAX_RECORD_BATCH_SEGMENTS
            if is_full or segment.stop == index.row_count:
                yield from pa.concat_tables(tables).combine_chunks().to_batches()
                tables, byte_count = [], 0
        row = segments[-1].stop
