"""Streams in one process. The reference is the whole run in one call."""

import itertools
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pytest

import hitmill
from hitmill.pipeline.streams.steps import FramingState
from hitmill.readers import Upload
from hitmill.schemas.streams import StreamOptions
from hitmill.simulate.timepix3 import generate_words
from support.batches import make_random_case
from support.shared import get_real_file
from support.streams import StoredStream, assert_same_as_one_call, split_bytes, split_rows
from support.timepix3 import encode_chunk, encode_edge, encode_global_time, encode_pixel, encode_words

SECOND = 640_000_000  # In ticks of 1.5625 ns.
STAGES = [{"radius": 3, "time_window": 1000}]


def run_in_process(batches, **settings):
    stream = hitmill.cluster_stream(batches, **settings)
    return list(stream), stream.outcome


def run_in_steps(batches, **settings):
    stream = StoredStream(settings)
    return stream.run(batches), stream.outcome


each_driver = pytest.mark.parametrize("run_stream", [run_in_process, run_in_steps])


@each_driver
@pytest.mark.parametrize("types", ["narrow", "float"])
def test_random_tables_equal_one_call(run_stream, types):
    for seed in range(40):
        hits, settings = make_random_case(seed, types)
        rng = np.random.default_rng(seed)
        hits = {name: values[np.argsort(hits["event"], kind="stable")] for name, values in hits.items()}
        max_lateness = 0
        if "time" in hits:
            for event in np.unique(hits["event"]):
                times = hits["time"][hits["event"] == event]
                max_lateness = max(max_lateness, float((np.maximum.accumulate(times) - times).max()) + 1e-6)
        batches = split_rows(hits, np.sort(rng.integers(0, len(hits["x"]) + 1, rng.integers(8))))
        assert_same_as_one_call(run_stream(batches, max_lateness=max_lateness, **settings), hits, **settings)


@each_driver
def test_real_run_in_200_batches_equals_one_call(run_stream):
    path = get_real_file("lanl_neutron_part1.tpx3")
    streamed = run_stream(split_bytes(path.read_bytes(), 200), look_ahead=1e8)
    assert streamed[1].counters.hits_in == 255_077
    assert "tof" in streamed[0][0].column_names
    assert_same_as_one_call(streamed, path)


@each_driver
def test_reconstruction_settings_equal_one_call(run_stream):
    path = get_real_file("lanl_neutron_part1.tpx3")
    settings = {"time_walk": "a=778,b=4,c=-9", "stages": STAGES}
    assert_same_as_one_call(run_stream(split_bytes(path.read_bytes(), 20), **settings), path, **settings)


@each_driver
def test_geometry_and_stages_on_each_target_equal_one_call(run_stream, target):
    data = np.concatenate(list(generate_words(3, 1500))).tobytes()
    options = {"device": target, "look_ahead": 0, "max_lateness": 5e4}
    for settings in ({"geometry": {"pitch_x": 0.055, "pitch_y": 0.05}}, {"stages": STAGES}):
        streamed = run_stream(split_bytes(data, 3), **options, **settings)
        assert_same_as_one_call(streamed, Upload(data), **settings)


@each_driver
def test_geometry_with_text_ids_equals_one_call(run_stream):
    hits = pa.table({"event": [0, 1, 1, 2], "module": ["b", "b", "a", "c"], "x": [1, 2, 3, 4], "y": [1] * 4})
    geometry = {"module": ["c", "b", "a"], "pitch_x": [1.0, 2.0, 3.0], "pitch_y": [1.0] * 3}
    streamed = run_stream([hits[:2], hits[2:3], hits[3:]], geometry=geometry)
    assert_same_as_one_call(streamed, hits, geometry=geometry)


@each_driver
def test_quad_run_with_default_options_equals_one_call(run_stream):
    path = get_real_file("asi_quad_1khz.tpx3")
    assert_same_as_one_call(run_stream(split_bytes(path.read_bytes(), 30)), path)


@each_driver
def test_look_ahead_finds_the_layout_edge_and_clock_origin_of_single_bytes(run_stream):
    start = 100 * SECOND
    data = encode_chunk(encode_pixel(start)) + encode_chunk(encode_pixel(start + 9), chip=2)
    data += encode_chunk(
        *encode_global_time(start + 1600), encode_edge(start + 3200), encode_pixel(start + 4000)
    )
    batches = [data[index : index + 1] for index in range(len(data))]
    assert_same_as_one_call(run_stream(batches), Upload(data))


@pytest.mark.parametrize("step_ms", [1, 40])
def test_look_ahead_ends_with_the_batch_that_reaches_it(step_ms):
    framing = FramingState({}, StreamOptions(look_ahead=20 * step_ms * 1e6))
    for index in range(21):
        assert framing.next_index == index
        framing.frame_batches([encode_chunk(encode_pixel(index * step_ms * SECOND // 1000))])
    assert (framing.next_index, framing.reader.needs_batches) == (0, False)


@pytest.mark.parametrize(
    ("chunk", "setting"),
    [
        (encode_chunk(encode_pixel(4 * SECOND), chip=1), "layout"),
        (encode_chunk(encode_edge(4 * SECOND)), "tdc"),
        (encode_chunk(*encode_global_time(4 * SECOND + 2**35)), "look_ahead"),
        (encode_chunk(encode_pixel(3 * SECOND - SECOND // 50)), "max_lateness"),
        (encode_chunk(encode_pixel(4 * SECOND))[:-1], "whole_chunks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_evidence_after_the_look_ahead_names_the_setting(chunk, setting):
    with pytest.raises(hitmill.InputError, match=f"`{setting}`"):
        run_in_process([encode_chunk(encode_pixel(0), encode_pixel(3 * SECOND)), chunk])


@pytest.mark.parametrize(
    ("second_batch", "message"),
    [
        ({"event": [4], "x": [1], "y": [1]}, "the event 4, but an earlier batch reached the event 5"),
        ({"event": [5], "x": [1], "y": [1], "charge": [2]}, "batch 1: it has the columns"),
        ({"event": [5], "x": [300], "y": [1]}, "batch 1: column 'x' has int64 values that do not fit"),
        (encode_chunk(encode_pixel(0)), "either tables or the bytes"),
    ],
)
def test_batch_that_does_not_continue_the_stream_is_rejected(second_batch, message):
    with pytest.raises(hitmill.InputError, match=message):
        run_in_process([{"event": [5], "x": np.uint8([1]), "y": [1]}, second_batch])


@each_driver
def test_text_ids_and_entry_numbers_continue_across_batches(run_stream):
    jagged = pa.table(
        {"module": [["b", "a"], ["a"], ["c", "b"]], "x": [[1, 1], [1], [5, 5]], "y": [[1, 1], [1], [2, 2]]}
    )
    assert_same_as_one_call(run_stream([jagged[:1], jagged[1:2], jagged[2:]]), jagged)


@each_driver
def test_tpc_events_equal_one_call(run_stream):
    digits = {"event": [0, 0, 0, 1, 1], "sector": [1, 0, 0, 0, 0], "row": [3] * 5, "pad": [9, 9, 10, 9, 10]}
    digits = {name: np.array(values) for name, values in digits.items()} | {
        "time": np.full(5, 7),
        "charge": np.arange(40, 45),
    }
    streamed = run_stream(split_rows(digits, [1, 2, 4]), detector="alice-tpc")
    assert streamed[1].counters.clusters == 3
    assert_same_as_one_call(streamed, digits, detector="alice-tpc")


@each_driver
def test_words_without_headers_equal_one_call(run_stream):
    words = [encode_edge(0), *(encode_pixel(100 * index, index % 3) for index in range(1, 30))]
    data = encode_words(1_700_000_000 * 10**9, *words)
    streamed = run_stream(split_bytes(data, 9), format="raw", look_ahead=500, max_lateness=100)
    assert_same_as_one_call(streamed, Upload(data), format="raw")


@each_driver
def test_empty_stream_has_one_empty_table(run_stream):
    tables, outcome = run_stream([])
    assert [len(table) for table in tables] == [0]
    assert outcome.counters.hits_in == 0


def test_closed_clusters_are_yielded_while_the_source_waits():
    has_rows = threading.Event()
    times = np.arange(3000) * 100.0
    buffer = {"x": np.arange(3000, dtype=np.uint16) * 3, "y": np.zeros(3000, np.uint16), "time": times.copy()}

    def generate_batches():
        yield buffer
        buffer["x"][:] = 0  # The stream must have copied the hits that wait.
        assert has_rows.wait(120)

    stream, row_count = hitmill.cluster_stream(generate_batches(), time_window=150, max_lateness=1000), 0
    closed_count = np.count_nonzero(times < times[-1] - 1000 - 150)
    while row_count < closed_count:
        row_count += len(next(stream))
    assert row_count == closed_count
    has_rows.set()
    assert row_count + sum(map(len, stream)) == 3000


def test_clusters_before_an_error_are_yielded():
    stream = hitmill.cluster_stream(
        [{"event": events, "x": [1, 1], "y": [1, 1]} for events in ([0, 1], [0, 2])]
    )
    assert next(stream)["event"].to_pylist() == [0]
    with pytest.raises(hitmill.InputError, match="cannot go back"):
        next(stream)


def test_closed_stream_stops_reading_an_endless_source():
    is_stopped = threading.Event()

    def generate_batches():
        try:
            for event in itertools.count():
                yield {"event": [event], "x": [1], "y": [1]}
        finally:
            is_stopped.set()

    with hitmill.cluster_stream(generate_batches()) as stream:
        next(stream)
    assert is_stopped.wait(60)


def test_interpreter_exits_with_an_open_stream():
    script = """if True:
        import threading, numpy as np, hitmill
        def generate_batches():
            yield {name: np.arange(2, dtype=np.uint16) for name in ("event", "x", "y")}
            threading.Event().wait()
        stream = hitmill.cluster_stream(generate_batches(), threads=2)
        print(len(next(stream)))
    """
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=240).stdout == b"1\n"
