"""Lets other workers cluster frames of a stream, as child tasks of the stream's own task."""

import json
import time

from hitmill.detectors.registry import create_detector
from hitmill.pipeline.streams.framing import Frame
from hitmill.pipeline.streams.state import dump_batch, dump_results, load_batch, load_results
from hitmill.pipeline.streams.steps import BatchExecutor, ClusteredBatch, FramingState
from hitmill.schemas.streams import ServiceStreamOptions, split_stream_options
from hitmill.store.records import Blob, generate_id
from hitmill.store.stream_records import BLOB_PREFIX
from hitmill.workers.stream_storage import StreamStorage
from hitmill.workers.task_context import Outputs, TaskContext

POLL_INTERVAL_S = 0.005
RESULT_TIMEOUT_S = 0.25
"""After waiting this long for a running child task, the stream's task clusters the frame itself."""


class RemoteFrame:
    """The child task that clusters ``frame``, which ``framing`` has just returned. This sends it."""

    def __init__(
        self, frame: Frame, framing: FramingState, context: TaskContext, storage: StreamStorage
    ) -> None:
        self._context, self._storage = context, storage
        self._task_id = (
            f"{context.task.job}.{BLOB_PREFIX}frame-{generate_id()}"  # It prefixes the output's name.
        )
        self._hits = context.save_named_output(f"{BLOB_PREFIX}frame-", dump_batch(frame.batch, framing))
        arguments = json.dumps({"hits": self._hits.model_dump()})
        storage.run_operation(
            "create_stream_child", child_id=self._task_id, action="chunk", arguments=arguments
        )

    def pop_results(self) -> ClusteredBatch | None:
        """Delete the task. Return its results, or None if it has failed, is late or has not started."""
        context, deadline = self._context, time.monotonic() + RESULT_TIMEOUT_S
        while (task := context.get_task(self._task_id)).state == "running" and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL_S)
        self._storage.run_operation("delete_stream_child", child_id=self._task_id)
        results = load_results(context.read_table(task.outputs["results"])) if task.outputs else None
        self._storage.delete_blobs([self._hits, *task.outputs.values()])
        return results


def cluster_stored_batch(context: TaskContext) -> Outputs:
    """Return the ``results`` of the frame in the blob that the task's argument ``hits`` names."""
    options, settings = split_stream_options(ServiceStreamOptions, context.load_arguments("hits"))
    table = context.read_table(Blob(**context.task.arguments["hits"]))
    batch = load_batch(table, FramingState(settings, options))
    executor = BatchExecutor(context.device, context.threads, max_concurrency=1)
    return {"results": dump_results(executor.cluster_batch(batch, create_detector(batch.source)))}
