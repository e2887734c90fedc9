"""A large job runs on all workers and has the same result as on one."""

import json
import os
import signal
from collections import Counter
from contextlib import closing, suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill.schemas.deployment import Deployment
from hitmill.simulate import tpc
from hitmill.simulate.repeat import repeat_events
from hitmill.store.jobs import Store
from hitmill.writers import write_table
from support.jobs import (
    assert_matches_library,
    encode_hits,
    get_totals,
    make_random_hits,
    misplace_row,
    submit_hits,
)
from support.service import ServiceProcesses, wait_until

HITS = make_random_hits(600_000)
DIGITS = tpc.simulate(0, tpc.Config(tracks=300))


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two-workers")
    with ServiceProcesses(
        directory, blob_url=directory / "blobs", part_bytes="200kB", lease_s=3600
    ) as two_workers:
        two_workers.workers = [two_workers.start_worker(), two_workers.start_worker()]
        two_workers.endpoint = two_workers.start_api()
        two_workers.endpoint.wait_for_workers(2)
        yield two_workers


def make_sliceable_hits(detector, is_sorted):
    """Return one record batch with enough rows for two slices. Unless ``is_sorted``, one row is misplaced."""
    hits = repeat_events(DIGITS, 1_100_000) if detector == "alice-tpc" else make_random_hits(1_100_000)
    return hits if is_sorted else misplace_row(hits)


def wait_until_only_input_and_result_remain(processes, job):
    status, directory = job.status(), processes.directory / "blobs" / job.id
    responses = [processes.endpoint.http.get(f"/v1/jobs/{job.id}/{table}") for table in status.tables]
    expected_bytes = sum(len(response.content) for response in responses)

    def count_stored_bytes():
        with suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in directory.iterdir() if path.name != "input-0")

    wait_until(lambda: count_stored_bytes() == expected_bytes, timeout_s=30)


def make_time_series():
    time = np.arange(len(HITS)) * 5 + np.random.default_rng(0).integers(0, 50, len(HITS))
    return HITS.drop_columns("event").append_column("time", pa.array(time))


@pytest.mark.parametrize(
    ("make_hits", "extension", "settings"),
    [
        (lambda: HITS, "arrow", {"max_clusters": 100, "mask": [(3, 3)]}),
        (make_time_series, "parquet", {"time_window": 500}),
        (lambda: DIGITS, "arrow", {"detector": "alice-tpc", "peaks": True}),
    ],
    ids=["events", "time", "tpc"],
)
def test_joined_parts_equal_the_result_of_one_worker(two_workers, tmp_path, make_hits, extension, settings):
    write_table(make_hits(), path := tmp_path / f"hits.{extension}")
    job = two_workers.endpoint.client.submit(path, **settings)
    assert_matches_library(job, path, **settings)
    assert (job.status().parts > 1, job.status().attempts) == (True, 1)
    wait_until_only_input_and_result_remain(two_workers, job)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("detector", ["pixel", "alice-tpc"])
def test_slices_of_a_mapped_input_equal_the_library(two_workers, detector, is_sorted):
    hits = make_sliceable_hits(detector, is_sorted)
    job = two_workers.endpoint.client.submit(hits, detector=detector)
    assert_matches_library(job, hits, detector=detector)
    with closing(Store(Deployment(redis_url=two_workers.redis.url))) as store:
        first_part = store.get_task(f"{job.id}.part-0")
    # Unsorted slices are replaced by parts that select their rows by value. Such pixel rows run as one task.
    is_split_again = not is_sorted and detector == "alice-tpc"
    is_slice = json.loads(first_part.arguments["part"])[0][1] is not None
    assert (job.status().attempts, first_part.lease, is_slice) == (1, 1 + is_split_again, not is_split_again)
    wait_until_only_input_and_result_remain(two_workers, job)


@pytest.mark.parametrize("noise_row_count", [100_000, 200_000], ids=["empty-first-parts", "no-clusters"])
def test_concatenated_parts_can_be_read_in_every_way(two_workers, noise_row_count):
    api, digits = two_workers.endpoint, repeat_events(DIGITS[:20_000], 200_000)
    charge = digits["charge"].to_numpy().copy()
    charge[:noise_row_count] = 1
    digits = digits.drop_columns("charge").append_column("charge", pa.array(charge))
    job = submit_hits(api, digits, detector="alice-tpc")
    expected = hitmill.cluster(digits, device="cpu", detector="alice-tpc").clusters
    assert job.result().clusters.equals(expected)
    assert job.status().parts > 2
    assert (len(expected) == 0) == (noise_row_count == len(digits))

    def get_clusters(**query):
        return pa.py_buffer(api.http.get(f"/v1/jobs/{job.id}/clusters", params=query).content)

    assert pa.ipc.open_stream(get_clusters()).read_all().equals(expected)
    assert pq.read_table(get_clusters(format="parquet")).equals(expected)
    offset = len(expected) // 2
    assert pa.ipc.open_stream(get_clusters(offset=offset)).read_all().equals(expected[offset:])


@pytest.mark.parametrize(
    ("lost_file", "format"), [("part-0-*", "arrow"), ("result-1-1", "parquet")], ids=["output", "hits"]
)
def test_job_survives_a_power_loss_that_corrupts_a_file_of_a_part(two_workers, lost_file, format):
    api, name = two_workers.endpoint, f"hold-a-part-{format}"
    response = api.http.post("/v1/jobs", content=encode_hits(HITS, format), params={"name": name})
    job = api.client.job(response.json()["id"])
    two_workers.wait_until_held(name)
    wait_until(lambda: job.status().progress >= (job.status().parts - 1.5) / (job.status().parts + 1))
    path = next((two_workers.directory / "blobs" / job.id).glob(lost_file))
    os.truncate(path, 100)
    os.utime(path, (0, 0))
    two_workers.release(name)
    assert_matches_library(job, HITS)
    wait_until_only_input_and_result_remain(two_workers, job)


def test_split_job_works_without_a_blob_store(two_workers):
    job = submit_hits(two_workers.start_api(blob_url=None), HITS)
    assert_matches_library(job, HITS)
    assert job.status().parts > 1
    assert not (two_workers.directory / "blobs" / job.id).exists()


def test_only_the_lost_part_is_retried_and_small_jobs_pass(two_workers):
    api, initial_totals = two_workers.endpoint, get_totals(two_workers.endpoint)
    job = submit_hits(api, HITS, "hold-a-part")
    consumer_pid = two_workers.wait_until_held("hold-a-part")
    assert_matches_library(submit_hits(api, HITS[:100]), HITS[:100])

    def count_finished_parts():
        records = [record for worker in two_workers.workers for record in worker.read_log_records()]
        return Counter(r["task"] for r in records if r.get("job") == job.id and r["action"] == "part")

    wait_until(lambda: len(count_finished_parts()) == job.status().parts - 1)
    assert 0 < job.status().progress < 1
    os.kill(consumer_pid, signal.SIGKILL)
    two_workers.release("hold-a-part")
    assert_matches_library(job, HITS)
    wait_until(lambda: len(count_finished_parts()) == job.status().parts)
    assert set(count_finished_parts().values()) == {1}
    assert (job.status().attempts, get_totals(api)["hits_in"] - initial_totals["hits_in"]) == (
        2,
        len(HITS) + 100,
    )


def test_invalid_data_in_one_part_fails_the_job_and_names_the_row(two_workers):
    charge = np.ones(len(HITS))
    charge[555_555] = -1
    with pytest.raises(hitmill.InputError, match="555555"):
        two_workers.endpoint.client.cluster(HITS.append_column("charge", pa.array(charge)))
