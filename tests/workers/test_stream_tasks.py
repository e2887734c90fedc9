"""The tasks of a stream, run one at a time in the test's own process."""

import asyncio
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from hitmill.pipeline.streams.steps import BatchExecutor
from hitmill.service import stream_output
from hitmill.store.batch_upload import MIN_ACCOUNTED_BYTES, SPARE_FILE_COUNT, BatchUpload, recycle_batch
from hitmill.store.errors import BlobError, BlobUnavailableError
from hitmill.store.filesystem import StoragePath
from hitmill.store.records import JobSpec
from hitmill.store.stream_records import get_stream_output
from hitmill.workers import stream_result, streams, task_context
from hitmill.workers.consumer import ConsumerConfig, TaskRunner
from hitmill.workers.consumer_state import ConsumerState
from hitmill.workers.stream_helpers import RemoteFrame
from hitmill.workers.stream_storage import StreamStorage
from support.jobs import encode_hits
from support.service import wait_until
from support.store import create_context, list_messages, open_session, submit_job, upload_file
from support.timepix3 import encode_chunk, encode_pixel

MIB = 2**20


@pytest.fixture
def store(open_store, tmp_path):
    return open_store(blob_url=str(tmp_path / "blobs"))


def open_stream(store, batch_count, hit_count=1, is_closed=True):
    """Return the id of a stream whose batch N has the event N, with ``hit_count`` separate hits."""

    async def send_batches():
        session = upload_file(store, b"")
        spec = JobSpec(
            kind="stream", settings={}, inputs=session.inputs, has_blob_store=bool(store.blobs.root)
        )
        job = await session.submit_job(spec)
        if is_closed:
            store.run_operation("close_stream", id=job.id, batch_count=batch_count)
        for number in range(batch_count):
            upload = BatchUpload(open_session(store).capacity, job.id, number, None)
            zeros = np.zeros(hit_count, np.uint16)
            upload.write(
                encode_hits(
                    pa.table(
                        {"event": zeros + number, "x": 2 * np.arange(hit_count, dtype=np.uint16), "y": zeros}
                    ),
                    "parquet",
                )
            )
            upload.add_batch(MIB, 600)
            await upload.close()
        await store.connection.close_async()
        return job.id

    return asyncio.run(send_batches())


def upload_batch(store, job_id, number, data):
    upload = BatchUpload(open_session(store).capacity, job_id, number, None)
    upload.write(data)
    upload.add_batch(10 * MIB, 600)
    return upload.inputs[0].blob


def run_task(store, task_id, queue="small"):
    runner = TaskRunner(ConsumerConfig(store.deployment, "a", queue, queue, "cpu", ConsumerState()))
    with closing(runner.store):
        runner.run_task(task_id)


def list_pending_tasks(store, job_id):
    task_ids = map(bytes.decode, store.connection.redis.zrange("hitmill:pending:small", 0, -1))
    return [task_id for task_id in task_ids if task_id.startswith(job_id)]


def finish_stream(store, job_id):
    """Run the queued tasks of the stream, and return its cluster table."""
    while task_ids := list_pending_tasks(store, job_id):
        run_task(store, task_ids[0])
    job = store.get_task(job_id)
    assert (job.state, job.error) == ("succeeded", None)
    return create_context(store, job).read_table(job.outputs["clusters"])


def test_stream_ignores_the_reservations_of_other_jobs(store, monkeypatch):
    job_id = open_stream(store, 2)
    submit_job(store, bytes(MIB))
    monkeypatch.setattr(StoragePath, "get_disk_space", lambda _: (3 * MIB, 1000 * MIB))
    monkeypatch.setattr(task_context, "BLOB_TIMEOUT_S", -1)
    assert finish_stream(store, job_id)["event"].to_pylist() == [0, 1]


def test_stream_waits_for_disk_space(store, monkeypatch):
    job_id, free_bytes = open_stream(store, 2), iter([0, 0, 100 * MIB, 0, 0])
    monkeypatch.setattr(StoragePath, "get_disk_space", lambda _: (next(free_bytes, 100 * MIB), 1000 * MIB))
    monkeypatch.setattr(task_context, "BLOB_RETRY_INTERVAL_S", 0)
    assert finish_stream(store, job_id)["event"].to_pylist() == [0, 1]
    assert next(free_bytes, None) is None


def list_frame_sizes(monkeypatch):
    """Return the list that receives the number of hits of each frame that is clustered."""
    sizes, cluster_batch = [], BatchExecutor.cluster_batch

    def record_size(executor, batch, detector):
        sizes.append(batch.hit_count)
        return cluster_batch(executor, batch, detector)

    monkeypatch.setattr(BatchExecutor, "cluster_batch", record_size)
    return sizes


def test_frame_ends_at_max_batch_hits(open_store, tmp_path, monkeypatch):
    store, sizes = (
        open_store(blob_url=str(tmp_path / "blobs"), max_batch_hits=2500),
        list_frame_sizes(monkeypatch),
    )
    assert len(finish_stream(store, open_stream(store, 5, hit_count=1000))) == 5000
    assert sizes == [1000, 2000, 1000, 1000]  # The latest event waits for the next batch.


def test_checkpoint_flushes_its_blobs_first_and_deletes_only_the_batches_before_it(store, monkeypatch):
    synced_names, run_operation, directory = set(), StreamStorage.run_operation, Path(store.blobs.root.path)

    def check_operation(storage, operation, **arguments):
        if operation == "commit_checkpoint":
            assert {path.name for path in directory.glob("*/*-result-*")} == synced_names
            assert len(list(directory.glob("*/stream-batch-*"))) == 3
        return run_operation(storage, operation, **arguments)

    job_id = open_stream(store, 3)
    monkeypatch.setattr(
        StoragePath, "sync", lambda file: time.sleep(0.02) or synced_names.add(Path(file.path).name)
    )
    monkeypatch.setattr(StreamStorage, "run_operation", check_operation)
    monkeypatch.setattr(streams, "get_max_batch_hits", lambda _: 2)
    monkeypatch.setattr(task_context.TaskContext, "is_stopping", True)  # Each task ends after one frame.
    run_task(store, job_id)
    assert (store.get_task(job_id).error, len(synced_names)) == (None, 3)
    wait_until(lambda: not list(directory.glob("*/stream-batch-[01]-*")), "the deletion of two batches", 30)
    assert list(directory.glob("*/stream-batch-2-*"))


@pytest.mark.parametrize("error_type", [BlobError, BlobUnavailableError], ids=["new-lease", "same-lease"])
def test_rows_after_the_last_checkpoint_are_published_again(store, monkeypatch, error_type):
    def fail_once(*_):
        monkeypatch.setattr(streams, "dump_state", dump_state)
        for segment in get_stream_output(store.get_task(job_id)).index.segments[1:]:  # As after a power loss.
            store.blobs.delete_blob(job_id, segment.blob)
        raise error_type

    dump_state, job_id = streams.dump_state, open_stream(store, 5)
    monkeypatch.setattr(streams, "FRAME_BYTES", 1)
    monkeypatch.setattr(task_context.TaskContext, "is_stopping", True)  # Each task ends after one frame.
    run_task(store, job_id)
    monkeypatch.setattr(streams, "dump_state", fail_once)
    monkeypatch.setattr(task_context, "BLOB_RETRY_INTERVAL_S", 0)
    monkeypatch.setattr("hitmill.workers.consumer.RELEASE_DELAY_S", 0)
    assert finish_stream(store, job_id)["event"].to_pylist() == list(range(5))
    assert streams.dump_state is dump_state
    assert store.get_task(job_id).to_job().counters.hits_in == 5


def test_running_task_commits_checkpoints_and_a_retry_continues_from_the_last(store, monkeypatch):
    def cluster_or_fail(executor, batch, detector):
        if 3 in batch.columns["event"] and not store.get_task(job_id).retries:
            raise BlobError
        return cluster_batch(executor, batch, detector)

    def start_flushed_checkpoint(task):
        (checkpoint := start_checkpoint(task)).flushed.result()
        return checkpoint

    cluster_batch, start_checkpoint = BatchExecutor.cluster_batch, streams._StreamTask._start_checkpoint
    job_id = open_stream(store, 6)
    monkeypatch.setattr(BatchExecutor, "cluster_batch", cluster_or_fail)
    monkeypatch.setattr(streams._StreamTask, "_start_checkpoint", start_flushed_checkpoint)
    monkeypatch.setattr(streams, "FRAME_BYTES", 1)
    monkeypatch.setattr(streams, "CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr("hitmill.workers.consumer.RELEASE_DELAY_S", 0)
    run_task(store, job_id)
    job = store.get_task(job_id)
    assert (job.lost_count, job.stream_row_count, job.stream_waiting_bytes) == (1, 3, 2 * MIN_ACCOUNTED_BYTES)
    assert finish_stream(store, job_id)["event"].to_pylist() == list(range(6))


@pytest.mark.parametrize("size", [1, 4999, 5000, 2 * MIB + 1])
def test_batch_overwrites_the_file_of_a_consumed_one(store, size):
    job_id, data = open_stream(store, 0, is_closed=False), np.random.default_rng(0).bytes(size)
    old_blob = upload_batch(store, job_id, 1, bytes(5000))
    with store.blobs.get_local_path(job_id, old_blob).open("rb") as old_file:
        recycle_batch(store.blobs, job_id, 1, old_blob)
        new_blob = upload_batch(store, job_id, 1 + SPARE_FILE_COUNT, data)
        assert old_file.read() == store.blobs.read_buffer(job_id, new_blob).to_pybytes() == data
    recycle_batch(store.blobs, job_id, 1 + SPARE_FILE_COUNT, new_blob)
    assert len(list(Path(store.blobs.root.path, job_id).glob("stream-batch-*"))) == (size <= 2 * MIB)


def test_empty_batch_may_precede_the_look_ahead(store):
    job_id = open_stream(store, 0, is_closed=False)
    upload_batch(store, job_id, 0, b"")
    run_task(store, job_id)
    upload_batch(store, job_id, 1, encode_chunk(encode_pixel(0)))
    store.run_operation("close_stream", id=job_id, batch_count=2)
    assert len(finish_stream(store, job_id)) == 1


def test_upload_that_is_closed_during_its_flush_adds_no_batch(store, monkeypatch):
    job_id = open_stream(store, 0, is_closed=False)
    upload = BatchUpload(open_session(store).capacity, job_id, 0, None)
    monkeypatch.setattr(upload, "_sync_files", lambda *_: asyncio.run(upload.close()))
    upload.write(b"x,y\n")
    upload.add_batch(MIB, 600)
    assert store.get_task(job_id).stream_received == 0


def test_task_makes_way_for_a_waiting_job(store, monkeypatch):
    job_id = open_stream(store, 3)
    other_job = submit_job(store)
    monkeypatch.setattr(streams, "FRAME_BYTES", 1)
    monkeypatch.setattr(streams, "TIME_SLICE_S", 0)
    run_task(store, job_id)
    assert list_messages(store, "small")[-2:] == [other_job.id, job_id]
    assert store.get_task(job_id).stream_waiting_bytes == 2 * MIN_ACCOUNTED_BYTES


@pytest.mark.parametrize("is_claimed", [True, False], ids=["claimed", "unclaimed"])
def test_backlog_is_shared_with_other_workers(open_store, tmp_path, monkeypatch, is_claimed):
    store, remote_results = open_store(blob_url=str(tmp_path / "blobs"), threads=1), []
    store.connection.redis.zadd("hitmill:workers", {"a": 2**40, "b": 2**40})
    job_id, pop_results = open_stream(store, 6, hit_count=10), RemoteFrame.pop_results

    def run_other_worker(frame):
        for task_id in list_pending_tasks(store, f"{job_id}.") if is_claimed else ():
            run_task(store, task_id)
        remote_results.append(pop_results(frame))
        return remote_results[-1]

    monkeypatch.setattr(RemoteFrame, "pop_results", run_other_worker)
    monkeypatch.setattr(streams, "FRAME_BYTES", 1)
    monkeypatch.setattr(streams, "CHECKPOINT_INTERVAL_S", 3600)
    assert finish_stream(store, job_id)["event"].to_pylist() == np.repeat(range(6), 10).tolist()
    assert {results is not None for results in remote_results} == {is_claimed}
    assert not store.connection.redis.keys("hitmill:task*.*")
    wait_until(lambda: not list((tmp_path / "blobs" / job_id).glob("stream-frame-*")), "the deletion", 30)


def test_large_batch_moves_the_stream_to_the_large_queue(store, monkeypatch):
    monkeypatch.setattr(streams, "MAX_SMALL_BATCH_BYTES", 0)
    run_task(store, job_id := open_stream(store, 2))
    assert (list_messages(store, "large"), store.get_task(job_id).stream_row_count) == ([job_id], 0)
    run_task(store, job_id, "large")
    assert finish_stream(store, job_id)["event"].to_pylist() == [0, 1]


@pytest.mark.parametrize("has_index", [True, False], ids=["stream", "other-job"])
def test_page_of_a_result_in_redis_reads_only_what_it_needs(open_store, monkeypatch, has_index):
    monkeypatch.setattr(streams, "FRAME_BYTES", 1)
    monkeypatch.setattr(stream_result, "RECORD_BATCH_BYTES", 1)
    monkeypatch.setattr(stream_output, "MAX_PAGE_ROWS", 100)
    store, byte_counts = open_store(), []
    table = finish_stream(store, job_id := open_stream(store, 8, hit_count=100))
    job, read_range = store.get_task(job_id), store.blobs.read_range
    job.stream_output = job.stream_output if has_index else None

    def count_bytes(job_id, blob, start, stop):
        byte_counts.append(stop - start)
        return read_range(job_id, blob, start, stop)

    monkeypatch.setattr(store.blobs, "read_range", count_bytes)
    for offset in (0, 50, 100, 650, 799, 800, 900):
        byte_counts.clear()
        assert stream_output.read_rows(store.blobs, job, offset) == table[offset : offset + 100]
        fraction = 0.3 + (0 if has_index else offset / 800)
        assert 0 < sum(byte_counts) < fraction * job.outputs["clusters"].size
