"""Inputs for service tests, and the assertion that the service and the library agree."""

import numpy as np
import pyarrow as pa

import hitmill
from hitmill.writers import encode_table


def make_random_hits(hit_count, seed=0):
    """Return hits of 24 bytes each, so that 50,000 make a large job."""
    x, y = np.random.default_rng(seed).integers(0, 40, (2, hit_count))
    return pa.table({"event": np.arange(hit_count) // 200, "x": x, "y": y})


def misplace_row(hits):
    """Move one early row to near the end, where no sample finds it."""
    rows = np.arange(len(hits))
    return hits.take(np.insert(np.delete(rows, 7), len(hits) - 1007, 7))


def encode_hits(table, format="arrow"):
    return b"".join(encode_table(table, format))


def assert_same_result(actual, expected):
    assert actual.clusters.equals(expected.clusters, check_metadata=True)
    assert actual.counters == expected.counters
    assert actual.columns == expected.columns
    assert (actual.peaks is None) == (expected.peaks is None)
    assert actual.peaks is None or actual.peaks.equals(expected.peaks)
    if expected.labels is None:
        assert actual.labels is None
    else:
        np.testing.assert_array_equal(actual.labels, expected.labels, strict=True)


def assert_matches_library(job, hits, **settings):
    assert_same_result(job.result(), hitmill.cluster(hits, device="cpu", **settings))


def submit_hits(api, hits, name="hits", **query):
    """Submit over plain HTTP, under a name that can trigger a fault of ``support.fault_injection_worker``."""
    response = api.http.post("/v1/jobs", content=encode_hits(hits), params={"name": name, **query})
    assert response.status_code == 202, response.text
    return api.client.job(response.json()["id"])


def get_totals(api):
    return api.http.get("/v1/totals").json()


def list_job_directories(blob_directory):
    return sorted(path.name for path in blob_directory.iterdir() if path.is_dir())
