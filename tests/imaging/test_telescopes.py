"""One file for each plane, masks for each plane, and hot pixels."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill.detectors.pixel.detector import PixelDetector
from support.batches import assert_same_result, cluster_in_parts, cluster_to_files, make_random_case
from support.timepix3 import encode_chunk, encode_edge, encode_pixel

SQUARE = {"event": [0, 1, 2, 3], "x": [0, 0, 5, 5], "y": [0, 5, 0, 5]}


def write_planes(directory, *planes):
    paths = [directory / f"plane{index}.parquet" for index in range(len(planes))]
    for path, plane in zip(paths, planes, strict=True):
        pq.write_table(pa.table(plane), path)
    return paths


@pytest.mark.parametrize("seed", range(10))
def test_planes_equal_one_table_with_a_module_column(target, seed, tmp_path, set_batch_rows):
    hits, settings = make_random_case(seed)
    hits["module"] = np.random.default_rng(seed).choice(np.array([0, 2, 3], np.int32), len(hits["x"]))
    if "time" in hits and seed % 2:
        del hits["event"]
    table = pa.table(hits).sort_by("module")
    planes = [table.filter(np.asarray(table["module"]) == index).drop(["module"]) for index in range(4)]
    paths, expected = write_planes(tmp_path, *planes), hitmill.cluster(table, **settings)
    settings["file_role"] = "module"
    result = hitmill.cluster(paths, device=target, **settings)
    assert (result.clusters, result.counters) == (expected.clusters, expected.counters)
    np.testing.assert_array_equal(result.labels, expected.labels)
    set_batch_rows(8)
    assert_same_result(cluster_to_files(tmp_path, paths, device=target, **settings), result)
    assert_same_result(cluster_in_parts(4, paths, **settings)[0], result)


def test_streamed_planes_are_read_once_in_small_batches(tmp_path, set_batch_rows, monkeypatch):
    set_batch_rows(50)
    sizes, cluster_batch = [], PixelDetector.cluster_batch

    def record_batch(self, batch, *arguments):
        sizes.append(batch.hit_count)
        return cluster_batch(self, batch, *arguments)

    monkeypatch.setattr(PixelDetector, "cluster_batch", record_batch)
    plane = {"event": np.arange(1000) // 3, "x": np.arange(1000), "y": np.zeros(1000, int)}
    result = cluster_to_files(tmp_path, write_planes(tmp_path, plane, plane, plane), file_role="module")
    assert result.counters.clusters == 3 * 334
    assert sum(sizes) == 3000
    assert max(sizes) <= 150


def test_raw_planes_have_their_own_clock_and_edges(tmp_path):
    paths = [tmp_path / "first.tpx3", tmp_path / "second.tpx3"]
    for path, edge in zip(paths, (160, 320), strict=True):
        path.write_bytes(encode_chunk(encode_edge(edge), encode_pixel(800, 3, 4)))
    clusters = hitmill.cluster(paths, file_role="module").clusters
    assert clusters["module"].to_pylist() == [0, 1]
    assert clusters["tof"].to_pylist() == [1000, 750]


def test_each_plane_has_its_own_mask(service, tmp_path):
    paths = write_planes(tmp_path, SQUARE, SQUARE, SQUARE)
    masks = [tmp_path / f"mask{index}.txt" for index in range(3)]
    for path, text in zip(masks, ("c 0\n", "r 5\np 0 0\n", "x,y\n5,5\n"), strict=True):
        path.write_text(text)
    is_masked = [[1, 1, 0, 0], [1, 1, 0, 1], [0, 0, 0, 1]]
    with hitmill.Client(service.url) as client:
        for mask in (masks, {2: [(5, 5)], 0: masks[0], 1: masks[1]}):
            for cluster in (hitmill.cluster, client.cluster):
                labels = cluster(paths, file_role="module", mask=mask).labels
                assert (labels < 0).reshape(3, 4).tolist() == is_masked


def test_hot_pixels_are_found_and_masked_in_their_plane(tmp_path):
    noisy = {"event": np.arange(40), "x": [5] * 38 + [0, 9], "y": [5] * 38 + [0, 9]}
    paths = write_planes(tmp_path, SQUARE, noisy)
    mask = hitmill.find_hot_pixels(paths, file_role="module")
    assert mask.to_pylist() == [{"module": 1, "x": 5, "y": 5, "hits": 38, "typical": 1}]
    assert hitmill.cluster(paths, file_role="module", mask=mask).counters.hits_masked == 38
    assert not hitmill.find_hot_pixels(paths, file_role="module", factor=30)
    with pytest.raises(hitmill.InputError, match="`factor` must be a number"):
        hitmill.find_hot_pixels(paths, factor=0)


@pytest.mark.parametrize(
    ("second", "settings", "message"),
    [
        (SQUARE | {"module": [0, 0, 1, 1]}, {}, "plane1.parquet: .* would replace its column 'module'"),
        (SQUARE | {"charge": [1] * 4}, {}, "all planes need the same columns"),
        (SQUARE, {"mask": ["a.txt", "b.txt", "c.txt"]}, "lists 3 files for 2 planes"),
        (SQUARE, {"separate_files": True}, "set one"),
        (SQUARE, {"detector": "alice-tpc"}, "has no modules"),
        (SQUARE, {"mask": {0: {"module": [1], "x": [0], "y": [0]}}}, "names another module"),
    ],
)
def test_ambiguous_planes_are_refused(tmp_path, second, settings, message):
    with pytest.raises(hitmill.InputError, match=message):
        hitmill.cluster(write_planes(tmp_path, SQUARE, second), file_role="module", **settings)


def test_table_in_memory_has_no_file_role():
    with pytest.raises(hitmill.InputError, match="needs a list of files"):
        hitmill.cluster(SQUARE, file_role="module")
