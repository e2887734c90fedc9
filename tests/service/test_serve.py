import signal
import socket
import subprocess

import httpx
import psutil
import pytest

from support.jobs import assert_matches_library, get_totals, make_random_hits, submit_hits
from support.service import HITMILL, TIMEOUT_S, has_exited, make_environment, run_server, wait_until

HITS = make_random_hits(50_000)


def list_descendants(service):
    return psutil.Process(service.process.pid).children(recursive=True)


def get_serve_error(*options, **variables):
    completed = subprocess.run(
        [*HITMILL, "serve", *map(str, options)],
        env=make_environment() | variables,
        capture_output=True,
        text=True,
    )
    assert completed.returncode in (1, 2)
    assert "Traceback" not in completed.stderr
    return completed.stderr


def test_serve_restarts_killed_processes_and_stops_all_on_sigterm(tmp_path):
    with run_server(tmp_path, lease_s=3600, api_processes=2) as service:
        first = submit_hits(service, HITS)
        for process in psutil.Process(service.process.pid).children():
            if process.name() != "sh":
                process.kill()
        assert_matches_library(service.client.submit(HITS), HITS)
        assert_matches_library(first, HITS)
        assert "Another `hitmill serve`" in get_serve_error("--port", 0, "--data-dir", service.directory)
        processes = list_descendants(service)
        service.process.signal_group(signal.SIGTERM)
        assert service.process.wait() == 0
        wait_until(lambda: all(map(has_exited, processes)))
        assert "ready to exit" in (service.directory / "redis/redis.log").read_text()


def test_sigkill_leaves_no_process_and_the_next_start_runs_the_jobs(tmp_path):
    directory = tmp_path / ("a directory whose path is too long for a socket " * 2)
    directory.mkdir()
    with run_server(directory, workers=0) as service:
        id, processes = submit_hits(service, HITS).id, list_descendants(service)
        service.process.popen.kill()
        service.process.wait()
        wait_until(lambda: all(map(has_exited, processes)))
    with run_server(directory) as service:
        assert_matches_library(service.client.job(id), HITS)
        assert get_totals(service)["succeeded"] == 1


def test_api_runs_several_processes_on_one_port(processes):
    api = processes.start_api(api_processes=2)
    job = submit_hits(api, HITS)
    first, second = (child for child in psutil.Process(api.process.pid).children() if child.name() != "sh")
    for suspended in (first, second):
        suspended.suspend()
        assert httpx.get(f"{api.url}/v1/jobs/{job.id}", trust_env=False, timeout=TIMEOUT_S).is_success
        suspended.resume()
    api.process.popen.terminate()
    assert api.process.wait() == 0
    assert all(map(has_exited, (first, second)))


def test_serve_uses_the_configured_redis(processes):
    with run_server(processes.directory, workers=0, redis_url=processes.redis.url) as service:
        job = submit_hits(service, HITS)
        assert processes.redis.redis.exists(f"hitmill:task:{job.id}")
        assert not (service.directory / "redis").exists()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PATH": ""}, "apt install redis-server"),
        ({"HITMILL_LEASE_S": "soon"}, "HITMILL_LEASE_S"),
        ({"HITMILL_REDIS_URL": "unix://{directory}/absent.sock"}, "HITMILL_REDIS_URL"),
    ],
)
def test_serve_reports_why_it_cannot_start(tmp_path, variables, message):
    variables = {name: value.format(directory=tmp_path) for name, value in variables.items()}
    assert message in get_serve_error("--port", 0, "--data-dir", tmp_path, **variables)


def test_serve_reports_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "--port" in get_serve_error("--port", listener.getsockname()[1], "--data-dir", tmp_path)
