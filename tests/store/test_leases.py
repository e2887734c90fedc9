"""The Celery messages, the fenced claim, the commit and the reaper."""

import json
import random

import pytest

from hitmill.schemas.jobs import JobQuery
from hitmill.store.errors import CapacityError
from hitmill.store.leases import Leases
from hitmill.store.records import MAX_SMALL_JOB_BYTES, JobSplit
from support.service import wait_until
from support.store import OUTCOME, ManualWorker, list_messages, submit_job


def reap_tasks(store, claim_timeout_s=0):
    store.run_operation("reap_tasks", expire_leases=True, claim_timeout_s=claim_timeout_s)


def test_each_task_is_one_message_on_its_queue_in_order(open_store):
    store = open_store()
    large, first, second = (submit_job(store, bytes(size)).id for size in (MAX_SMALL_JOB_BYTES + 1, 1, 1))
    assert (list_messages(store, "small"), list_messages(store, "large")) == ([first, second], [large])
    assert (store.get_totals().queue_lengths, store.get_totals().queue_length) == (
        {"small": 2, "large": 1},
        3,
    )
    store.cancel_or_delete_job(second)
    assert list_messages(store, "small") == [first]


def test_only_the_latest_lease_commits_and_the_job_counts_once(open_store):
    store = open_store()
    job, slow, fast = submit_job(store), ManualWorker(store, "slow"), ManualWorker(store, "fast")
    stale_task = slow.claim_next()
    slow.crash()
    task = fast.claim_next()
    assert not slow.commit_task(stale_task, OUTCOME, {})
    assert not slow.fail_task(stale_task, "late", "service")
    assert fast.commit_task(task, OUTCOME, {})
    assert fast.commit_task(task, OUTCOME, {})  # A retry after a lost response.
    assert not slow.commit_task(stale_task, OUTCOME, {})
    status, totals = store.get_task(job.id).to_job(), store.get_totals()
    assert (status.state, status.worker, status.attempts, status.complete) == ("succeeded", "fast", 2, False)
    assert (totals.succeeded, totals.hits_in, totals.cluster_overflow, totals.retries) == (1, 10, 1, 1)


def test_claim_is_idempotent_and_duplicate_message_claims_nothing(open_store):
    store = open_store()
    job, worker = submit_job(store, b"hits"), ManualWorker(store, "a")
    first, repeated = (worker.claim_task(job.id, "small", "claim-1") for _ in range(2))
    assert (first.lease, first.blobs) == (repeated.lease, repeated.blobs) == (1, [b"hits"])
    assert worker.claim_task(job.id, "small", "claim-2") is None


def test_reaper_resends_only_lost_messages(open_store, server):
    store = open_store()
    job_ids = [submit_job(store).id for _ in range(4)]
    reap_tasks(store)
    assert list_messages(store, "small") == job_ids
    for _ in range(2):
        server.redis.rpop("hitmill:small")
    reap_tasks(store, claim_timeout_s=3600)
    assert list_messages(store, "small") == job_ids[2:]
    for _ in range(2):
        reap_tasks(store)
        assert list_messages(store, "small") == job_ids
    server.redis.delete("hitmill:small")
    reap_tasks(store)
    assert list_messages(store, "small") == job_ids
    assert store.get_totals().retries == 0


def test_reaper_migrates_a_job_that_an_api_of_format_1_accepts_later(open_store, server):
    store, job_id = open_store(), "0" * 24
    submit_job(store)
    store.prepare()
    inputs = [{"field": "hits", "name": "a.csv", "format": None, "size": 8, "blob": None, "source": "/a.csv"}]
    spec = json.dumps({"kind": "cluster", "settings": {}, "files": False, "inputs": inputs})
    fields = {"version": 1, "id": job_id, "job": job_id, "number": 2, "action": "job", "spec": spec}
    server.redis.hset(
        f"hitmill:task:{job_id}", mapping=fields | {"lane": "large", "state": "queued", "created_at": 1}
    )
    server.redis.zadd("hitmill:ready:large", {job_id: 1})
    reap_tasks(store)
    assert ManualWorker(store, "a").claim_next(["large"]).to_job().name == "a.csv"
    assert not server.redis.exists("hitmill:ready:large")


def test_moved_task_keeps_its_attempt_count_and_cannot_commit_from_the_small_queue(open_store):
    store = open_store()
    job, worker = submit_job(store), ManualWorker(store, "a")
    small_task = worker.claim_next()
    assert worker.move_to_large_queue(small_task)
    assert not worker.commit_task(small_task, OUTCOME, {})
    assert worker.claim_task(job.id, "small", "stale-message") is None
    assert worker.commit_task(worker.claim_next(["large"]), OUTCOME, {})
    status = store.get_task(job.id).to_job()
    assert (status.queue, status.attempts, store.get_totals().retries) == ("large", 1, 0)


def test_consumer_crash_affects_only_its_task_and_a_deliberate_kill_costs_no_attempt(open_store):
    store = open_store()
    small, large = submit_job(store), submit_job(store, bytes(MAX_SMALL_JOB_BYTES + 1))
    worker = ManualWorker(store, "a")
    worker.claim_next()
    Leases(store, "a", "other-consumer").claim_task(large.id, "large", "claim")
    worker.recover_tasks(has_crashed=False)
    assert (worker.claim_next().id, store.get_task(small.id).to_job().attempts) == (small.id, 1)
    worker.recover_tasks(has_crashed=True)
    assert (worker.claim_next().lost_count, store.get_task(small.id).to_job().attempts) == (1, 2)
    assert (store.get_task(large.id).state, store.get_task(large.id).lease) == ("running", 1)


def test_worker_shutdown_requeues_its_task_without_limit(open_store):
    store = open_store()
    job, worker = submit_job(store), ManualWorker(store, "a")
    submit_job(store)
    for _ in range(5):
        assert worker.claim_next().id == job.id
        worker.unregister_worker()
    assert (store.get_task(job.id).state, store.get_task(job.id).lost_count) == ("queued", 0)


def test_parts_that_are_lost_together_fail_their_job_once(open_store):
    store = open_store()
    job, worker = submit_job(store), ManualWorker(store, "a")
    worker.split_job(worker.claim_next(), JobSplit([{}, {}]), {})
    for _ in range(3):
        assert [worker.claim_next().action for _ in range(2)] == ["part", "part"]
        worker.crash()
    assert (store.get_task(job.id).state, store.get_totals().failed, worker.claim_next()) == (
        "failed",
        1,
        None,
    )


def test_split_job_waits_for_its_parts_and_retries_only_the_lost_one(open_store):
    store = open_store()
    job, healthy, crashing = (
        submit_job(store),
        ManualWorker(store, "healthy"),
        ManualWorker(store, "crashing"),
    )
    assert healthy.split_job(healthy.claim_next(), JobSplit([{"part": 0}, {"part": 1}]), {})
    first, second = healthy.claim_next(), crashing.claim_next()
    assert healthy.commit_task(first, OUTCOME, {})
    assert healthy.claim_next() is None
    crashing.crash()
    retry = healthy.claim_next()
    assert (retry.id, retry.arguments) == (second.id, {"part": 1})
    assert healthy.commit_task(retry, OUTCOME, {})
    join = healthy.claim_next()
    assert (join.id, join.parts, join.state) == (job.id, 2, "running")
    assert healthy.commit_task(join, OUTCOME, {})
    assert store.get_totals().hits_in == 10


def test_accepted_jobs_finish_while_redis_is_full(open_store, server):
    store = open_store()
    jobs, worker = [submit_job(store) for _ in range(3)], ManualWorker(store, "a")
    server.redis.config_set("maxmemory", 1)
    with pytest.raises(CapacityError):
        submit_job(store)
    assert worker.commit_task(worker.claim_next(), OUTCOME, {"small/0": b"1"})
    assert worker.fail_task(worker.claim_next(), "no space", "service")
    assert store.cancel_or_delete_job(jobs[2].id).state == "cancelled"
    store.cancel_or_delete_job(jobs[0].id)
    assert [job.state for job in store.list_jobs(JobQuery()).jobs] == ["cancelled", "failed"]


@pytest.mark.parametrize("seed", range(5))
def test_each_job_finishes_once_and_leaves_no_key_in_any_order_of_events(open_store, server, seed):
    store, rng = open_store(keep_s=0.001), random.Random(seed)
    workers = [ManualWorker(store, name) for name in "abc"]
    job_ids, claims, finished_jobs = [], [], {}

    def end_attempt(worker, task, event):
        if event == "split" and task.action == "job" and not task.parts:
            worker.split_job(task, JobSplit([{}] * 3), {})
        elif event == "fail":
            worker.fail_task(task, "invalid", "input")
        elif event == "release":
            worker.release_task(task, "broken")
        elif event == "move":
            worker.move_to_large_queue(task)
        elif event == "shutdown":
            worker.unregister_worker()
        else:
            worker.commit_task(task, OUTCOME, {})

    for _ in range(400):
        rare_events = [
            "submit",
            "cancel",
            "crash",
            "shutdown",
            "fail",
            "release",
            "split",
            "move",
            "drop",
            "reap",
        ]
        event = rng.choice(rare_events + ["claim", "commit"] * 3)
        worker, queue = rng.choice(workers), rng.choice(["small", "large"])
        if event == "submit":
            job_ids.append(submit_job(store, key=str(len(job_ids)), tags=["tag"]).id)
        elif event == "claim":
            claims += [(worker, task) for task in [worker.claim_next([queue])] if task]
        elif event == "crash":
            worker.recover_tasks(has_crashed=rng.random() < 0.7)
        elif event == "drop":
            server.redis.rpop(f"hitmill:{queue}")
        elif event == "reap":
            reap_tasks(store)
        elif event == "cancel" and job_ids:
            store.cancel_or_delete_job(rng.choice(job_ids), cancel_only=True)
        elif claims:
            end_attempt(*rng.choice(claims[-4:]), event)
        messages = map(json.loads, server.redis.lrange(f"hitmill:{queue}", 0, -1))
        sequence_numbers = [int(message["properties"]["delivery_tag"]) for message in messages]
        assert sequence_numbers == sorted(sequence_numbers, reverse=True)
        for job in store.list_jobs(JobQuery(limit=500)).jobs:
            assert finished_jobs.get(job.id, job) == job
            if job.ended:
                finished_jobs[job.id] = job
    for worker in workers:
        worker.crash()
    while task := workers[0].claim_next() or reap_tasks(store) or workers[0].claim_next():
        assert workers[0].commit_task(task, OUTCOME, {})

    states, totals = [store.get_task(job_id).state for job_id in job_ids], store.get_totals()
    assert [totals.succeeded, totals.failed, totals.cancelled] == [
        states.count(state) for state in ("succeeded", "failed", "cancelled")
    ]
    assert totals.succeeded + totals.failed + totals.cancelled == len(job_ids)
    assert totals.hits_in == 10 * totals.succeeded
    wait_until(lambda: not store.delete_expired({}) and store.list_jobs(JobQuery()).total == 0)
    store.delete_garbage()
    assert server.redis.keys() == [b"hitmill:totals"]
