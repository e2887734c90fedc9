"""A consumer's handling of one message, in the test's own process."""

import io
import random
import threading
from contextlib import closing
from unittest.mock import Mock

import h5py
import numpy as np
import pyarrow as pa
import pytest

import hitmill
from hitmill.pipeline import limits
from hitmill.store.errors import BlobNotFoundError
from hitmill.workers import consumer, tasks
from hitmill.workers.consumer import ConsumerConfig, TaskRunner
from hitmill.workers.consumer_state import ConsumerState
from hitmill.workers.task_context import delete_uncommitted_outputs
from hitmill.workers.work_estimate import get_max_input_bytes
from support.jobs import encode_hits, make_random_hits, misplace_row
from support.store import create_context, list_messages, submit_job


def run_task(store, task_id, queue="small", **state_fields):
    state = ConsumerState(**state_fields)
    runner = TaskRunner(ConsumerConfig(store.deployment, "a", queue, queue, "cpu", state))
    with closing(runner.store):
        runner.run_task(task_id)
    assert state.get_running_task() is None
    return store.get_task(task_id)


def encode_constant_hits(row_count):
    """Return an HDF5 file of about 2 kB whose rows are all its fill value."""
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.create_dataset("hits", (row_count,), np.dtype([("x", "u1"), ("y", "u1")]), chunks=(2**16,))
    return buffer.getvalue()


def test_stopping_consumer_claims_nothing(open_store):
    store = open_store()
    job = run_task(store, submit_job(store).id, is_stopping=True)
    assert (job.state, job.started_at) == ("queued", None)


@pytest.mark.parametrize(
    ("make_input", "settings", "expected_queue"),
    [
        (lambda: encode_hits(make_random_hits(200_000), "parquet"), {}, "small"),
        (
            lambda: encode_hits(make_random_hits(200_000), "parquet"),
            {"reach_x": "1000", "reach_y": "1000"},
            "large",
        ),
        (lambda: encode_hits(make_random_hits(2)), {"reach_x": "1000", "reach_y": "1000"}, "small"),
        (
            lambda: encode_hits(pa.table(dict.fromkeys("xy", np.zeros(2 * 10**6, "u1"))), "parquet"),
            {},
            "large",
        ),
        (lambda: encode_constant_hits(5 * 10**8), {}, "large"),
    ],
    ids=["defaults", "large-reach", "two-hits", "compressed-parquet", "empty-hdf5"],
)
def test_queue_follows_the_estimated_work(open_store, make_input, settings, expected_queue):
    store = open_store()
    job = submit_job(store, make_input(), settings=settings)
    assert job.queue == "small"
    job = run_task(store, job.id)
    assert (job.queue, job.state) == (expected_queue, "succeeded" if expected_queue == "small" else "queued")
    assert list_messages(store, "large") == ([] if expected_queue == "small" else [job.id])


def test_too_many_inseparable_hits_fail_as_input_in_one_attempt(open_store):
    store = open_store(max_batch_hits=2 * 10**6)
    job = submit_job(store, encode_constant_hits(5 * 10**8))
    run_task(store, job.id)
    job = run_task(store, job.id, "large").to_job()
    assert (job.state, job.error_kind, job.attempts) == ("failed", "input", 1)
    assert "2,000,000" in job.error


def test_separable_hits_from_redis_may_exceed_the_memory_limits(open_store):
    store, hits = open_store(max_batch_hits=1_200_000), make_random_hits(1_600_000)
    job = submit_job(store, encode_hits(hits))
    assert job.spec.input_bytes > get_max_input_bytes(store.deployment)
    job = run_task(store, job.id, "large")
    labels = create_context(store, job).read_table(job.outputs["labels"])["cluster"]
    assert labels.num_chunks > 1
    np.testing.assert_array_equal(labels.to_numpy(), hitmill.cluster(hits).labels, strict=True)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_mapped_input_is_sliced_unless_a_row_is_misplaced(open_store, tmp_path, monkeypatch, is_sorted):
    monkeypatch.setattr(limits, "WRITER_BATCH_ROWS", 10_000)
    monkeypatch.setattr(tasks, "cluster_to_writers", general_path := Mock(wraps=tasks.cluster_to_writers))
    store, hits = open_store(blob_url=str(tmp_path / "blobs")), make_random_hits(50_000)
    hits = hits if is_sorted else misplace_row(hits)
    job = run_task(store, submit_job(store, encode_hits(hits)).id, "large")
    expected, context = hitmill.cluster(hits), create_context(store, job)
    assert context.read_table(job.outputs["clusters"]).equals(expected.clusters)
    np.testing.assert_array_equal(context.read_table(job.outputs["labels"])["cluster"], expected.labels)
    assert len(list((tmp_path / "blobs" / job.id).iterdir())) == 3
    assert general_path.call_count == (0 if is_sorted else 1)


def list_small_arrow_jobs():
    """Return the bytes and settings of valid jobs, of jobs with invalid hits, and of damaged streams."""
    hits, rng = make_random_hits(300), random.Random(0)
    data = encode_hits(hits)
    with pa.ipc.new_stream(
        compressed := io.BytesIO(), hits.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as writer:
        writer.write_table(hits)
    tables = [
        hits[:0],
        pa.concat_tables([hits, hits]),
        hits.append_column("quality", hits["x"]),
        hits.rename_columns(["frame", "x", "y"]),
        hits.set_column(1, "x", pa.array([None, *range(299)])),
        hits.append_column("note", hits["x"].cast(pa.string())),
    ]
    batch_header = range(schema_bytes := hits.schema.serialize().size, schema_bytes + 240)
    inputs = [*map(encode_hits, tables), compressed.getvalue(), data[:-8], data + data, data + bytes(8)]
    inputs += [data[: rng.randrange(len(data))] for _ in range(5)]
    inputs += [data[:index] + b"\x7f" + data[index + 1 :] for index in rng.sample(batch_header, 20)]
    all_settings = [
        {"labels": "false"},
        {"min_size": "2"},
        {"separate_files": "true"},
        {"file_role": "module"},
        {"table": "t"},
    ]
    return [*((data, settings) for settings in all_settings), *((body, {}) for body in inputs)]


def test_short_path_of_small_tables_equals_the_general_path(open_store, monkeypatch):
    store = open_store()

    def describe_job(data, settings):
        job = run_task(store, submit_job(store, data, settings=settings).id)
        context = create_context(store, job)
        tables = {name: context.read_table(blob) for name, blob in job.outputs.items()}
        contents = {
            name: (table.schema.metadata, table.schema, table.to_pydict()) for name, table in tables.items()
        }
        return (
            job.state,
            job.error,
            contents,
            job.outcome and job.outcome.model_dump(exclude={"outputs", "stages_s"}),
        )

    monkeypatch.setattr(tasks, "cluster_to_writers", general_path := Mock(wraps=tasks.cluster_to_writers))
    actual = [describe_job(*job) for job in list_small_arrow_jobs()]
    assert 10 < general_path.call_count < len(actual) - 5
    monkeypatch.setattr(tasks, "read_small_table", lambda _: None)
    for job, description in zip(list_small_arrow_jobs(), actual, strict=True):
        assert description == describe_job(*job)


def test_consumer_waits_for_an_unmounted_directory_but_not_for_a_missing_file(open_store, tmp_path):
    directory, hits = tmp_path / "blobs", make_random_hits(50_000)
    store = open_store(blob_url=str(directory))
    job = submit_job(store, encode_hits(hits))
    context, blob = create_context(store, job), job.spec.inputs[0].blob
    threading.Timer(0.3, directory.rename(tmp_path / "unmounted").rename, [directory]).start()
    assert context.read_table(blob) == hits
    (directory / job.id / blob.name).unlink()
    with pytest.raises(BlobNotFoundError):
        context.read_table(blob)


def test_consumer_stops_renewing_a_task_whose_failure_redis_rejects(open_store, server, monkeypatch):
    def deny_scripts(context):
        server.redis.execute_command("ACL", "SETUSER", "default", "-@scripting")
        raise ValueError

    store, state = open_store(), ConsumerState()
    job = submit_job(store)
    monkeypatch.setattr(consumer, "execute_task", deny_scripts)
    runner = TaskRunner(ConsumerConfig(store.deployment, "a", "small", "small", "cpu", state))
    with closing(runner.store):
        runner.run_task(job.id)
    assert (state.lease, state.get_running_task()) == (1, None)


def test_committed_result_survives_a_thread_limit_and_a_late_cleanup(open_store, tmp_path, monkeypatch):
    def refuse_thread(*_):
        raise RuntimeError("can't start new thread")

    store = open_store(blob_url=str(tmp_path / "blobs"), threads=1)
    job = submit_job(store, encode_hits(make_random_hits(20_000)))
    monkeypatch.setattr(threading.Thread, "start", refuse_thread)
    job = run_task(store, job.id)
    delete_uncommitted_outputs(store, job.id, job.lease)
    assert len(create_context(store, job).read_table(job.outputs["labels"])) == 20_000
