"""What is on disk when a job is reported as accepted."""

import asyncio
import resource
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from redis.exceptions import ResponseError

from hitmill.cli.private_redis import configure_private_redis
from hitmill.schemas.deployment import Deployment
from hitmill.service.context import Context
from hitmill.service.routes import submit
from hitmill.store import append_only_file, local_file
from hitmill.store.errors import BlobUnavailableError, RedisUnavailableError
from hitmill.store.jobs import Store
from hitmill.store.records import JobSpec
from support.service import Process, wait_until
from support.store import OUTCOME, ManualWorker, submit_job, upload_file

LARGE_INPUT = bytes(range(256)) * 20_000


@pytest.fixture
def flushed_contents(monkeypatch):
    """The content of Redis's append-only file at the start of each flush, appended when that flush ends."""
    contents = []

    def record_flush(path):
        content = Path(path).read_bytes()
        time.sleep(0.01)
        contents.append(content)

    monkeypatch.setattr(append_only_file, "_flush_file", record_flush)
    return contents


def test_private_redis_has_flushed_a_submission_when_it_returns(tmp_path, flushed_contents):
    deployment = Deployment(data_dir=tmp_path, blob_url=None)
    with ExitStack() as stack:
        process = Process(configure_private_redis(deployment, stack).command, tmp_path / "log")
        stack.callback(process.kill)
        store = stack.enter_context(closing(Store(deployment)))
        log_path = tmp_path / "redis/redis.log"
        wait_until(lambda: log_path.exists() and "ready to accept" in log_path.read_text().lower())
        job = submit_job(store)
        assert job.id.encode() in flushed_contents[-1]
        flushed_contents.clear()
        worker = ManualWorker(store, "a")
        assert worker.commit_task(worker.claim_next(), OUTCOME, {})
        assert not flushed_contents


def test_concurrent_submissions_share_only_flushes_that_started_after_them(open_store, flushed_contents):
    store = open_store()
    sessions = [upload_file(store, b"x,y\n1,1\n") for _ in range(30)]

    async def submit_and_check(index, session):
        await asyncio.sleep(index / 1000)
        await session.submit_job(
            JobSpec(kind="cluster", settings={}, inputs=session.inputs, has_blob_store=False)
        )
        assert session.id.encode() in flushed_contents[-1]

    async def submit_all():
        await asyncio.gather(*map(submit_and_check, range(len(sessions)), sessions))
        await store.connection.close_async()

    asyncio.run(submit_all())
    assert len(flushed_contents) < len(sessions)


def test_transient_error_does_not_disable_the_flush(open_store, flushed_contents, monkeypatch):
    store = open_store()
    with monkeypatch.context() as patch:
        patch.setattr(store.connection.redis, "config_get", Mock(side_effect=ResponseError("BUSY")))
        with pytest.raises(RedisUnavailableError):
            submit_job(store)
    assert submit_job(store).id.encode() in flushed_contents[-1]


def test_redis_that_flushes_by_itself_is_left_alone(open_store, server, flushed_contents):
    server.redis.config_set("appendfsync", "always")
    submit_job(open_store())
    assert not flushed_contents


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit the file size of another process")
def test_submission_that_redis_cannot_write_is_not_accepted(open_store, server):
    server.ignore_file_size_signal()
    store = open_store()
    psutil.Process(server.pid).rlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
    with pytest.raises(RedisUnavailableError, match="cannot write to its disk"):
        submit_job(store, bytes(200_000))


def test_error_of_an_early_write_back_deletes_the_job(open_store, tmp_path, monkeypatch):
    errors = [OSError(5, "Input/output error")]

    def fail_once(path, start, stop):
        if errors:
            raise errors.pop()
        return stop

    store = open_store(blob_url=str(tmp_path / "blobs"))
    monkeypatch.setattr(local_file, "write_back_chunks", fail_once)
    with pytest.raises(BlobUnavailableError, match="Input/output error"):
        submit_job(store, LARGE_INPUT)
    assert sum(store.get_totals().stored.values()) == 0


def test_preallocated_blocks_are_released(open_store, tmp_path):
    job = submit_job(open_store(blob_url=str(tmp_path / "blobs")), LARGE_INPUT)
    path = tmp_path / "blobs" / job.id / "input-0"
    assert path.read_bytes() == LARGE_INPUT
    assert path.stat().st_blocks * 512 < 1.1 * len(LARGE_INPUT)


@pytest.mark.parametrize("first_event", ["flush", "result"])
def test_response_waits_for_the_input_flush_unless_it_has_the_result(open_store, tmp_path, first_event):
    store = open_store(blob_url=str(tmp_path / "blobs"))
    job, session = submit_job(store, LARGE_INPUT), upload_file(store, b"")

    async def respond():
        context, is_flushed = Context(store.deployment), asyncio.Event()
        session.flush_inputs = lambda _: is_flushed.wait()
        with closing(context.store), context.completions.subscribe(job.id) as completion:
            response = asyncio.create_task(
                submit._wait_for_result_or_flush(context, session, job, 0.01, completion)
            )
            assert not (await asyncio.wait([response], timeout=0.2))[0]
            if first_event == "flush":
                is_flushed.set()
            else:
                worker = ManualWorker(store, "a")
                worker.commit_task(worker.claim_next(), OUTCOME, {})
                completion.set()
            record = await asyncio.wait_for(response, 60)
            await context.store.connection.close_async()
            return record

    assert asyncio.run(respond()).state == ("queued" if first_event == "flush" else "succeeded")
