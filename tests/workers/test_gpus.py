"""Binding workers to GPUs. The locks and processes are real; the CPU simulates the GPUs."""

import os
import subprocess

import pytest

from hitmill.devices.selection import get_gpu_uuids
from hitmill.workers.gpu_lock import list_candidate_gpus, restrict_visible_gpus
from support.jobs import assert_matches_library, make_random_hits, submit_hits
from support.service import HITMILL, make_environment, wait_until

HITS = make_random_hits(1000)


def test_replicas_lock_different_gpus_and_an_extra_one_waits_for_a_free_gpu(processes):
    (processes.directory / "gpus").write_text("GPU-a GPU-b")
    replicas = {name: processes.start_worker("--name", name, device="gpu") for name in ("one", "two")}
    api = processes.start_api()

    def get_worker_gpus():
        return {worker.name: worker.device.name for worker in api.client.workers()}

    initial_gpus = wait_until(lambda: len(actual := get_worker_gpus()) == 2 and actual)
    assert sorted(initial_gpus.values()) == ["GPU-a", "GPU-b"]
    processes.start_worker("--name", "spare", device="auto").wait_for_log("no GPU is free")
    replicas["one"].popen.kill()
    wait_until(lambda: get_worker_gpus() == {"two": initial_gpus["two"], "spare": initial_gpus["one"]})


def test_gpu_that_fails_its_self_test_serves_no_job(processes):
    (processes.directory / "gpus").write_text("GPU-bad")
    api = processes.start_api()
    job, worker = submit_hits(api, HITS), processes.start_worker(device="auto")
    assert worker.wait() == 1
    assert "refusing to serve: the GPU's clusters differ" in worker.read_log()
    assert job.status().state == "queued"


def test_device_error_restarts_the_consumer_and_retries_the_job(processes):
    worker, api = processes.start_worker(lease_s=3600), processes.start_api()
    job = submit_hits(api, HITS, "broken-device")
    assert_matches_library(job, HITS)
    assert job.status().attempts == 2
    worker.wait_for_log("consumer small-. exited with status 1")
    assert processes.start_process([*HITMILL, "worker", "--check"]).wait() == 0


def test_worker_with_an_absent_gpu_exits_instead_of_using_the_cpu(processes):
    command = [*HITMILL, "worker", "--device", f"gpu:{len(get_gpu_uuids())}"]
    completed = subprocess.run(
        command, env=make_environment(**processes.settings), capture_output=True, text=True
    )
    assert completed.returncode == 1
    assert "--device cpu" in completed.stderr
    assert processes.start_process([*HITMILL, "worker", "--check"]).wait() == 1


@pytest.mark.parametrize(
    ("device", "gpu_uuids", "expected"),
    [("auto", "", ""), ("auto", "ab", "ab"), ("cpu", "ab", ""), ("gpu", "ab", "ab"), ("gpu:1", "ab", "b")],
)
def test_candidate_gpus(device, gpu_uuids, expected):
    assert list(list_candidate_gpus(device, list(gpu_uuids))) == list(expected)


def test_gpu_index_counts_only_visible_gpus(monkeypatch):
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 3")
    restrict_visible_gpus(1)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3"
