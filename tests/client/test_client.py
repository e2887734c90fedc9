import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import hitmill
from hitmill.schemas.columns import ColumnMappingError
from hitmill.simulate import segments, tpc
from hitmill.writers import write_table
from support.jobs import assert_matches_library, assert_same_result, get_totals, make_random_hits
from support.service import make_environment

HITS = make_random_hits(2000)


@pytest.mark.parametrize(
    ("hits", "settings"),
    [
        (HITS, {}),
        (HITS.to_pandas(), {"connectivity": 4, "min_size": np.int16(2), "shape": True, "max_clusters": None}),
        (HITS.to_pydict() | {"charge": [1, 2] * 1000}, {"mask": [(1, 1), (2, 3)], "min_charge": 1.5}),
        (HITS.rename_columns(["spill", "u", "v"]), {"columns": {"event": "spill", "x": "u", "y": "v"}}),
        (HITS, {"max_clusters": 20}),
        (HITS[:0], {}),
        (make_random_hits(1_500_000), {}),
    ],
    ids=["table", "frame", "mask", "columns", "overflow", "empty", "large"],
)
def test_result_equals_the_library_result(service, hits, settings):
    actual, expected = service.client.cluster(hits, **settings), hitmill.cluster(hits, **settings)
    assert_same_result(actual, expected)
    assert actual.complete == expected.complete
    assert actual.modules.equals(expected.modules)


def test_files_are_uploaded_alone_or_as_a_run(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [tmp_path / 'a "1".csv.gz', "~b.parquet"]
    write_table(HITS[:1000], paths[0])
    write_table(HITS[1000:], paths[1])
    write_table(HITS[:5].select(["x", "y"]), mask := tmp_path / "mask.csv")
    assert_matches_library(service.client.submit(paths[0]), paths[0])
    assert_matches_library(service.client.submit(paths, mask=mask), paths, mask=mask)


def test_tpc_peaks_and_overflow_locations_are_returned(service):
    digits = tpc.simulate(0, tpc.Config())
    settings = {"detector": "alice-tpc", "peaks": True, "max_peaks": 10}
    job = service.client.submit(digits, **settings)
    assert_matches_library(job, digits, **settings)
    status = job.status()
    assert (status.complete, status.tables) == (False, ["clusters", "peaks"])
    assert (status.counters.overflows[0].kind, status.counters.overflows[0].capacity) == ("peak", 10)
    assert service.http.get(f"/v1/jobs/{job.id}/peaks").status_code == 200


def test_resolve_result_equals_the_library_result(service):
    inputs = segments.generate(0, 500)
    job = service.client.submit_resolve(*inputs, magnetic_field_t=0.2)
    actual, expected = job.result(), hitmill.resolve(*inputs, magnetic_field_t=0.2)
    assert actual.tracks.equals(expected.tracks, check_metadata=True)
    assert actual.counters == expected.counters
    assert len(service.http.get(f"/v1/jobs/{job.id}/tracks?format=json").json()) == len(expected.tracks)


@pytest.mark.parametrize(
    ("hits", "settings", "message"),
    [
        ({"x": [1], "y": [1], "charge": [-1]}, {}, "charge"),
        ({"x": [1]}, {}, "y"),
        (HITS, {"min_sise": 2}, "min_size"),
        ("absent.csv", {}, "absent.csv"),
    ],
)
def test_bad_input_raises_input_error(service, hits, settings, message):
    with pytest.raises(hitmill.InputError, match=message):
        service.client.cluster(hits, **settings)


def test_one_client_serves_many_threads(service):
    inputs = [make_random_hits(100 + seed, seed) for seed in range(40)]
    with ThreadPoolExecutor(8) as pool:
        for hits, actual in zip(inputs, pool.map(service.client.cluster, inputs), strict=True):
            assert_same_result(actual, hitmill.cluster(hits))


def test_forked_process_does_not_share_its_parents_connection(service):
    script = """
import os, sys, hitmill
client = hitmill.Client(sys.argv[1])
client.jobs()
limit = 1 if os.fork() else 2
assert all(len(client.jobs(limit=limit).jobs) == limit for _ in range(50))
sys.exit(limit == 1 and os.waitstatus_to_exitcode(os.wait()[1]))
"""
    for _ in range(2):
        service.client.cluster(HITS)
    subprocess.run(
        [sys.executable, "-c", script, service.url], env=make_environment(), check=True, timeout=200
    )


def test_closed_port_raises_service_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        client = hitmill.Client(f"127.0.0.1:{unused.getsockname()[1]}", retry_s=0.1)
        with pytest.raises(hitmill.ServiceError, match="cannot reach"):
            client.cluster(HITS)


def test_wait_timeout_full_queue_retry_and_wrong_token(processes):
    api = processes.start_api(max_queued_jobs=1, api_token="secret")
    job = api.client.submit(HITS)
    with pytest.raises(TimeoutError):
        job.result(timeout_s=0.05)
    with hitmill.Client(api.url, "wrong") as unauthorized, pytest.raises(hitmill.ServiceError, match="401"):
        unauthorized.submit(make_random_hits(1_500_000))
    with ThreadPoolExecutor(1) as pool:
        with (
            hitmill.Client(api.url, "secret", retry_s=0) as no_retry,
            pytest.raises(hitmill.ServiceError, match="429"),
        ):
            no_retry.submit(HITS)
        second = pool.submit(api.client.submit, HITS)
        job.cancel()
        assert second.result().status().state == "queued"
    with pytest.raises(hitmill.ServiceError, match="cancelled"):
        job.result()


@contextmanager
def run_proxy_dropping_first_response(port):
    def copy_bytes(source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def serve_connections():
        for drop_response in (True, False):
            with (
                listener.accept()[0] as client_socket,
                socket.create_connection(("127.0.0.1", port)) as server_socket,
            ):
                (forward := threading.Thread(target=copy_bytes, args=(client_socket, server_socket))).start()
                if drop_response:
                    server_socket.recv(1)
                    client_socket.shutdown(socket.SHUT_RDWR)
                else:
                    copy_bytes(server_socket, client_socket)
                forward.join()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve_connections, daemon=True)).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.join()


def test_lost_response_creates_no_second_job(service):
    before = get_totals(service)["submitted"]
    with run_proxy_dropping_first_response(service.port) as url, hitmill.Client(url) as client:
        assert_same_result(client.cluster(HITS), hitmill.cluster(HITS))
    assert get_totals(service)["submitted"] == before + 1


def test_closed_idle_connection_is_replaced_without_a_retry(processes):
    api = processes.start_api()
    with hitmill.Client(api.url, retry_s=0) as client:
        job = client.submit(HITS)
        api.process.kill()
        api.process.start()
        api.process.wait_for_log("listening")
        assert job.status().state == "queued"


def test_program_with_many_open_files_can_send_a_large_body(service):
    script = """
import os, resource, sys, hitmill, numpy
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
files = [os.dup(1) for _ in range(1024)]
x = numpy.arange(2_200_000)
hitmill.Client(sys.argv[1]).submit({"x": x, "y": x}).delete()
"""
    subprocess.run(
        [sys.executable, "-c", script, service.url], env=make_environment(), check=True, timeout=200
    )


def test_progress_that_raises_cancels_the_job(processes):
    def raise_timeout(fraction):
        raise TimeoutError

    client = processes.start_api().client
    with pytest.raises(TimeoutError):
        client.cluster(HITS, progress=raise_timeout)
    assert [job.state for job in client.jobs().jobs] == ["cancelled"]


def test_job_does_not_make_the_client_import_pandas(service, tmp_path):
    write_table(HITS, path := tmp_path / "hits.arrow")
    script = "import sys, hitmill; hitmill.Client(sys.argv[1]).cluster(sys.argv[2]); print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", script, service.url, path], env=make_environment()
    )
    assert b"pandas" not in modules.split()


def test_labels_are_writable_and_request_parameters_are_not_settings(service):
    assert service.client.cluster(HITS).labels.flags.writeable
    for name in ("tag", "wait", "filename", "device", "threads"):
        with pytest.raises(hitmill.InputError, match=f"no setting '{name}'|worker --{name}"):
            service.client.cluster(HITS, **{name: "1"})


def test_labels_false_transfers_no_labels(service):
    job = service.client.submit(HITS, labels=False)
    result, expected = job.result(), hitmill.cluster(HITS)
    assert (result.labels, job.status().tables) == (None, ["clusters"])
    assert result.clusters.equals(expected.clusters)
    assert result.modules.equals(expected.modules)


def test_jobs_are_selected_by_state_name_and_tag(processes):
    client = processes.start_api().client
    first = client.submit(HITS, name="run 1&é", tags=["a", "b c"])
    second = client.submit(HITS, name="run 2", tags="b c")
    third = client.submit_resolve(*segments.generate(0, 5), name="run 2")
    second.cancel()

    def select_ids(**filters):
        return [job.id for job in client.jobs(**filters).jobs]

    assert (first.status().name, first.status().tags) == ("run 1&é", ["a", "b c"])
    assert select_ids(name="run 1&é") == select_ids(tag=["a", "b c"]) == [first.id]
    assert select_ids(name="run 2") == [third.id, second.id]
    assert select_ids(tag="b c") == [second.id, first.id]
    assert select_ids(tag="b c", state="cancelled") == [second.id]


def test_rerun_changes_settings_and_keeps_the_input(service):
    hits, columns = HITS.rename_columns(["spill", "x", "y"]), {"event": "spill"}
    first = service.client.submit(hits, columns=columns, min_size=2, mask=[(1, 1)], name="run", tags=["a"])
    second = first.rerun(connectivity=4, min_size=None, mask=[(2, 3)])
    first.delete()
    expected = hitmill.cluster(hits, columns=columns, connectivity=4, mask=[(2, 3)])
    assert_same_result(second.result(), expected)
    assert second.result().modules.equals(expected.modules)
    assert (second.status().name, second.status().tags) == ("run", ["a"])
    third = second.rerun(mask=None, labels=False, name="unmasked")
    assert third.result().clusters.equals(hitmill.cluster(hits, columns=columns, connectivity=4).clusters)
    assert (third.result().labels, third.status().name) == (None, "unmasked")


def test_column_error_and_unused_columns_equal_the_library_ones(service):
    hits = {"event": [0, 0], "x": [1, 2], "y": [1, 1], "amp": [0.5, 2.5]}
    with pytest.raises(hitmill.InputError) as expected:
        hitmill.cluster(hits)
    with pytest.raises(ColumnMappingError) as raised:
        service.client.cluster(hits)
    assert raised.value.details.open_roles == expected.value.details.open_roles == ["charge"]
    assert 'columns={"charge": NAME}' in str(raised.value)
    assert service.client.cluster(hits, columns={"charge": None}).unused_columns == ["amp"]


def test_frames_mask_and_calibration_may_be_arrays(service):
    rng = np.random.default_rng(0)
    frames = rng.integers(1, 99, (3, 8, 8)) * (rng.random((3, 8, 8)) < 0.2)
    calibration = {name: rng.uniform(1, 2, (8, 8)) for name in "abct"}
    settings = {"format": "frames", "mask": rng.random((8, 8)) < 0.3, "calibration": calibration}
    expected = hitmill.cluster(frames, **settings)
    assert expected.counters.hits_masked > 0
    assert_same_result(service.client.cluster(frames, **settings), expected)
