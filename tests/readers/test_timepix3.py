"""The words, chunks, chips and TDC edges of .tpx3 and .raw files."""

from itertools import pairwise

import numpy as np
import pytest

import hitmill
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.kernels.timepix3.self_test import run_self_test
from hitmill.kernels.timepix3.time_of_flight import compute_time_of_flight
from hitmill.readers import DecoderParametersError, Upload, open_batches, open_hits
from hitmill.readers.formats.timepix3 import word_file
from support.shared import get_real_file
from support.timepix3 import (
    CONTROL_WORD,
    ROLLOVER,
    SECOND,
    decode_pixels,
    download_table,
    encode_chunk,
    encode_edge,
    encode_global_time,
    encode_pixel,
    encode_words,
    read_hits,
)

BATCH_WORDS = 10_000
FILLER = encode_chunk(*[CONTROL_WORD] * 1000) * (BATCH_WORDS // 1000 + 1)
"""Chunks without hits that are longer than one batch."""


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(word_file, "CACHE_WORDS", BATCH_WORDS)
    monkeypatch.setattr(word_file, "TRANSFER_WORDS", 4000)


@pytest.mark.parametrize("step", [10**4, SECOND])
def test_random_hits_survive_chunks_batches_and_rollovers(target, step):
    rng = np.random.default_rng(step)
    count = BATCH_WORDS + 5000
    ticks = ROLLOVER - 10**7 + np.cumsum([0, *rng.integers(-step, 6 * step, count - 1)])
    x, y, tot = rng.integers(0, [256, 256, 1024], (count, 3)).T.tolist()
    words = list(map(encode_pixel, ticks.tolist(), x, y, tot))
    for index in sorted(rng.integers(0, count, 300), reverse=True):
        words.insert(index, CONTROL_WORD)
    bounds = np.cumsum([0, 0, 1, 8191, 0xB00 * 2, *rng.integers(0, 1500, 200)])
    data = b"".join(encode_chunk(*words[start:stop]) for start, stop in pairwise(bounds))
    hits = read_hits(data, target=target, batch_rows=9000)
    assert hits == {"x": x, "y": y, "charge": tot, "time": ticks.tolist()}


def test_random_bit_fields_match_reference_decoder(target):
    rng = np.random.default_rng(1)
    pixels = rng.integers(2**60, size=(40, 50)) & ~0xFE00 | 0x5000
    pixels[rng.random(pixels.shape) < 0.05] = 0x33585054  # A pixel that ends like a header.
    chips = rng.integers(256, size=len(pixels)).tolist()
    data = b"".join(
        encode_chunk(*(0xB << 60 | word for word in chunk), chip=chip)
        for chunk, chip in zip(pixels.tolist(), chips, strict=True)
    )
    hits = read_hits(data, target=target, layout="chips")
    assert list(zip(*hits.values(), strict=True)) == decode_pixels(data)


def test_header_that_looks_like_its_neighbouring_pixels_is_no_hit(target):
    word = 0xB << 60 | 0x5000
    data = encode_chunk(word) + encode_chunk(*[word] * (0xB000 // 8))
    assert len(read_hits(data, target=target)["x"]) == 1 + 0xB000 // 8


def test_self_test_matches_cpu(target):
    np.testing.assert_equal(run_self_test(target), run_self_test(CpuTarget()))


@pytest.mark.parametrize("name", ["lanl_neutron_part1.tpx3", "asi_quad_1khz.tpx3", "nsls2_no_hits.tpx3"])
def test_real_file_decodes_identically_on_every_target(target, name):
    hits = open_hits(get_real_file(name), {}, target=target)
    expected = hitmill.read(get_real_file(name))
    assert isinstance(hits.columns["x"], np.ndarray) != target.on_gpu
    assert hits.warnings == []
    np.testing.assert_equal(
        list(map(np.asarray, download_table(hits, target))), list(map(np.asarray, expected))
    )


def test_tof_counts_from_latest_edge_by_time(target):
    words = [
        encode_pixel(10),
        encode_pixel(1100),
        encode_edge(1000),
        encode_edge(2000),
        encode_edge(1050, 0x6A),
    ]
    data = encode_chunk(*words, encode_pixel(1999), encode_pixel(2000)) + encode_chunk(encode_edge(1000))
    np.testing.assert_equal(read_hits(data, target=target)["tof"], [np.nan, 100, 999, 0])
    np.testing.assert_equal(read_hits(data, target=target, tdc="tdc1-falling")["tof"], [np.nan, 50, 949, 950])
    assert "tof" not in read_hits(data, tdc="none")
    assert "tof" not in read_hits(encode_chunk(encode_pixel(10)))
    with pytest.raises(hitmill.InputError, match="no tdc2-rising edge"):
        read_hits(data, tdc="tdc2-rising")


def test_separate_files_keep_their_own_edges(target):
    first = encode_chunk(encode_edge(0), encode_pixel(100), encode_pixel(SECOND))
    second, third = encode_chunk(encode_edge(60), encode_pixel(100)), encode_chunk(encode_pixel(100))
    with pytest.raises(hitmill.InputError, match="starts again at time"):
        read_hits(first, second, target=target)
    hits = read_hits(first, second, third, target=target, separate_files=True)
    np.testing.assert_equal((hits["event"], hits["tof"]), ([0, 0, 1, 2], [100, SECOND, 40, np.nan]))


def test_on_edges_receives_edges_last_or_caller_must_restart():
    chunks = [(encode_edge(64), encode_pixel(100)), (encode_pixel(SECOND), encode_edge(128))]
    run, edges = [Upload(encode_chunk(*words)) for words in chunks], []
    batches = list(open_batches(run, {}, 1, on_edges=lambda times, events: edges.extend(times)))
    assert [(len(batch), batch.triggers) for batch in batches] == [(1, None)] * 2
    assert edges == open_hits(run, {}).triggers.tolist() == [100, 200]
    for late_chunk in encode_chunk(chip=1), encode_chunk(*encode_global_time(500 * SECOND)):
        with pytest.raises(DecoderParametersError):
            list(open_batches([*run, Upload(late_chunk)], {}, 1, on_edges=pytest.fail))


def test_edge_time_includes_fine_step():
    assert open_hits(Upload(encode_chunk(encode_edge(2, fine=7))), {}).triggers.tolist() == [3.125 * 1.5]


@pytest.mark.parametrize("fine", [0, 13, 15])
def test_invalid_edge_is_skipped_and_does_not_move_clock(fine):
    invalid = [encode_edge(90, fine=fine), encode_edge(40 * SECOND, fine=fine)]
    hits = read_hits(encode_chunk(encode_edge(0), encode_pixel(50), *invalid, encode_pixel(100)))
    assert hits["time"] == hits["tof"] == [50, 100]
    assert "fine time is invalid: 2" in hits["warnings"]


def test_gaps_in_periodic_edges_give_warning():
    times = [6400 * index + index % 3 * 2 for index in range(40) if index not in (7, 20, 21)]
    warnings = read_hits(encode_chunk(*map(encode_edge, times), encode_pixel(times[-1])))["warnings"]
    assert "missing tdc1-rising edges: 3, at a period of 1000" in warnings
    assert "starts at 60000 ns" in warnings


@pytest.mark.parametrize("seed", range(5))
def test_steady_or_random_edges_give_no_warning(seed):
    random_times = np.cumsum(np.random.default_rng(seed).exponential(10**5, 10 + 200 * seed)).astype(int)
    for times in random_times.tolist(), range(0, 10**6, 6400):
        assert "warnings" not in read_hits(encode_chunk(*map(encode_edge, times)))


@pytest.mark.parametrize(
    ("settings", "x", "y"),
    [
        ({}, [257, 510, 254, 1], [2, 509, 509, 2]),
        ({"chip_gap": 2}, [259, 512, 254, 1], [2, 511, 511, 2]),
        ({"flip_y": True}, [257, 510, 254, 1], [509, 2, 2, 509]),
        ({"layout": "chips"}, [1] * 4, [2] * 4),
    ],
)
def test_quad_is_stitched(target, settings, x, y):
    data = b"".join(encode_chunk(encode_pixel(0, 1, 2), chip=chip) for chip in range(4))
    hits = read_hits(data, target=target, **settings)
    assert (hits["x"], hits["y"]) == (x, y)
    assert hits.get("module") == ([0, 1, 2, 3] if "layout" in settings else None)


def test_cluster_crosses_chips(target):
    data = encode_chunk(encode_edge(0), encode_pixel(64, 255, 7), chip=3) + encode_chunk(
        encode_pixel(70, 0, 7)
    )
    clusters = hitmill.cluster(Upload(data), device=target).clusters
    assert clusters.select(["x", "tof"]).to_pylist() == [{"x": 255.5, "tof": 100}]


def test_last_header_of_run_can_select_quad_layout():
    single, other_chip = encode_chunk(encode_pixel(0, 1, 2)) + FILLER, encode_chunk(chip=2)
    assert read_hits(single)["x"] == [1]
    assert read_hits(single + other_chip)["x"] == read_hits(single, other_chip)["x"] == [257]
    assert read_hits(single, other_chip, separate_files=True)["x"] == [257]


ONE_HIT = encode_chunk(encode_pixel(0))


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (ONE_HIT + encode_chunk(encode_pixel(0), chip=1), {"layout": "single"}, "chips 0, 1"),
        (encode_chunk(encode_pixel(0), chip=5), {}, "Set layout='chips'"),
        (ONE_HIT + encode_chunk(0xA << 60), {}, "byte 16 has frame-based"),
        (ONE_HIT + bytes(16), {"whole_chunks": True}, "chunk header at byte 16"),
        (ONE_HIT + encode_words(encode_pixel(0)), {}, "chunk header at byte 16"),
        (ONE_HIT + encode_words(encode_pixel(0)) + ONE_HIT, {}, "chunk header at byte 16"),
        (encode_words(encode_pixel(0), 0), {"format": "raw"}, "byte 8 is not a Timepix3 packet"),
        (encode_words(encode_pixel(0)) + b"\0", {"format": "raw"}, "inside the word that starts at byte 8"),
    ],
)
def test_undecodable_file_is_rejected(target, data, settings, message):
    with pytest.raises(hitmill.InputError, match=message):
        read_hits(data, target=target, **settings)


@pytest.mark.parametrize("missing_bytes", [1, 8, 16, 20])
def test_truncated_chunk_is_rejected_unless_whole_chunks_is_set(target, missing_bytes):
    data = (encode_chunk(encode_pixel(1)) + encode_chunk(encode_pixel(2), encode_pixel(3)))[:-missing_bytes]
    problem = f"byte {40 - missing_bytes}, inside the chunk that starts at byte 16"
    with pytest.raises(hitmill.InputError, match=problem):
        read_hits(data, target=target)
    hits = read_hits(data, encode_chunk(encode_pixel(9)), target=target, whole_chunks=True)
    assert hits["time"] == [1, 9]
    assert problem in hits["warnings"]


@pytest.mark.parametrize("preamble", [[], [1_700_000_000 * 10**9]])
def test_raw_file_has_no_chunk_headers(target, preamble):
    start = 100 * SECOND
    words = [
        encode_pixel(start, 3, 7),
        *encode_global_time(start),
        encode_edge(start),
        encode_pixel(start + 9),
    ]
    hits = read_hits(encode_words(*preamble, *words), target=target, format="raw")
    assert hits == {"x": [3, 0], "y": [7, 0], "charge": [1, 1], "time": [start, start + 9], "tof": [0, 9]}


def test_other_detector_needs_time_window_for_raw_hits():
    with pytest.raises(hitmill.InputError, match="time_window"):
        hitmill.cluster(Upload(ONE_HIT), detector="pixel")


@pytest.mark.parametrize(("edge_count", "time_count"), [(0, 5), (5, 0), (5, 300), (300, 5), (300, 1)])
def test_time_of_flight_matches_linear_search(target, edge_count, time_count):
    rng = np.random.default_rng(edge_count)
    edges = np.sort(rng.integers(100, 1000, edge_count)).astype(float)
    for low in 0, 500, 990:
        times = rng.integers(low, low + 100, time_count).astype(float)
        expected = [min((time - edge for edge in edges if edge <= time), default=np.nan) for time in times]
        np.testing.assert_equal(
            target.download(compute_time_of_flight(target, edges, target.upload(times))), expected
        )
