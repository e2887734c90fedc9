"""Writes ``format_1.tar.xz``: a data directory of the last release with record format 1 (commit 6f873b2).

Run it on a checkout of that commit: ``PYTHONPATH=CHECKOUT/src:CHECKOUT/tests python make_format_1.py``.
The files in the archive's ``responses`` are what that release's API returned for each job.
"""

import json
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import redis

from support import jobs, service

CENTURY_S = 100 * 365 * 86400


def make_hits(hit_count):
    """Periodic hits, so that the archive is small."""
    index = np.arange(hit_count)
    return pa.table({"event": index // 500, "x": index % 10 * 3 // 2, "y": index % 500 // 10 * 4 // 3})


def write_jobs(directory):
    small_hits, large_hits = make_hits(100), make_hits(12_000)
    with service.serving(directory, workers=0, keep_s=CENTURY_S, lease_s=3600) as api:
        redis_url = f"unix://{api.folder}/redis/redis.sock"
        environment = service.environment(
            redis_url=redis_url, blob_url=api.folder / "blobs", part_bytes="100kB", lease_s=30, threads=1
        )
        script = Path(service.__file__).with_name("rigged_worker.py")
        workers = [
            service.Process(
                [sys.executable, "-P", script, directory, "worker", "--name", name],
                directory / f"{name}.log",
                environment,
            )
            for name in ("first", "second")
        ]
        api.wait_for_workers(2)
        small_job = jobs.post(api, small_hits, "done-small", min_size=2)
        small_job.wait()
        assert api.http.get(f"/v1/jobs/{small_job.id}/plots?wait=200").is_success
        jobs.post(api, large_hits, "done-large").wait()
        jobs.post(api, small_hits, "overflow", max_clusters=1).wait()
        jobs.post(api, small_hits.drop_columns("y"), "failed").wait()
        split_job = jobs.post(api, large_hits, "hold-a-part")
        service.until(lambda: split_job.status().progress > 0 and (directory / "hold-a-part.held").exists())
        for worker in workers:
            worker.signal_group(signal.SIGKILL)
        jobs.post(api, small_hits, "cancelled").cancel()
        jobs.post(api, large_hits, "queued-large")
        headers = {"Idempotency-Key": "key-1"}
        api.http.post("/v1/jobs?name=queued-small", content=jobs.as_bytes(small_hits), headers=headers)

        (directory / "responses").mkdir()
        for job in api.http.get("/v1/jobs").json()["jobs"]:
            (directory / f"responses/{job['name']}.json").write_text(json.dumps(job))
            for table in job["tables"]:
                content = api.http.get(f"/v1/jobs/{job['id']}/{table}").content
                (directory / f"responses/{job['name']}.{table}.arrows").write_bytes(content)
        for name, hits in (("small", small_hits), ("large", large_hits)):
            (directory / f"{name}.arrows").write_bytes(jobs.as_bytes(hits))
        with redis.Redis.from_url(redis_url) as server:  # The rewrite drops the log's history.
            server.delete("hitmill:worker-info", "hitmill:workers", "hitmill:celery")
            server.bgrewriteaof()
            service.until(lambda: not server.info("persistence")["aof_rewrite_in_progress"])


def strip_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_jobs(Path(name))
        with tarfile.open(Path(__file__).with_name("format_1.tar.xz"), "w:xz") as archive:
            for member in (
                "data/blobs",
                "data/redis/appendonlydir",
                "responses",
                "small.arrows",
                "large.arrows",
            ):
                archive.add(Path(name) / member, member, filter=strip_owner)
