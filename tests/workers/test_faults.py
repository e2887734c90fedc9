"""A job that got a 202 finishes exactly once, whatever happens to the processes."""

import resource
import signal
import sys
import time

import psutil
import pytest
from celery import Celery

from hitmill.store.celery_app import TASK_NAME, get_broker_url
from hitmill.workers.app import SMALL_CONSUMER_COUNT
from support.jobs import (
    assert_matches_library,
    encode_hits,
    get_totals,
    list_job_directories,
    make_random_hits,
    submit_hits,
)
from support.service import has_exited, wait_until

SMALL_HITS, LARGE_HITS = make_random_hits(1000), make_random_hits(60_000)


def hold_job(processes, api, name="hold", hits=LARGE_HITS):
    """Return a job that a worker is running, and the consumer process that runs it."""
    job = submit_hits(api, hits, name)
    return job, psutil.Process(processes.wait_until_held(name))


def assert_succeeded_once(api, job, attempt_count, job_count=1):
    assert_matches_library(job, LARGE_HITS)
    assert job.status().attempts >= attempt_count
    assert (get_totals(api)["succeeded"], get_totals(api)["hits_in"]) == (
        job_count,
        job_count * len(LARGE_HITS),
    )


def test_killed_consumer_requeues_job_before_lease_expiry(processes):
    processes.start_worker(lease_s=3600)
    api = processes.start_api()
    job, consumer = hold_job(processes, api)
    consumer.kill()
    processes.release("hold")
    assert_succeeded_once(api, job, attempt_count=2)


def test_killed_worker_ends_its_consumers_and_another_runs_the_job(processes):
    worker, api = processes.start_worker(), processes.start_api()
    job, consumer = hold_job(processes, api)
    consumers = psutil.Process(worker.pid).children()
    worker.popen.kill()
    wait_until(lambda: all(map(has_exited, [consumer, *consumers])))
    processes.release("hold")
    processes.start_worker()
    assert_succeeded_once(api, job, attempt_count=2)
    api.wait_for_workers(1)


def test_sigterm_finishes_the_running_job_and_sigquit_requeues_it(processes):
    worker, api = processes.start_worker(lease_s=3600), processes.start_api()
    job, _ = hold_job(processes, api)
    queued_job = submit_hits(api, LARGE_HITS, "hold-too")
    worker.signal_group(signal.SIGTERM)
    worker.wait_for_log("stopping after the running tasks")
    processes.release("hold")
    assert worker.wait() == 0
    assert_succeeded_once(api, job, attempt_count=1)
    assert (job.status().attempts, queued_job.status().state, api.client.workers()) == (1, "queued", [])

    worker.start()
    processes.wait_until_held("hold-too")
    worker.signal_group(signal.SIGQUIT)
    assert worker.wait() == 0
    assert queued_job.status().state == "queued"
    processes.release("hold-too")
    worker.start()
    assert_succeeded_once(api, queued_job, attempt_count=2, job_count=2)


@pytest.mark.parametrize("suspended", ["worker", "consumer"])
def test_process_that_resumes_after_its_lease_changes_nothing(processes, suspended):
    worker, api = processes.start_worker("--name", "suspended"), processes.start_api()
    job, consumer = hold_job(processes, api)
    worker.signal_group(signal.SIGSTOP) if suspended == "worker" else consumer.suspend()
    processes.release("hold")
    processes.start_worker("--name", "other")
    status, files = job.wait(), sorted((processes.blob_directory / job.id).iterdir())
    worker.signal_group(signal.SIGCONT)
    worker.wait_for_log("aborted")
    assert job.status() == status
    wait_until(lambda: sorted((processes.blob_directory / job.id).iterdir()) == files)
    assert status.worker == "other"
    assert_succeeded_once(api, job, attempt_count=2)


def test_long_job_keeps_its_lease_while_the_api_and_redis_restart(processes):
    lease_s = 4
    processes.start_worker(lease_s=lease_s)
    api = processes.start_api(lease_s=lease_s)
    job, _ = hold_job(processes, api)
    queued_job = submit_hits(api, LARGE_HITS)
    wait_until(lambda: job.status().progress == 0.5)
    api.process.kill()
    time.sleep(lease_s * 1.25)
    processes.redis.kill()
    api.process.start()
    time.sleep(lease_s * 1.25)
    processes.redis.start()
    assert job.status().state == "running"
    processes.release("hold")
    assert_matches_library(queued_job, LARGE_HITS)
    assert_succeeded_once(api, job, attempt_count=1, job_count=2)
    assert job.status().attempts == 1
    assert_matches_library(submit_hits(api, SMALL_HITS), SMALL_HITS)


def test_job_that_kills_three_consumers_fails_and_the_next_one_runs(processes):
    processes.start_worker(lease_s=3600)
    api = processes.start_api()
    poison_job, harmless_job = submit_hits(api, SMALL_HITS, "poison"), submit_hits(api, SMALL_HITS)
    status = poison_job.wait()
    assert (status.state, status.attempts, status.error_kind) == ("failed", 3, "service")
    assert "3 attempts" in status.error
    assert "killed" in status.error
    assert_matches_library(harmless_job, SMALL_HITS)
    assert harmless_job.status().attempts == 1


def test_small_job_passes_a_large_one_and_cancelling_frees_the_worker(processes):
    processes.start_worker(lease_s=3600)
    api = processes.start_api()
    job, _ = hold_job(processes, api)
    queued_job = submit_hits(api, LARGE_HITS)
    assert_matches_library(submit_hits(api, SMALL_HITS), SMALL_HITS)
    assert (job.status().state, queued_job.status().state) == ("running", "queued")
    assert api.http.get(f"/v1/jobs/{job.id}/clusters").status_code == 409
    assert job.cancel().state == "cancelled"
    assert_matches_library(queued_job, LARGE_HITS)
    assert (job.status().state, job.status().tables, get_totals(api)["cancelled"]) == ("cancelled", [], 1)

    # A job that blocks the interpreter is killed. It leaves no partial result and costs no other attempt.
    small_job, _ = hold_job(processes, api, "hold-small", SMALL_HITS)
    blocked_job, consumer = hold_job(processes, api, "hold-interpreter")
    queued_job = submit_hits(api, LARGE_HITS)
    blocked_job.cancel()
    assert_matches_library(queued_job, LARGE_HITS)
    assert has_exited(consumer)
    assert [path.name for path in (processes.blob_directory / blocked_job.id).iterdir()] == ["input-0"]
    processes.release("hold-small")
    assert (small_job.wait().attempts, queued_job.status().attempts, get_totals(api)["retries"]) == (1, 1, 0)

    # A job that is deleted before its worker notices leaves no directory.
    deleted_job, _ = hold_job(processes, api, "hold-unresponsive")
    deleted_job.delete()
    processes.release("hold-unresponsive")
    assert_matches_library(submit_hits(api, LARGE_HITS), LARGE_HITS)
    assert deleted_job.id not in list_job_directories(processes.blob_directory)


def test_job_that_overruns_the_small_queue_moves_to_the_large_one(processes):
    processes.start_worker(lease_s=3600, small_job_timeout_s=2)
    api = processes.start_api()
    names = [f"hold-unresponsive-{index}" for index in range(SMALL_CONSUMER_COUNT)]
    slow_jobs = [hold_job(processes, api, name, SMALL_HITS)[0] for name in names]
    assert_matches_library(submit_hits(api, SMALL_HITS), SMALL_HITS)
    wait_until(lambda: all(job.status().queue == "large" for job in slow_jobs))
    for name in names:
        processes.release(name)
    for job in slow_jobs:
        assert_matches_library(job, SMALL_HITS)
        assert job.status().attempts == 1


def test_accepted_jobs_finish_with_redis_full_and_all_messages_lost(processes):
    api = processes.start_api(blob_url=None)
    small_job, large_job = submit_hits(api, SMALL_HITS), submit_hits(api, LARGE_HITS)
    assert processes.redis.redis.delete("hitmill:small", "hitmill:large") == 2
    processes.redis.redis.config_set("maxmemory", 1)
    worker = processes.start_worker(blob_url=None)
    assert_matches_library(small_job, SMALL_HITS)
    assert (large_job.wait().state, large_job.status().error_kind) == ("failed", "service")
    assert "Redis is full" in large_job.status().error
    processes.redis.redis.config_set("maxmemory", 0)
    assert_matches_library(api.client.submit(LARGE_HITS), LARGE_HITS)
    assert worker.popen.poll() is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit the file size of another process")
def test_full_disk_fails_the_job_and_leaves_no_partial_file(processes):
    processes.start_worker(lease_s=3600)
    api = processes.start_api()
    assert_matches_library(submit_hits(api, LARGE_HITS), LARGE_HITS)
    job, consumer = hold_job(processes, api)
    for pid in (consumer.pid, api.process.pid):
        psutil.Process(pid).rlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
    processes.release("hold")
    assert "disk is full" in job.wait().error
    assert [path.name for path in (processes.blob_directory / job.id).iterdir()] == ["input-0"]
    assert api.http.post("/v1/jobs", content=bytes(10**6)).status_code == 429
    assert len(list_job_directories(processes.blob_directory)) == 2

    # Redis's own file is truncated in the middle of a job, which therefore gets no 202.
    processes.redis.redis.config_set("appendfsync", "always")
    max_size = max(path.stat().st_size for path in processes.directory.rglob("*.aof")) + 50_000
    psutil.Process(processes.redis.pid).rlimit(resource.RLIMIT_FSIZE, (max_size, resource.RLIM_INFINITY))
    assert api.http.post("/v1/jobs", content=bytes(200_000)).status_code == 503
    processes.redis.kill()
    processes.redis.start()
    assert get_totals(api)["submitted"] == 2
    assert_matches_library(submit_hits(api, SMALL_HITS), SMALL_HITS)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit the file size of another process")
def test_jobs_wait_while_redis_cannot_write_its_file(processes):
    processes.redis.ignore_file_size_signal()
    processes.start_worker(lease_s=3600)
    api, redis_process = processes.start_api(), psutil.Process(processes.redis.pid)
    held_job, _ = hold_job(processes, api)
    redis_process.rlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    body, headers = encode_hits(SMALL_HITS), {"Idempotency-Key": "key"}
    assert api.http.post("/v1/jobs", content=body, headers=headers).status_code == 503
    processes.release("hold")
    assert api.http.post("/v1/jobs", content=body, headers=headers).status_code == 503
    redis_process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert (held_job.wait().state, held_job.status().attempts) == ("succeeded", 1)
    assert_matches_library(api.client.submit(SMALL_HITS), SMALL_HITS)


def test_celery_inspect_shows_the_running_task_and_the_task_counts(processes):
    processes.start_worker("--name", "node", lease_s=3600)
    api = processes.start_api()
    job, _ = hold_job(processes, api)
    for _ in range(5):
        submit_hits(api, SMALL_HITS).wait()
    with Celery(broker=get_broker_url(processes.redis.url), set_as_current=False) as app:
        inspector = app.control.inspect(timeout=5, limit=1 + SMALL_CONSUMER_COUNT)
        statistics = wait_until(lambda: len(nodes := inspector.stats() or {}) == inspector.limit and nodes)
        assert [task["id"] for task in inspector.active()["large@node"]] == [job.id]
    assert sum(node["total"].get(TASK_NAME, 0) for node in statistics.values()) >= 6
