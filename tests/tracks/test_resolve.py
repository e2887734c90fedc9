"""The files in ``reference`` hold a simulated graph, and the output of ALICE O2's code for it."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.kernels.tracks.self_test import run_self_test
from hitmill.schemas.resolve import NOMINAL_FIELD_T
from hitmill.simulate.segments import generate
from support.device_array import statistics
from support.host_target import HostTarget
from support.tpc_digits import replace_columns
from support.track_reference import compute_reference

SEGMENTS, LINKS, TRACKS = (
    pq.read_table(Path(__file__).with_name("reference") / f"random.{kind}.parquet")
    for kind in ("segments", "links", "tracks")
)


@pytest.fixture
def resolve(target):
    return partial(hitmill.resolve, device=target)


def make_links(source, target, rounds=0):
    rounds = np.zeros(len(source), np.uint8) + np.uint8(rounds)
    return pa.table({"round": rounds, "source": np.uint32(source), "target": np.uint32(target)})


def test_tracks_legs_and_positions_equal_o2(resolve):
    result = resolve(SEGMENTS, LINKS)
    assert result.tracks.to_pydict() == TRACKS.to_pydict()
    assert result.tracks.schema.types == [pa.uint32(), pa.uint32(), pa.int32(), pa.int32()]
    assert (result.counters.hits_in, result.counters.clusters) == (len(TRACKS), len(TRACKS["track"].unique()))


def test_python_reference_equals_o2():
    assert compute_reference(SEGMENTS, LINKS) == TRACKS.to_pylist()


def test_row_order_does_not_matter(resolve):
    rng = np.random.default_rng(0)
    permutation = rng.permutation(len(SEGMENTS))
    actual = resolve(SEGMENTS.take(permutation), LINKS.take(rng.permutation(len(LINKS)))).tracks
    assert actual.to_pydict() == TRACKS.take(permutation).to_pydict()


@pytest.mark.parametrize("columns", [["segment"], ["segment", "n_clusters"]])
def test_without_features_only_track_is_returned(resolve, columns):
    assert resolve(SEGMENTS.select(columns), LINKS).tracks.equals(TRACKS.select(["segment", "track"]))


@pytest.mark.parametrize("seed", range(24))
def test_random_graph_and_field_match_reference(resolve, seed):
    """Small dense graphs have cycles, self-links, repeats, ties, and tracks of many legs that overlap."""
    rng = np.random.default_rng(seed)
    segment_count = rng.choice([2, 12, 150])
    segments = generate(seed, segment_count)[0]
    if seed % 2:
        coarse = {name: np.round(segments[name].to_numpy() / 60) for name in ("z_min", "z_max")}
        q_pt = np.float32(rng.choice([0, -2, 2, -9, 9], segment_count))
        segments = replace_columns(
            segments, q_pt=q_pt, n_clusters=rng.integers(10, 12, segment_count, np.uint16), **coarse
        )
    link_count = int(segment_count * rng.choice([0.5, 1, 3]))
    links = make_links(*rng.integers(0, segment_count, (2, link_count)), rng.integers(0, 4, link_count))
    field = rng.choice([1, 1, -1, 0.4, 4, 0])
    actual = resolve(segments, links, magnetic_field_t=field * NOMINAL_FIELD_T).tracks
    assert actual.to_pylist() == compute_reference(segments, links, abs(field))


@pytest.mark.parametrize(
    "ids",
    [
        np.random.default_rng(1).integers(-(2**63), 2**63, 200),
        np.random.default_rng(1).integers(0, 2**64, 200, np.uint64),
        np.arange(-100, 100),
        np.arange(200)[::-1] << 40,
        (np.arange(200, dtype=np.uint64) + np.uint64(2**63 - 100)).view(np.int64),
    ],
    ids=["signed", "unsigned", "consecutive", "descending", "wrapping"],
)
def test_arbitrary_ids_and_links_without_rounds(resolve, ids):
    segments, links = generate(3, 200)
    segments = replace_columns(segments, segment=ids)
    links = pa.table({name: ids[links[name]] for name in ("source", "target")})
    assert resolve(segments, links).tracks.to_pylist() == compute_reference(segments, links)


@pytest.mark.parametrize("component_size", [5, 60], ids=["enumeration sort", "sort of all links"])
def test_shuffled_links_with_wide_ids_are_applied_in_order(resolve, target, component_size):
    rng = np.random.default_rng(component_size)
    ids = rng.integers(-(2**63), 2**63, 120)
    segments = replace_columns(generate(4, len(ids))[0], segment=ids)
    first_rows = rng.integers(0, len(ids) // component_size, 240) * component_size
    sources, targets = ids[first_rows + rng.integers(0, component_size, (2, len(first_rows)))]
    links = pa.table(
        {"round": rng.integers(0, 2, len(sources), np.uint8), "source": sources, "target": targets}
    )
    statistics.clear()
    assert resolve(segments, links).tracks.to_pylist() == compute_reference(segments, links)
    if isinstance(target, HostTarget):
        assert statistics["reads"] == 3


@pytest.mark.parametrize("rounds", [(-3, 5), (0, 2**62), (-(2**63), 2**63 - 1)])
def test_rounds_of_any_width_order_the_links(resolve, rounds):
    rng = np.random.default_rng(5)
    ids = rng.integers(-(2**63), 2**63, 120)
    segments, links = generate(5, len(ids))
    segments = replace_columns(segments, segment=ids)
    columns = {name: ids[links[name]] for name in ("source", "target")}
    links = pa.table(columns | {"round": rng.choice(rounds, len(links))})
    assert resolve(segments, links).tracks.to_pylist() == compute_reference(segments, links)


@pytest.mark.parametrize("shape", ["chain", "backward chain", "star", "spiral"])
def test_huge_track_is_numbered_past_16_bits(resolve, shape):
    """An algorithm that is quadratic in a track's size would exceed the timeout."""
    ids = np.arange(200_000, dtype=np.uint32)
    z = ids.astype(np.float32)
    q_pt = np.float32(9 - 18 * (ids.astype(int) % 2) if shape == "spiral" else np.ones(len(ids)))
    segments = {
        "segment": ids,
        "n_clusters": np.full(len(ids), 10, np.uint16),
        "q_pt": q_pt,
        "z_min": z,
        "z_max": z,
    }
    link_ids = {"backward chain": (ids[1:], ids[:-1]), "star": (ids[1:] * 0, ids[1:])}.get(
        shape, (ids[:-1], ids[1:])
    )
    actual = resolve(segments, make_links(*link_ids)).tracks
    ascending, constant = ("leg", "position") if shape == "spiral" else ("position", "leg")
    np.testing.assert_array_equal(actual[ascending], ids[::-1] if shape == "backward chain" else ids)
    assert not actual[constant].to_numpy().any()
    assert not actual["track"].to_numpy().any()


@pytest.mark.parametrize("count", [0, 3])
def test_without_links_each_segment_is_a_track(resolve, count):
    actual = resolve(SEGMENTS.slice(0, count), LINKS.slice(0, 0)).tracks.to_pydict()
    assert actual == {
        "segment": [*range(count)],
        "track": [*range(count)],
        "leg": [0] * count,
        "position": [0] * count,
    }


FOUR_SEGMENTS = SEGMENTS.slice(0, 4)


@pytest.mark.parametrize(
    ("segments", "links", "message"),
    [
        (FOUR_SEGMENTS, make_links([0, 4], [1, 1]), "links: column 'source', row 1: 4 is an unknown segment"),
        (
            FOUR_SEGMENTS.take([3, 0, 1]),
            make_links([0, 1], [1, 2]),
            "links: column 'target', row 1: 2 is an unknown",
        ),
        (FOUR_SEGMENTS.slice(0, 0), make_links([0], [0]), "row 0: 0 is an unknown segment"),
        ({"segment": [-1, 5]}, {"source": np.uint64([2**64 - 1]), "target": np.uint64([5])}, "is an unknown"),
        (FOUR_SEGMENTS.take([0, 1, 2, 1]), make_links([0], [1]), "segments: row 3 is a duplicate of row 1"),
        (
            replace_columns(FOUR_SEGMENTS, q_pt=np.float32([1, 1, np.nan, 1])),
            make_links([0], [1]),
            "'q_pt', row 2: nan",
        ),
        (
            replace_columns(FOUR_SEGMENTS, z_max=np.float32([1, np.inf, 1, 1])),
            make_links([0], [1]),
            "'z_max', row 1: inf",
        ),
        (FOUR_SEGMENTS.drop_columns("z_min"), make_links([0], [1]), "segments: missing columns: z_min"),
        (FOUR_SEGMENTS, LINKS.drop_columns("target"), "links: no column is named target"),
    ],
)
def test_invalid_table_error_names_row(resolve, segments, links, message):
    with pytest.raises(hitmill.InputError, match=message):
        resolve(segments, links)


def test_unknown_setting_is_rejected():
    with pytest.raises(hitmill.InputError, match="no setting 'magnetic_field'; it has magnetic_field_t"):
        hitmill.resolve(SEGMENTS, LINKS, magnetic_field=1)


def test_self_test_matches_cpu(target):
    for actual, expected in zip(run_self_test(target), run_self_test(CpuTarget()), strict=True):
        assert actual.any()
        np.testing.assert_array_equal(actual, expected)
