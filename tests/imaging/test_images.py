"""Images: the bins against a loop, the three files, the command and the service."""

import io
import json
import math

import h5py
import numpy as np
import pyarrow as pa
import pytest
import tifffile
from click.testing import CliRunner

import hitmill
from hitmill.cli import main
from hitmill.images.accumulator import ImageAccumulator
from hitmill.images.files import Image
from hitmill.schemas.images import parse_image_settings
from hitmill.simulate.examples import simulate_radiograph
from hitmill.writers import write_table
from support.shared import get_real_file

TOF_BINS = (4, (1e6, 9e6))


def count_clusters(clusters, super_resolution, edges, frame):
    """The reference: one cluster and one bin at a time."""
    width, height = (math.ceil(side * super_resolution) for side in frame)
    counts = np.zeros((len(edges) - 1, height, width), int)
    for x, y, tof in zip(clusters["x"], clusters["y"], clusters["tof"], strict=True):
        column, row = math.floor((x + 0.5) * super_resolution), math.floor((y + 0.5) * super_resolution)
        for index in range(len(edges) - 1):
            if edges[index] <= tof < edges[index + 1] and 0 <= column < width and 0 <= row < height:
                counts[index, row, column] += 1
    return counts


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The start of a simulated raw run with TDC edges."""
    path = tmp_path_factory.mktemp("run") / "run.tpx3"
    path.write_bytes(simulate_radiograph()[1])
    return path


@pytest.fixture(scope="module")
def result(run):
    return hitmill.cluster(run, device="cpu")


@pytest.mark.parametrize("seed", range(8))
def test_counts_match_the_reference_in_any_batches(target, seed):
    rng = np.random.default_rng(seed)
    clusters = {name: rng.integers(-8, 60, 300) / rng.choice([4, 6]) for name in ("x", "y", "tof")}
    clusters["tof"][::11], clusters["module"] = np.nan, rng.integers(2, size=300)
    edges = np.unique(rng.integers(0, 40, 6) / 4).tolist()
    scale, frame = rng.choice([0.5, 1, 2, 3]), [None, (5, 7)][seed % 2]
    settings = parse_image_settings(
        {"super_resolution": scale, "tof_bins": edges, "module": 1, "frame": frame}
    )
    with target.activate():
        accumulator = ImageAccumulator(target, settings, {"detector": "pixel"})
        for rows in np.split(np.argsort(clusters["x"]), np.sort(rng.integers(300, size=4))):
            accumulator.add_clusters({name: values[rows] for name, values in clusters.items()})
        image = accumulator.finish()
    selected = {name: values[clusters["module"] == 1] for name, values in clusters.items()}
    frame = frame or [math.floor(selected[name].max() + 0.5) + 1 for name in "xy"]
    expected = count_clusters(selected, scale, edges, frame)
    assert expected.any()
    np.testing.assert_array_equal(image.counts, expected)
    assert image.spectrum.tolist() == expected.sum((1, 2)).tolist()
    assert image.outside_count == len(selected["x"]) - expected.sum()


@pytest.mark.parametrize(
    ("tof_bins", "edges"),
    [
        (np.array([0, 1, 5]), [0, 1, 5]),
        ("0, 1e3", [0, 1000]),
        ((2, (0, 5)), [0, 2.5, 5]),
        ("0:5:2", [0, 2.5, 5]),
        ("[2, [0, 5]]", [0, 2.5, 5]),
        ((2, (1, 100), "log"), [1, 10, 100]),
        ("1:100:2:log", [1, 10, 100]),
    ],
)
def test_each_form_of_tof_bins_gives_its_edges(tof_bins, edges):
    assert parse_image_settings({"tof_bins": tof_bins}).tof_bins == pytest.approx(edges)


@pytest.mark.parametrize(
    "tof_bins", [5, "5", [], [2, 1], [0, np.nan], "a,b", "[", "0:5:0", "0:5:1e9", "0:5:2:log", (2, (0, 1, 2))]
)
def test_invalid_tof_bins_are_refused(tof_bins):
    with pytest.raises(hitmill.InputError, match="tof_bins"):
        parse_image_settings({"tof_bins": tof_bins})


def test_frame_is_the_sensor():
    hits = {"x": [3], "y": [5], "charge": [9000]}
    timed = hits | {"time": [0]}
    assert hitmill.cluster(hits).image().shape == (6, 4)
    assert hitmill.cluster(hits, min_size=2).image().tolist() == [[0]]
    assert hitmill.cluster(hits, detector="cms-phase1").image().shape == (416, 160)
    assert hitmill.cluster(timed, detector="timepix3").image(2).shape == (512, 512)
    assert hitmill.cluster(timed, detector="timepix3", layout="quad", chip_gap=2).image().shape == (514, 514)
    assert hitmill.cluster(timed | {"x": [300]}, detector="timepix3").image().shape == (512, 512)


def test_several_modules_need_a_module_and_large_images_are_refused():
    result = hitmill.cluster({"module": ["DUT", "REF"], "x": [0, 1], "y": [0, 0]})
    assert result.image(module="REF").tolist() == [[0, 1]]
    for bins, message in [
        ({}, "several modules, such as 'DUT' and 'REF'"),
        ({"module": "dut"}, "does not occur"),
        ({"module": "DUT", "tof_bins": [0, 1]}, "needs the cluster column `tof`"),
        ({"module": "DUT", "super_resolution": 40_000}, "exceeds the limit of 1,000,000,000 cells"),
    ]:
        with pytest.raises(hitmill.InputError, match=message):
            result.image(**bins)


@pytest.mark.parametrize("extension", ["tiff", "h5", "npy"])
def test_streamed_file_equals_the_image_in_memory(run, result, tmp_path, set_batch_rows, extension):
    set_batch_rows(20_000)
    path, expected = tmp_path / f"stack.{extension}", result.image(2, TOF_BINS)
    outcome = hitmill.image_file(run, path, super_resolution=2, tof_bins=TOF_BINS, device="cpu")
    assert outcome.counters == result.counters
    image = hitmill.read_image(path)
    assert image.tof_edges.tolist() == [1e6, 3e6, 5e6, 7e6, 9e6]
    assert image.spectrum.tolist() == np.histogram(result.clusters["tof"], image.tof_edges)[0].tolist()
    assert 0 < image.outside_count == len(result.clusters) - expected.sum() < len(result.clusters)
    np.testing.assert_array_equal(image.counts, expected)
    if extension == "h5":
        with h5py.File(path) as file:
            np.testing.assert_array_equal(file["counts"], expected)
    else:
        np.testing.assert_array_equal({"tiff": tifffile.imread, "npy": np.load}[extension](path), expected)


@pytest.mark.parametrize("shape", [(2, 3), (1, 2, 3), (3, 1, 4)])
@pytest.mark.parametrize(("count", "dtype"), [(2**16 - 1, "u2"), (2**16, "f4"), (2**24 + 1, "i4")])
def test_tiff_has_the_smallest_exact_type(tmp_path, shape, count, dtype):
    counts, edges = np.full(shape, count, np.int32), np.arange(shape[0] + 1.0) if shape[2:] else None
    Image(counts, edges, counts.sum((-2, -1)).ravel(), 0, 1).save(tmp_path / "image.tif")
    with tifffile.TiffFile(tmp_path / "image.tif") as tiff:
        assert (tiff.pages[0].dtype, tiff.is_imagej) == (dtype, dtype != "i4")
    np.testing.assert_array_equal(hitmill.read_image(tmp_path / "image.tif").counts, counts, strict=True)


@pytest.mark.parametrize("name", ["image.tiff", "image.h5", "image.npy"])
def test_command_replaces_only_an_earlier_image(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_table(pa.table({"x": [0, 2], "y": [0, 0]}), "hits.h5")
    tifffile.imwrite("image.tiff", np.ones((2, 2), np.uint16), imagej=True)
    np.save("image.npy", np.ones((2, 2)))
    write_table(pa.table({"x": [0], "y": [0]}), "image.h5")

    def run_command(options):
        return CliRunner().invoke(main, f"image hits.h5 {options}", catch_exceptions=False)

    assert "is not an earlier image output" in run_command(f"-o {name}").stderr
    assert "is an input" in run_command("-o hits.h5 --overwrite").stderr
    assert run_command(f"-o {name} --overwrite").exit_code == 0
    completed = run_command(f"-o {name} --frame 2x1 --json")
    assert "and 1 are outside" in completed.stderr
    assert json.loads(completed.stdout)["complete"]
    assert hitmill.read_image(name).counts.tolist() == [[1, 0]]


def test_service_returns_the_same_image(service, run, result, tmp_path):
    expected = result.image(2, TOF_BINS)
    with hitmill.Client(service.url) as client:
        job = client.submit(run, labels=False)
        np.testing.assert_array_equal(job.fetch_image(super_resolution=2, tof_bins=TOF_BINS).counts, expected)
        with pytest.raises(hitmill.InputError, match="exceeds the limit of 134,217,728 cells"):
            job.fetch_image(super_resolution=64)
    response = service.http.get(f"/v1/jobs/{job.id}/image?super_resolution=2&tof_bins=1e6:9e6:4")
    assert response.headers["content-disposition"] == 'attachment; filename="run.image.tiff"'
    np.testing.assert_array_equal(tifffile.imread(io.BytesIO(response.content)), expected)
    for query in ("tof_bins=3,1", "superresolution=2", "format=png"):
        assert service.http.get(f"/v1/jobs/{job.id}/image?{query}").status_code == 422
    arguments = ["image", str(run), "-o", str(tmp_path / "image.h5"), "--server", service.url]
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    np.testing.assert_array_equal(hitmill.read_image(tmp_path / "image.h5").counts, result.image())


def test_lanl_run_has_the_reference_spectrum(tmp_path, set_batch_rows):
    set_batch_rows(50_000)
    settings = {"weighting": "none", "min_size": 2, "max_size": 64, "time_walk": {"a": 778, "b": 4, "c": -9}}
    settings["stages"] = [{"radius": 10, "time_window": 10_000, "weighting": "none"}]
    path, bins = get_real_file("lanl_neutron_part1.tpx3"), (5, (0, 5e6))
    image = hitmill.image_file(path, tmp_path / "stack.tiff", tof_bins=bins, **settings).image
    assert image.spectrum.tolist() == [7487, 2694, 3588, 3758, 1952]
    assert image.outside_count == 22_667 - image.spectrum.sum()
    np.testing.assert_array_equal(image.counts, hitmill.cluster(path, **settings).image(tof_bins=bins))
