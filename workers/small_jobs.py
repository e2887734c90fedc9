"""The short path of the commonest small job: a table of numbers, which the client has sent as Arrow.

Clustering it as a table in memory, and not as a file, saves a sixth of the worker's time for 1000 hits.
"""

import struct
import time
from contextlib import suppress
from typing import Any

import pyarrow as pa

from hitmill.arrays import ARROW_TYPES, to_arrow
from hitmill.pipeline.api import cluster
from hitmill.readers import Upload
from hitmill.readers.formats.arrow_sizes import compute_unpacked_size
from hitmill.schemas.errors import InputError
from hitmill.store.records import TaskOutcome
from hitmill.store.table_writer import END_OF_STREAM
from hitmill.workers.task_context import TaskContext, create_task_outcome

_MESSAGE_PREFIX = END_OF_STREAM[:4]
_NUMBER_TYPE_IDS = {arrow_type.id for arrow_type in ARROW_TYPES.values()}
_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


def read_small_table(arguments: dict[str, Any]) -> pa.Table | None:
    """Return the hits of a job with these loaded ``arguments`` as a table, or None unless that is safe.

    It is safe for an intact Arrow stream from the job's record that holds only uncompressed numbers: its size
    then bounds the number of rows.
    """
    upload = arguments.get("hits")
    if not (isinstance(upload, Upload) and isinstance(data := upload.data, bytes)):
        return None
    if "format" in arguments or upload.format not in (None, "arrow") or not data.startswith(_MESSAGE_PREFIX):
        return None
    with suppress(
        struct.error, IndexError, OverflowError, OSError, ValueError, StopIteration, pa.ArrowException
    ):
        if compute_unpacked_size(stream := pa.BufferReader(data)) > len(data):
            return None
        stream.seek(0)
        reader = pa.ipc.open_stream(stream, options=_READ_OPTIONS)
        if _NUMBER_TYPE_IDS.issuperset([arrow_type.id for arrow_type in reader.schema.types]):
            (batch := reader.read_next_batch()).validate(full=True)
            return pa.Table.from_batches([batch]) if data[stream.tell() :] == END_OF_STREAM else None
    return None


def cluster_small_table(
    context: TaskContext, arguments: dict[str, Any], table: pa.Table
) -> TaskOutcome | None:
    """Cluster the result of ``read_small_table`` and store the outputs.

    Returns:
        None if the hits are invalid. The general path then reports that, with the name of the file.
    """
    options: dict[str, Any] = {
        "labels": context.with_labels,
        "device": context.device,
        "threads": context.threads,
    }
    try:
        result = cluster(**arguments | options | {"hits": table})
    except InputError:
        return None
    started_at = time.perf_counter()
    labels = None if result.labels is None else pa.Table.from_arrays([to_arrow(result.labels)], ["cluster"])
    tables = {"clusters": result.clusters, "labels": labels, "peaks": result.peaks}
    outputs = context.save_outputs({name: output for name, output in tables.items() if output is not None})
    result.stages_s["write"] = time.perf_counter() - started_at
    return create_task_outcome(result, outputs)
