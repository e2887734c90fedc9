"""Positions from a table, from TrackML's detector file and from ACTS's digitization JSON."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import hitmill
from hitmill.cli import main
from support.batches import assert_same_result, cluster_in_parts, cluster_to_files, make_random_case
from support.shared import get_real_file

ROTATION = [f"rot_{row}{column}" for row in "xyz" for column in "uvw"]
PITCH = {"pitch_x": 0.05, "pitch_y": 0.25}
HITS = {"module": [7, 7, 3], "x": [0, 1, 2], "y": [0, 0, 4]}


def make_acts_entry(*axes, **ids):
    bins = [{"bins": n, "min": -size / 2, "max": size / 2, "type": "equidistant"} for n, size in axes]
    value = {"geometric": {"segmentation": {"binningdata": bins}}} if axes else {"smearing": []}
    return ids | {"value": value}


def make_acts_map(*entries):
    return {"acts-geometry-hierarchy-map": {"format-version": 0}, "entries": list(entries)}


def make_acts_id(volume, layer=0, sensitive=0, extra=0):
    return volume << 56 | layer << 36 | sensitive << 8 | extra


@pytest.mark.parametrize("seed", range(6))
def test_positions_match_the_formulas_in_any_batches(target, seed, tmp_path, set_batch_rows):
    rng, (hits, settings) = np.random.default_rng(seed), make_random_case(seed)
    names = ["origin_x", "origin_y", "shift_x", "shift_y", "centre_x", "centre_y", "centre_z", *ROTATION]
    geometry = pd.DataFrame({name: rng.normal(size=3) for name in names} | {"module": [1, 5, 0]})
    geometry[["pitch_x", "pitch_y"]] = rng.uniform(0.01, 1, (3, 2))
    shaped = hitmill.cluster(hits, **settings | {"shape": True}).clusters.to_pylist()
    plain_names = hitmill.cluster(hits, **settings).clusters.column_names
    result = hitmill.cluster(hits, geometry=geometry, device=target, **settings)
    for cluster, row in zip(shaped, result.clusters.to_pylist(), strict=True):
        module, expected = geometry.set_index("module").loc[cluster["module"]], {}
        for axis in "xy":
            pitch, offset = module[f"pitch_{axis}"], module[f"origin_{axis}"] + module[f"shift_{axis}"]
            expected[f"local_{axis}"] = offset + (cluster[axis] + 0.5) * pitch
            expected[f"var_local_{axis}"] = (cluster[f"sigma_{axis}"] * pitch) ** 2 + pitch**2 / 12
        rotated = module[ROTATION].to_numpy().reshape(3, 3) @ [expected["local_x"], expected["local_y"], 0]
        for axis, offset in zip("xyz", rotated, strict=True):
            expected[f"global_{axis}"] = module[f"centre_{axis}"] + offset
        assert {name: row[name] for name in row if name not in plain_names} == pytest.approx(expected)
    set_batch_rows(16)
    assert_same_result(cluster_to_files(tmp_path, hits, geometry=geometry, device=target, **settings), result)
    assert_same_result(cluster_in_parts(3, hits, geometry=geometry, **settings)[0], result)


def test_last_stage_gets_the_positions(tmp_path, set_batch_rows):
    hits = {"event": np.arange(60) // 2, "x": [0, 4] * 30, "y": [0] * 60}
    settings = {"stages": [{"radius": 4}], "geometry": {"pitch_x": 3, "pitch_y": 1}}
    result = hitmill.cluster(hits, **settings)
    assert result.clusters["local_x"].to_pylist() == [7.5] * 30
    assert result.clusters["var_local_x"].to_pylist() == [36.75] * 30
    set_batch_rows(16)
    assert_same_result(cluster_to_files(tmp_path, hits, **settings), result)
    assert_same_result(cluster_in_parts(3, hits, **settings)[0], result)


def test_trackml_clusters_lie_at_their_true_hits():
    cells, truth = (pd.read_csv(get_real_file(f"trackml-{name}.csv.gz")) for name in ("cells", "hits"))
    detectors, ids = get_real_file("trackml-detectors.csv.gz"), ["volume_id", "layer_id", "module_id"]
    cells = cells.merge(truth[["hit_id", *ids]])

    def compute_distances(geometry):
        result = hitmill.cluster(cells.drop(columns="hit_id"), columns={"module": ids}, geometry=geometry)
        first_hit_ids = cells["hit_id"].groupby(result.labels).first()
        positions = result.clusters.to_pandas()[["global_x", "global_y", "global_z"]].to_numpy()
        return np.linalg.norm(positions - truth.set_index("hit_id").loc[first_hit_ids, list("xyz")], axis=1)

    distances = compute_distances(detectors)
    assert (len(distances), (distances < 0.035).sum()) == (5525, 5523)
    table = pd.read_csv(detectors)
    table["shift_x"] = table["volume_id"].map({8: 0.0181, 13: -0.0301, 17: -0.0280}).fillna(0)
    assert np.sort(compute_distances(table))[-3] < 0.015


def test_most_specific_acts_entry_applies(tmp_path):
    content = make_acts_map(
        make_acts_entry((10, 10), (10, 20), volume=17),
        make_acts_entry((10, 30), (10, 20), volume=17, layer=2, sensitive=5),
        make_acts_entry((10, 20), (10, 20), volume=17, layer=2),
        make_acts_entry((10, 40), volume=200, extra=1),
        make_acts_entry(volume=17, layer=9),
    )
    (path := tmp_path / "digitization.json").write_text(json.dumps(content))
    ids = [(17, 4, 5), (17, 2, 6), (17, 2, 5, 3), (200, 6, 1, 1), (200, 6, 1, 2), (17, 9, 1)]
    ids = np.array([make_acts_id(*fields) for fields in ids], np.uint64)
    cells = pa.table({"geometry_id": ids, "channel0": [0] * 6, "channel1": [9] * 6})
    for geometry in (path, content):
        clusters = hitmill.cluster(cells[:4], geometry=geometry).clusters
        assert clusters["local_x"].to_pylist() == [-4.5, -9, -13.5, -18]
        np.testing.assert_array_equal(clusters["local_y"], [9, 9, 9, np.nan])
        assert "global_x" not in clusters.column_names
    for row in (4, 5):
        with pytest.raises(hitmill.InputError, match=f"no pitch for module {ids[row]}"):
            hitmill.cluster(cells[row:], geometry=path)


def test_text_modules_are_matched_by_name():
    geometry = {"module": ["REF", "SPARE", "DUT"], "pitch_x": [1, 2, 4], "pitch_y": [1, 1, 1]}
    geometry["remark"] = ["timing", "unused", "irradiated"]
    clusters = hitmill.cluster(HITS | {"module": ["DUT", "DUT", "REF"]}, geometry=geometry).clusters
    assert clusters["local_x"].to_pylist() == [4, 2.5]


@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        ({"pitch_x": 1}, "no column is named pitch_y"),
        (PITCH | {"orgin_x": 1}, "unknown columns 'orgin_x'"),
        ({"pitch_x [um]": 50, "pitch_y [um]": 50, "centre_z [mm]": 9}, "give all lengths in one unit"),
        (PITCH | {"rot_xu": 1}, "no column is named rot_yu"),
        (PITCH | {"pitch_y": 0}, "'pitch_y', row 0: 0.0 is not valid"),
        (PITCH | {"shift_x": float("nan")}, "'shift_x', row 0"),
        (PITCH | {"module": 7}, "no pitch for module 3"),
        ({"pitch_x": [1, 2], "pitch_y": [1, 2]}, "it has 2 rows"),
        ({"module": [3, 3], "pitch_x": [1, 2], "pitch_y": [1, 2]}, "rows 0 and 1 describe the same module"),
        (make_acts_map(make_acts_entry(volume=1)), "no entry has a `geometric` segmentation"),
        (make_acts_map(make_acts_entry((0, 1), volume=1)), "entry 0 is not a valid"),
        (make_acts_map({"volume": 1}), "it lacks 'value'"),
    ],
)
def test_invalid_geometry_is_refused(geometry, message):
    with pytest.raises(hitmill.InputError, match=f"geometry: .*{message}"):
        hitmill.cluster(HITS, geometry=geometry)


def test_command_and_service_give_the_same_positions(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table(HITS), "hits.parquet")
    expected = hitmill.cluster(HITS, geometry=PITCH).clusters
    assert expected["local_y"].to_pylist() == [0.125, 1.125]
    for option in ("", f"--server {service.url}"):
        command = f"cluster hits.parquet -o out.parquet --geometry pitch_x=0.05,pitch_y=0.25 {option}"
        assert CliRunner().invoke(main, command, catch_exceptions=False).exit_code == 0
        assert pq.read_table("out.parquet").equals(expected, check_metadata=True)
    content = make_acts_map(make_acts_entry((10, 10), (10, 20)))
    with hitmill.Client(service.url) as client:
        assert client.cluster(HITS, geometry=content).clusters["local_x"].to_pylist() == [-4, -2.5]
