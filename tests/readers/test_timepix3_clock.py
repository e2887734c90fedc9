"""Roll-overs, pauses and counter resets in .tpx3 files."""

from bisect import bisect_right
from itertools import pairwise

import numpy as np
import pytest

import hitmill
from hitmill.readers import Upload
from hitmill.readers.formats.timepix3 import word_file
from support.timepix3 import (
    ROLLOVER,
    SECOND,
    encode_chunk,
    encode_edge,
    encode_global_time,
    encode_heartbeat,
    encode_pixel,
    read_hits,
)


@pytest.fixture(autouse=True, params=[3, word_file.CACHE_WORDS], ids=["tiny batches", "one batch"])
def batch_words(request, monkeypatch):
    """Evidence must have the same effect in a later batch as in the same one."""
    monkeypatch.setattr(word_file, "CACHE_WORDS", request.param)
    return request.param


def encode_script(script):
    """Encode words such as ``p1.5``: a pixel, TDC edge, global time or heartbeat at 1.5 s.

    ``g3@2`` is on chip 2, and ``t3#7`` has the trigger number 7.
    """
    chunks = []
    for token in script.split():
        token, _, chip = token.partition("@")
        token, _, number = token.partition("#")
        ticks = round(float(token[1:]) * SECOND)
        words = {
            "p": [encode_pixel(ticks)],
            "t": [encode_edge(ticks, number=int(number or 0))],
            "g": encode_global_time(ticks),
            "h": [encode_heartbeat(ticks)],
        }
        chunks.append(encode_chunk(*words[token[0]], chip=int(chip or 0)))
    return b"".join(chunks)


def get_hit_ticks(script):
    return [round(float(token[1:].partition("@")[0]) * SECOND) for token in script.split() if token[0] == "p"]


RESOLVED = {
    "global time bridges days": "g0 p0 g432000 p432000",
    "file starts mid-run": "p59 g59.5 p60",
    "first global time comes late": "p1000 p1010 g1029 p1030",
    "edges start mid-run": "t1000 p1000.5 t1040 p1040.5 g1041",
    "hit precedes first edge mid-run": "p1000 t1000.5 p1001 h1002 g1003",
    "edges settle pause": "t0 p1 t10 t19 p20",
    "heartbeats settle pause": "h0 p1 h200 p200.5 h400 h600 p601",
    "hit ends pause before edge": "t0 p1 p20 t20.5 p61 t61.5",
    "hit ends pause before global time": "g0 p1 p3000 g3000.5",
    "edge ends pause before global time": "g0 p1 p300 t300.1 p300.2 g301",
    "trigger number settles long pause": "t1#5 p1.5 t100#6 p100.5",
    "trigger number settles pause that hit ends": "t1#5 p1.5 p99.5 t100#6",
    "trigger number rolls over with time": "t50#4094 p51 t100#4095 p101 t110#0 p111",
    "delayed hit": "g0 g10 p10.5 p5 p10.6 g11 p11.5",
    "chip repeats its last global time": "g0 g0@1 p1 g10 g10@1 p11 g20 g10@1 p20.5",
    "chip lags by a second": "g5 p5.5 g6 g5.01@1 p6.5",
    "stale global time": "g61000 p0.5 g1 p21 g22",
    "stale global time of one chip comes late": "g0 p0.5 g1 g61000@3 p1.5 g2@3 g2 p2.5",
    "stale global time is the only one of its chip": "g61000@3 p0.5 g1 p1.5",
    "stale global time is repeated last": "g61000@3 p0.5 g1 g61000@3 p1.5",
    "one corrupt global time": "g0 p0.5 g1 g61000 p1.5 g3 p3.5",
    "reset before first hit": "g500 t500.5 g501 t501.5 g502 t0 p0.5 g1 t1 p1.5",
    "reset of edges before first hit": "t20 t21 t0 p0.5 t1 p1.5",
    "reset of edges forward before first hit": "t80 t0 p0.5 t1 p1.5",
    "first hit precedes first edge after reset": "t20 p0.2 t1 p1.5",
    "stale edge follows first hit": "p0.2 t20 t0.5 p0.7 g1 p1.5",
}


@pytest.mark.parametrize("script", RESOLVED.values(), ids=RESOLVED)
def test_hits_get_their_true_times(script):
    hits = read_hits(encode_script(script))
    assert hits["time"] == get_hit_ticks(script)
    assert "warnings" not in hits


REJECTED = {
    "global times restart": ("g0 g1 p2 g3 g39 g0 g1 p2", "byte 128 .* counter was reset"),
    "short run restarts": ("g0 p0.5 g1 g0 p0.5 g1", "counter was reset"),
    "one global time in each part": ("g0 p5 p10 p0.5 g1", "counter was reset"),
    "edges restart": ("t0#1 p1 t30#2 p30.5 t0#1 p1", "byte 72, and no later global time"),
    "edges restart after over half their period": (
        "t0#1 p1 t40#20 t80#40 p80.5 t0#1 p1",
        "no later global time",
    ),
    "edges restart after late first hit": ("t0 p3 t4 p5 t6 p7 t0 p1", "no later global time"),
    "hit precedes restart of edges": ("t0 p1 t30 p30.5 p0.5 t1", "no later global time"),
    "heartbeats restart": ("h0 p1 h100 p101 h0 p1", "no later global time"),
    "pixel clock steps back": ("p1 p20", "byte 24, and no later global time"),
}


@pytest.mark.parametrize(("script", "message"), REJECTED.values(), ids=REJECTED)
def test_reset_after_first_hit_is_rejected(script, message):
    with pytest.raises(hitmill.InputError, match=message):
        read_hits(encode_script(script))


def test_allow_pauses_accepts_only_ambiguous_step_back():
    assert read_hits(encode_script("p1 p20 p40"), allow_pauses=True)["time"] == get_hit_ticks("p1 p20 p40")
    with pytest.raises(hitmill.InputError, match="counter was reset"):
        read_hits(encode_script(REJECTED["global times restart"][0]), allow_pauses=True)


def test_hits_before_reset_and_first_global_time_get_negative_times():
    hits = read_hits(encode_script("p10 p0.5 g1 p1.5"))
    assert hits["time"] == [10 * SECOND - ROLLOVER, SECOND // 2, 3 * SECOND // 2]
    assert "precede a counter reset" in hits["warnings"]


def test_edges_from_before_reset_are_ignored():
    hits = read_hits(encode_script("g61000 t20 p0.5 g1 t1 g21 p21"))
    np.testing.assert_equal(hits["tof"], [np.nan, 20 * SECOND])


def test_reset_error_names_its_file_and_separate_files_resolves_it():
    uploads = [Upload(encode_script("g0 p1 g2 p9 g10"), name=name) for name in ("a.tpx3", "b.tpx3")]
    with pytest.raises(hitmill.InputError, match=r"^b\.tpx3: the global time at byte 16 .* `separate_files`"):
        hitmill.read(uploads)
    assert hitmill.read(uploads, separate_files=True)["event"].to_pylist() == [0, 0, 1, 1]


def test_time_that_would_be_rounded_is_rejected():
    with pytest.raises(hitmill.InputError, match=r"7\.0 days"):
        read_hits(encode_script("g604800 p604800"))


def test_clock_carries_from_file_to_file():
    times = [ROLLOVER - 5 * SECOND, ROLLOVER - 5, ROLLOVER + 5, ROLLOVER + SECOND]
    files = [encode_chunk(*map(encode_pixel, times[:2])), b"", encode_chunk(*map(encode_pixel, times[2:]))]
    uploads = [Upload(data, "tpx3") for data in files]
    assert hitmill.cluster(uploads).clusters["size"].to_pylist() == [1, 2, 1]
    assert read_hits(files[0], files[2])["time"] == times


@pytest.mark.parametrize("start_s", [0, 40, 100])
def test_edges_roll_over_without_global_times(start_s):
    times = [(start_s + seconds) * SECOND for seconds in range(0, 250, 10)]
    words = [(encode_edge(time), encode_pixel(time + 50), encode_edge(time + 100, 0x6A)) for time in times]
    hits = read_hits(b"".join(encode_chunk(*chunk) for chunk in words))
    assert (hits["time"], hits["tof"]) == ([time + 50 for time in times], [50] * len(times))


def simulate_quad(rng):
    """Return the chunks of a quad's run with pauses and disorder, and its true hit and edge times.

    The run starts at any time. Nothing at all is written during a pause, and a hit can be the first word
    after one.
    """
    start = int(rng.integers(10**5)) * SECOND
    words = []  # The readout time, the chip, the true time of a hit, and the words.
    edges = []
    for _ in range(4):
        duration = int(rng.integers(2, 40)) * SECOND
        for time in (start + rng.integers(duration, size=12)).tolist():
            words.append((time + rng.integers(SECOND // 200), rng.integers(4), time, [encode_pixel(time)]))
        for time in range(start + SECOND, start + duration + 1, SECOND):
            chip = rng.integers(4)
            words.append((time, chip, None, encode_global_time(time)))
            if rng.random() < 0.5:
                edges.append(edge := time - 2 * int(rng.integers(SECOND // 2)))
                words += [(edge, each_chip, None, [encode_edge(edge)]) for each_chip in (chip, 3 - chip)]
        pause = int(rng.integers(3000)) * SECOND
        # Within seconds of a multiple of the pixel clock's period, a pause leaves no trace in a hit.
        is_visible = 4 * SECOND < pause % ROLLOVER < ROLLOVER - 4 * SECOND
        start += duration + pause * is_visible
    words.sort(key=lambda entry: entry[0])
    chunks = [encode_chunk(*payload, chip=chip) for _, chip, _, payload in words]
    return chunks, [time for _, _, time, _ in words if time is not None], edges


@pytest.mark.parametrize("seed", range(8))
def test_simulated_run_gets_true_times_and_tof(target, seed):
    rng = np.random.default_rng(seed)
    chunks, times, edges = simulate_quad(rng)
    files = [b"".join(chunks[start:stop]) for start, stop in pairwise([0, 2, len(chunks) - 1, len(chunks)])]
    hits = read_hits(*files, target=target, batch_rows=100)
    latest = [bisect_right(edges, time) for time in times]
    assert hits["time"] == times
    expected = [
        time - edges[index - 1] if index else np.nan for time, index in zip(times, latest, strict=True)
    ]
    np.testing.assert_equal(hits["tof"], expected)


def test_contradictory_clocks_give_same_outcome_in_any_batches(monkeypatch, batch_words):
    def get_outcome(script, word_count):
        monkeypatch.setattr(word_file, "CACHE_WORDS", word_count)
        try:
            return list(map(np.asarray, hitmill.read(Upload(encode_script(script)), allow_pauses=True)))
        except hitmill.InputError as error:
            return str(error)

    rng = np.random.default_rng(batch_words)
    scripts = ["h20.7 t0.9 h0.5 p1", "t0.6 g408.8 p418.9 p484.2 t591.4 p345.3 t285.1"]
    for _ in range(40):
        times = np.abs(np.cumsum(rng.choice([0.5, 0.5, 20, 27, 300, -3, -30], 12)))
        scripts.append(" ".join(f"{rng.choice(list('pppttgh'))}{time}@{rng.integers(2)}" for time in times))
    for script in scripts:
        np.testing.assert_equal(get_outcome(script, 2), get_outcome(script, 1000), err_msg=script)
