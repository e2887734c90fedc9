"""Streams on the real service. The reference is the whole run in one library call."""

import signal
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import hitmill
from hitmill.readers import Upload
from hitmill.service import stream_output
from hitmill.simulate.timepix3 import generate_words
from hitmill.store.records import Blob
from hitmill.store.stream_records import SegmentIndex
from hitmill.store.stream_segments import decode_segment, encode_segment
from hitmill.writers import encode_table
from support.batches import assert_same_result
from support.service import wait_until


def generate_run(hit_count, batch_count):
    """Return a raw run, and its bytes in batches that are cut inside words."""
    data = np.concatenate(list(generate_words(1, hit_count))).tobytes()
    size = len(data) // batch_count | 1
    return data, [data[start : start + size] for start in range(0, len(data), size)]


def create_events(*events):
    return {name: np.array(events, np.uint16) for name in ("event", "x", "y")}


def assert_same_as_one_call(result, hits, **settings):
    assert_same_result(result, hitmill.cluster(hits, labels=False, **settings))


def test_shuffled_and_repeated_batches_equal_one_call(service):
    data, batches = generate_run(100_000, 40)
    mask = [(100, 100), (7, 9)]
    with service.client.open_stream(mask=mask, look_ahead=1e6, max_lateness=1e6) as stream:
        for number in np.random.default_rng(0).permutation(2 * len(batches)) // 2:
            stream.send(batches[number], int(number))
    streamed = pa.concat_tables(stream.iterate_clusters())
    assert_same_as_one_call(result := stream.result(), Upload(data), mask=mask)
    assert_same_as_one_call(replace(result, clusters=streamed), Upload(data), mask=mask)
    job = stream.status()
    assert (job.kind, job.complete, job.stream.received_count) == ("stream", True, len(batches))
    assert stream.fetch_image().counts.sum() == len(streamed)
    directory = service.directory / "blobs" / stream.id
    wait_until(lambda: not list(directory.glob("stream-*")), "the deletion of the intermediate blobs", 30)


def test_closed_rows_can_be_fetched_from_any_offset_while_the_stream_is_open(service):
    stream = service.client.open_stream()
    assert stream.fetch_clusters().num_rows == 0
    for event in range(36):  # More segments than one page of the index holds.
        stream.send(create_events(event, event + 1))
        assert stream.fetch_clusters(event, wait_s=30)["event"].to_pylist() == [event]
    assert stream.fetch_clusters(3)["event"][0].as_py() == 3
    assert stream.status().stream.counters.clusters == 36
    url = f"/v1/jobs/{stream.id}"
    assert service.http.get(f"{url}/clusters").status_code == 409
    assert len(service.http.get(f"{url}/clusters?offset=34&format=csv").text.splitlines()) == 3
    assert service.http.post(f"{url}/rerun").status_code == 409
    stream.close()
    assert stream.result().clusters["size"].to_pylist() == [1, *[2] * 35, 1]
    assert len(list(pa.ipc.open_stream(service.http.get(f"{url}/clusters").content))) == 1
    assert stream.fetch_clusters(35)["event"].to_pylist() == [35, 36]


@pytest.mark.parametrize("offset", range(14))
def test_page_reads_no_record_batch_after_its_last_row(monkeypatch, offset):
    monkeypatch.setattr(stream_output, "MAX_PAGE_ROWS", 4)
    table = pa.table({"row": range(12)})
    batches = iter(table.to_batches(3))
    page = stream_output.read_page(pa.RecordBatchReader.from_batches(table.schema, batches), offset)
    assert page["row"].to_pylist() == list(range(12))[offset : offset + 4]
    assert [batch["row"][0].as_py() for batch in batches] == [row for row in (3, 6, 9) if row >= offset + 4]


def test_clusters_wait_in_blobs_behind_one_that_never_ends(service):
    times = np.arange(4000) * 10.0
    hits = {"x": np.tile(np.uint16([0, 5, 0, 9]), 1000), "y": np.zeros(4000, np.uint16), "time": times}
    with service.client.open_stream(time_window=25, max_lateness=0) as stream:
        for start in range(0, 4000, 1000):
            stream.send({name: values[start : start + 1000] for name, values in hits.items()})
            wait_until(lambda count=start: stream.status().stream.counters.hits_in > count)
        assert stream.fetch_clusters().num_rows == 0
        directory = service.directory / "blobs" / stream.id
        wait_until(lambda: list(directory.glob("stream-held-*")), "the checkpoint's results", 30)
    assert_same_as_one_call(stream.result(), hits, time_window=25)


def test_missing_rows_of_an_open_stream_get_503(service):
    stream = service.client.open_stream()
    stream.send(create_events(1, 2))
    assert len(stream.fetch_clusters(wait_s=30)) == 1
    for path in (service.directory / "blobs" / stream.id).glob("stream-rows-*"):
        path.unlink()
    assert service.http.get(f"/v1/jobs/{stream.id}/clusters?offset=0").status_code == 503
    stream.cancel()


def test_stream_without_batches_has_an_empty_table(service):
    with service.client.open_stream(format="tpx3") as stream:
        pass
    assert_same_as_one_call(stream.result(), Upload(b""), format="tpx3")


def test_conflicting_requests_are_rejected_and_a_missing_batch_is_named(service):
    response = service.http.post("/v1/streams")
    assert response.status_code == 201
    stream = service.client.stream(response.json()["id"])
    stream.send(create_events(5), 1)
    with pytest.raises(hitmill.ServiceError, match=r"409 .* other bytes"):
        stream.send(create_events(6), 1)
    with pytest.raises(hitmill.ServiceError, match=r"409 .* batch 1 has been stored"):
        stream.close(1)
    assert stream.close(2).stream.missing_batch == 0
    with pytest.raises(hitmill.ServiceError, match=r"409 .* closed with batch_count=2"):
        stream.send(create_events(7), 2)
    stream.send(create_events(4), 0)
    assert stream.result().clusters["event"].to_pylist() == [4, 5]
    assert service.http.post("/v1/streams?max_lateness=-1").status_code == 422


def test_late_hit_fails_the_stream_and_keeps_the_earlier_rows(service):
    stream = service.client.open_stream()
    stream.send(create_events(1, 2))
    assert len(stream.fetch_clusters(wait_s=30)) == 1
    stream.send(create_events(1))
    assert stream.wait().error_kind == "input"
    assert len(stream.fetch_clusters()) == 1
    with pytest.raises(hitmill.InputError, match="cannot go back"):
        stream.send(create_events(3))


def test_abandoned_stream_ends_with_what_it_has(service):
    stream = service.client.open_stream(idle_timeout_s=2)
    stream.send(create_events(1, 2), 0)
    stream.send(create_events(9), 2)
    result = stream.result()
    assert result.clusters["event"].to_pylist() == [1, 2]
    assert "abandoned" in result.warnings[0]
    assert "Batch 1 never arrived" in result.warnings[0]
    assert stream.status().complete is False


def test_accepted_batches_survive_kills_and_count_once(processes):
    data, batches = generate_run(60_000, 12)
    api = processes.start_api(max_stream_waiting_bytes=len(batches[0]))
    worker = processes.start_worker()
    stream = api.client.open_stream(look_ahead=0, max_lateness=1e6)

    def put_batch(number):
        return api.http.put(f"/v1/streams/{stream.id}/batches/{number}", content=batches[number]).status_code

    assert [put_batch(number) for number in (1, 2, 3, 0)] == [202, 202, 429, 202]
    assert len(stream.fetch_clusters(wait_s=30) or next(stream.iterate_clusters()))
    for number in range(3, 6):
        stream.send(batches[number], number)
    # The task is killed after it has published the rows of batch 6, and before its checkpoint.
    wait_until(lambda: stream.status().stream.waiting_bytes == 0)
    (processes.directory / "hold-checkpoint").touch()
    stream.send(batches[6])
    processes.wait_until_held("checkpoint")
    (processes.directory / "hold-checkpoint").unlink()
    stream.send(batches[7])
    for process in (worker, api.process, processes.redis):
        process.signal_group(signal.SIGKILL)
        process.kill()
    for process in (processes.redis, worker, api.process):
        process.start()
    api.process.wait_for_log("listening")
    for number in range(7, len(batches)):
        stream.send(batches[number], number)
    stream.close()
    assert_same_as_one_call(stream.result(), Upload(data))
    assert stream.status().attempts > 1
    assert processes.redis.redis.hget("hitmill:totals", "hits_in") == b"60000"


@pytest.mark.parametrize("is_cancelled", [False, True], ids=["failed", "cancelled"])
def test_unsuccessful_stream_deletes_its_unframed_batches(service, is_cancelled):
    stream = service.client.open_stream()
    stream.send(create_events(1, 2), 0)
    assert len(stream.fetch_clusters(wait_s=30)) == 1
    stream.send(create_events(9), 5)
    if is_cancelled:
        stream.cancel()
    else:
        stream.send(create_events(1), 1)
    directory = service.directory / "blobs" / stream.id
    wait_until(lambda: not list(directory.glob("stream-batch-*")), "the deletion of the batches", 10)
    assert stream.status().stream.waiting_bytes == 0
    assert len(stream.fetch_clusters()) == 1


def test_batch_gets_429_on_a_full_disk_and_413_only_above_the_fixed_limit(processes):
    api = processes.start_api(max_upload_bytes=2**21)
    stream_id = api.client.open_stream().id
    full_api = processes.start_api(max_upload_bytes=2**21, min_free_bytes=2**60)
    url = f"/v1/streams/{stream_id}/batches/0"
    assert full_api.http.put(url, content=bytes(2**19)).status_code == 429
    assert full_api.http.put(url, content=iter([bytes(2**19)])).status_code == 429
    assert full_api.http.put(url, content=bytes(2**21 + 1)).status_code == 413
    assert api.http.put(url, content=bytes(2**19)).status_code == 202


def test_segment_index_finds_every_row_and_stays_small():
    pages, index = {}, SegmentIndex()

    def save_page(data):
        pages[name := str(len(pages))] = data
        return Blob(name=name, size=len(data), storage="files")

    for number in range(3000):
        index.append_segment(Blob(name=str(number), size=1, storage="files"), 2, save_page)
    assert len(index.pages) <= len(pages).bit_length()
    for offset in range(0, 6000, 37):
        assert index.find_segments(offset, lambda page: pages[page.name])[0].blob.name == str(offset // 2)


@pytest.mark.parametrize("row_count", [0, 1, 3])
def test_segment_restores_its_values_and_schema(row_count):
    values = {
        "a": [0, 255, 256],
        "b": [1, 2**32 - 1, 2**32],
        "c": [5, -1, 7],
        "d": np.uint64([0, 1, 2**64 - 1]),
    }
    rows = pa.table(values | {"e": [0.5] * 3, "f": ["g"] * 3}, metadata={"hitmill": "{}"})[:row_count]
    segment = encode_segment(rows := pa.concat_tables([rows[:1], rows[1:]]))
    assert segment["a"].type == (pa.uint16() if row_count == 3 else pa.uint8())
    assert decode_segment(pa.py_buffer(b"".join(encode_table(segment, "arrow")))).equals(
        rows, check_metadata=True
    )
