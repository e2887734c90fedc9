"""Submission, queries, follow-ups and notifications."""

import asyncio
import itertools
import random

import pytest

from hitmill.schemas.counters import Counters
from hitmill.schemas.errors import InputError, ServiceError
from hitmill.schemas.jobs import JobQuery
from hitmill.store.errors import BlobError, RedisUnavailableError
from hitmill.store.notifications import CompletionListener
from hitmill.store.records import FORMAT_VERSION, TaskOutcome, parse_record
from support.service import wait_until
from support.store import OUTCOME, ManualWorker, accept_job, create_context, submit_job, upload_file


def test_small_outputs_accompany_the_record_in_its_order(open_store):
    store = open_store()
    job, worker = submit_job(store), ManualWorker(store, "a")
    context = create_context(store, worker.claim_next())
    outputs = context.save_outputs({"labels": b"second", "clusters": b"first"})
    worker.commit_task(context.task, TaskOutcome(outputs=dict(sorted(outputs.items()))), context.small_blobs)
    assert store.run_operation("read_task", id=job.id, with_outputs=True)["blobs"] == [b"first", b"second"]


def test_finished_job_is_delivered_to_its_submitter_and_announced_to_other_listeners(open_store):
    store = open_store()
    worker, session = ManualWorker(store, "a"), upload_file(store, b"hits")
    submitter, other = CompletionListener(store.connection.url), CompletionListener(store.connection.url)

    def run_job():
        wait_until(lambda: store.connection.redis.pubsub_numsub("hitmill:ended")[0][1] == 2)
        context = create_context(store, worker.claim_next())
        outputs = context.save_outputs({"clusters": b"\xff\n", "labels": b"\0"})
        worker.commit_task(context.task, TaskOutcome(outputs=outputs), context.small_blobs)

    async def receive_events():
        with submitter.subscribe(session.id) as delivery, other.subscribe(session.id) as announcement:
            await accept_job(session, deliver_to=submitter.channel)
            listeners = [asyncio.create_task(listener.listen()) for listener in (submitter, other)]
            await asyncio.gather(asyncio.to_thread(run_job), delivery.wait(), announcement.wait())
        for listener in listeners:
            listener.cancel()
        return parse_record(delivery.fields), announcement.fields

    events = asyncio.run(receive_events())
    assert events == (store.get_task(session.id).model_copy(update={"blobs": [b"\xff\n\0"]}), None)


def test_follow_up_runs_once_for_the_same_arguments_and_only_after_success(open_store):
    store = open_store()
    job, worker = submit_job(store), ManualWorker(store, "a")
    assert store.request_follow_up(job.id, "plots", {}) is None
    worker.commit_task(worker.claim_next(), OUTCOME, {})
    assert store.get_follow_up(job.id, "plots", {"event": 1}) is None
    task_ids = [store.request_follow_up(job.id, "plots", {"event": event}).id for event in (1, 1, 2)]
    assert task_ids[0] == task_ids[1] != task_ids[2]
    worker.commit_task(worker.claim_next(), TaskOutcome(), {})
    assert store.request_follow_up(job.id, "plots", {"event": 1}).state == "succeeded"
    assert (store.get_totals().succeeded, store.list_jobs(JobQuery()).total) == (1, 1)


def test_idempotency_key_returns_its_job_and_rejects_other_data(open_store):
    store = open_store()
    first = submit_job(store, key="k")
    assert submit_job(store, key="k").id == first.id
    for change in ({"data": b"x,y\n1,2\n"}, {"settings": {"min_size": "2"}}):
        with pytest.raises(InputError, match="Idempotency-Key"):
            submit_job(store, key="k", **change)
    assert store.get_totals().submitted == 1


def test_repeat_that_cannot_sync_keeps_the_first_job(open_store, tmp_path):
    store = open_store(blob_url=str(tmp_path / "blobs"))
    job = submit_job(store, bytes(2**20), key="once")
    file = tmp_path / "blobs" / job.id / "input-0"
    file.unlink()
    file.symlink_to(file)
    with pytest.raises(BlobError):
        submit_job(store, bytes(2**20), key="once")
    assert store.get_task(job.id).state == "queued"


def test_pages_contain_each_job_once_while_more_are_submitted(open_store):
    store = open_store()
    job_ids = [submit_job(store).id for _ in range(7)]
    listed_ids, before = [], None
    while before := (page := store.list_jobs(JobQuery(state="queued", before=before, limit=3))).next:
        listed_ids += [job.id for job in page.jobs]
        submit_job(store)
    assert listed_ids + [job.id for job in page.jobs] == job_ids[::-1]


def test_filters_agree_with_a_linear_scan(open_store):
    store, rng = open_store(), random.Random(0)
    worker = ManualWorker(store, "a")
    for _ in range(30):
        job = submit_job(
            store, name=rng.choice("ab"), tags=rng.sample(["x", "y", "queued"], rng.randrange(3))
        )
        if rng.random() < 0.7:
            outcome = TaskOutcome(counters=Counters(peak_overflow=rng.randrange(2)))
            worker.commit_task(worker.claim_task(job.id, "small", "claim"), outcome, {})
        if rng.random() < 0.2:
            store.cancel_or_delete_job(job.id)
    jobs = store.list_jobs(JobQuery()).jobs
    for state, name, tags, complete in itertools.product(
        [None, "queued", "succeeded"], [None, "a", "c"], [[], ["x"], ["x", "y"]], [None, True, False]
    ):
        expected = [
            job
            for job in jobs
            if state in (None, job.state)
            and name in (None, job.name)
            and set(tags) <= set(job.tags)
            and complete in (None, job.complete)
        ]
        query, actual = JobQuery(state=state, name=name, tag=tags, complete=complete, limit=4), []
        while True:
            page = store.list_jobs(query)
            assert page.total == len(expected)
            actual, query.before = actual + page.jobs, page.next
            if not page.next:
                break
        assert actual == expected


def test_expired_upload_does_not_become_a_job(open_store):
    store = open_store(lease_s=0.5)
    session = upload_file(store, bytes(3 * 2**20))
    wait_until(lambda: store.delete_expired({}) or not store.connection.redis.keys("*data*"))
    with pytest.raises(RedisUnavailableError, match="Send it again"):
        asyncio.run(accept_job(session))
    assert store.connection.redis.keys() == []


def test_record_of_a_later_format_is_rejected(open_store, server):
    store = open_store()
    job = submit_job(store)
    server.redis.hset(f"hitmill:task:{job.id}", "version", FORMAT_VERSION + 1)
    with pytest.raises(ServiceError, match="later release"):
        store.get_task(job.id)
