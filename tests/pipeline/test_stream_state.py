"""The stored state of an open stream. ``data/stream_state_N.zip`` holds states that format version N wrote.

For a new version, run ``python tests/pipeline/test_stream_state.py`` with ``tests`` on ``PYTHONPATH``.
Never replace an existing archive, or change the batches of a case.
"""

import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import hitmill
from hitmill.kernels.timepix3 import clock, records
from hitmill.pipeline.streams import state
from hitmill.pipeline.streams.state_format import CLOCK_FIELDS, FORMAT_VERSION, STORED_TYPES
from hitmill.readers import Upload
from hitmill.simulate.timepix3 import generate_words
from support.streams import StoredStream, assert_same_as_one_call, split_rows
from support.timepix3 import encode_chunk, encode_edge, encode_global_time, encode_pixel

DERIVED_ATTRIBUTES = {
    "reader": {"raw_settings", "_look_ahead_ns"},
    "normalizer": {"event_prefix", "_codes"},
    "raw_decoder": {"_look_ahead_ns", "warnings"},
    "raw_context": {"settings", "target", "has_headers"},
    "raw_pass": {"_context", "_stops_early", "_files", "_file_positions", "_decoded_bytes"},
    "findings": {"corrections"},
    "word_decoder": {"_target", "_findings", "_file_stop", "state"},
    "framer": {"_max_lateness", "_max_buffered_rows", "_detector", "new_row_count"},
    "sink": {"_hold_result", "_tables", "row_count", "source", "target", "timer", "_positions"},
    "merger": {"_chunks"},
    "pixel_merger": {"_chunks", "_parameters", "_charge_name", "_hold_result"},
    "boundary_merger": {"_parameters", "_estimators"},
    "stage_merger": {"counters", "_input", "_sink", "_source", "_detector", "_names"},
}
"""The attributes that follow from the settings, or that carry nothing from one batch to the next."""


def create_raw_case(stored_count):
    """Two chips, with hits before the first global time, and three passes of clustering."""
    chunks = []
    for index in range(60):
        start = 100 * 640_000_000 + 3200 * index
        clocks = [*encode_global_time(start), encode_edge(start, number=index)] if index % 5 == 2 else []
        pixels = [
            encode_pixel(start + 400 * (i * 5 % 8), (index + i * i) % 9, i % 3, 1 + i) for i in range(8)
        ]
        chunks.append(encode_chunk(*clocks, *pixels, chip=index % 2))
    data = b"".join(chunks)
    stages = [{"radius": 2, "time_window": 700}, {"radius": 3, "time_window": 1300, "min_size": 2}]
    batches = [data[start : start + 501] for start in range(0, len(data), 501)]
    return Upload(data), batches, stored_count, {"stages": stages}, {"look_ahead": 7e4, "max_lateness": 6000}


def create_table_case():
    """Text ids, a capacity, and clusters that wait behind one that never ends."""
    rows = np.arange(240)
    hits = {
        "event": np.array(["07"] * 40 + ["8"] * 200, object),
        "module": np.array(["b", "a", "b", "c"], object)[rows % 4],
        "x": np.where(rows % 2, rows % 14, 0),
        "y": rows * 0,
        "charge": rows + 0.5,
        "time": 10 * (rows + 4 * (rows % 8 == 1)),
    }
    batches = [pa.table(batch) for batch in split_rows(hits, np.arange(30, 240, 30))]
    return pa.table(hits), batches, 5, {"time_window": 25, "max_clusters": 70}, {"max_lateness": 40}


def create_tpc_case():
    digits = {"event": [0, 0, 1, 1, 2], "sector": [0] * 5, "row": [3] * 5, "pad": [9, 10, 9, 10, 9]}
    digits = {name: np.array(values) for name, values in digits.items()}
    digits |= {"time": np.full(5, 7), "charge": np.arange(40, 45)}
    return digits, split_rows(digits, [3]), 1, {"detector": "alice-tpc"}, {}


CASES = {
    "look_ahead": create_raw_case(2),
    "raw": create_raw_case(8),
    "tables": create_table_case(),
    "tpc": create_tpc_case(),
}
"""The whole run, its batches, the number of batches before the state, the settings and the options."""


def get_archive_path(version):
    return Path(__file__).with_name("data") / f"stream_state_{version}.zip"


def run_until_stored(name):
    """Return the stream of a case after the batches before its state, and its number of rows so far."""
    _, batches, stored_count, settings, options = CASES[name]
    stream = StoredStream(settings | options)
    return stream, sum(map(len, stream.run(batches[:stored_count], is_closed=False)))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", CASES)
def test_state_of_each_format_version_continues(name, version):
    hits, batches, _, settings, options = CASES[name]
    with zipfile.ZipFile(get_archive_path(version)) as archive:
        blobs = {path.name: path.read_bytes() for path in zipfile.Path(archive, f"{name}/").iterdir()}
    earlier_rows = hitmill.cluster(hits, **settings).clusters[: int(blobs.pop("row_count"))]
    stream = StoredStream(settings | options, blobs)
    assert_same_as_one_call(([earlier_rows, *stream.run(batches)], stream.outcome), hits, **settings)
    assert stream.blobs.keys() == {"state"}


def test_each_attribute_is_stored_or_derived(monkeypatch):
    unlisted, describe_object = set(), state._Encoder._describe_object

    def check_object(encoder, name, value):
        attributes = set(getattr(value, "_fields", None) or getattr(value, "__slots__", None) or vars(value))
        attributes -= {*STORED_TYPES[name].attributes.values(), *DERIVED_ATTRIBUTES.get(name, ())}
        unlisted.update(f"{type(value).__name__}.{attribute}" for attribute in attributes)
        return describe_object(encoder, name, value)

    monkeypatch.setattr(state._Encoder, "_describe_object", check_object)
    for name in CASES:
        run_until_stored(name)
    assert not unlisted, "List these in state_format.py, or in DERIVED_ATTRIBUTES."
    indices = np.arange(records.STATE_SIZE)
    stored_indices = np.hstack([indices[index] for index in CLOCK_FIELDS.values()])
    assert set(indices) - set(stored_indices) == {clock.FINDING_COUNT, records.EDGE_COUNT}


def test_state_of_a_later_version_is_refused(monkeypatch):
    stream, _ = run_until_stored("tpc")
    monkeypatch.setattr(state, "FORMAT_VERSION", FORMAT_VERSION - 1)
    with pytest.raises(hitmill.HitmillError, match="later release"):
        stream.load_state()


def test_state_does_not_grow_with_the_run():
    data = np.concatenate(list(generate_words(0, 200_000))).tobytes()
    stream = StoredStream({"look_ahead": 0, "max_lateness": 5e5})
    tables = stream.run([data[start : start + 2**15] for start in range(0, len(data), 2**15)])
    assert_same_as_one_call((tables, stream.outcome), Upload(data))
    assert max(stream.state_sizes[-15:]) < 1.5 * max(stream.state_sizes[:15]) < len(data) / 4


if __name__ == "__main__":
    with zipfile.ZipFile(get_archive_path(FORMAT_VERSION), "x", zipfile.ZIP_DEFLATED) as new_archive:
        for case_name in CASES:
            stored_stream, row_count = run_until_stored(case_name)
            for key, content in (stored_stream.blobs | {"row_count": str(row_count)}).items():
                new_archive.writestr(f"{case_name}/{key}", content)
