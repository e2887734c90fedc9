"""An existing file is replaced only if it is empty, an output of the same kind, or ``overwrite`` is set."""

import gzip

import h5py
import pyarrow as pa
import pytest
import uproot

import hitmill
from hitmill.hot_pixels import select_hot_pixels
from hitmill.writers import validate_cluster_outputs, validate_table_outputs, write_table
from hitmill.writers.output_kinds import mark_simulated

EXTENSIONS = ["parquet", "arrow", "arrows", "csv", "tsv", "csv.gz", "json", "jsonl", "h5", "root"]
KINDS = ["clusters", "labels", "peaks", "tracks", "mask", "hits"]
HITS = pa.table({"event": [0], "module": [0], "x": [1], "y": [1], "charge": [5], "size": [1]})


@pytest.fixture(scope="module")
def tables():
    """Pairs of a kind and a table as hitmill makes it. Measured hits are of no kind."""
    digits = {"sector": [1], "row": [1], "pad": [5], "time": [1], "charge": [50]}
    tpc = hitmill.cluster(digits, detector="alice-tpc", peaks=True)
    hits = {"x": [1], "y": [1]}
    return [
        (None, HITS),
        ("clusters", hitmill.cluster(hits).clusters),
        ("clusters", tpc.clusters),
        ("clusters", hitmill.cluster(digits, detector="alice-tpc", packed=True).clusters),
        ("peaks", tpc.peaks),
        ("labels", pa.table({"cluster": [0]})),
        ("tracks", hitmill.resolve({"segment": [4, 7]}, {"source": [4], "target": [7]}).tracks),
        ("mask", select_hot_pixels(pa.table({"x": [1, 9], "y": [1, 9], "hits": [900, 1]}), 5, 5)),
    ]


def is_replaceable(path, kind, **options):
    try:
        validate_table_outputs({kind: path}, **options)
    except hitmill.InputError as error:
        if "--overwrite" not in str(error):
            raise
        return False
    return True


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_output_is_replaceable_only_by_its_own_kind(tmp_path, tables, extension):
    path = tmp_path / f"out.{extension}"
    for kind, table in tables:
        write_table(table, path)
        assert [other for other in KINDS if is_replaceable(path, other)] == ([kind] if kind else [])
        assert is_replaceable(path, "hits", overwrite=True)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_empty_file_and_result_without_rows_are_replaceable(tmp_path, tables, extension):
    (path := tmp_path / f"out.{extension}").touch()
    assert is_replaceable(path, "clusters")
    write_table(tables[1][1][:0], path)
    assert is_replaceable(path, "clusters")


@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize(
    "content", [b"notes\n", b"\n1,2\n", b"[[1, 2]]", b"{}\n{}", b"PAR1\xff\x00", gzip.compress(b"1")]
)
def test_unreadable_file_is_not_replaceable(tmp_path, extension, content):
    (path := tmp_path / f"out.{extension}").write_bytes(content)
    assert not is_replaceable(path, "clusters")


@pytest.mark.parametrize("extension", ["parquet", "arrow", "h5", "root"])
def test_binary_format_is_identified_by_its_metadata(tmp_path, tables, extension):
    path, clusters = tmp_path / f"out.{extension}", tables[1][1]
    write_table(clusters.replace_schema_metadata(), path)
    assert not is_replaceable(path, "clusters")
    write_table(clusters.select(["x"]), path)  # The columns of a detector that is registered later.
    assert is_replaceable(path, "clusters")
    write_table(mark_simulated(HITS, "hits"), path)
    assert [kind for kind in KINDS if is_replaceable(path, kind)] == ["hits"]


def test_container_with_added_data_is_not_replaceable(tmp_path, tables):
    write_table(tables[1][1], hdf5_path := tmp_path / "out.h5")
    write_table(tables[1][1], root_path := tmp_path / "out.root")
    with h5py.File(hdf5_path, "a") as file:
        file["analysis"] = [1, 2]
    with uproot.update(root_path) as file:
        file.mktree("analysis", {"a": "int32"})
    assert not is_replaceable(hdf5_path, "clusters")
    assert not is_replaceable(root_path, "clusters")


@pytest.mark.parametrize(
    ("inputs", "settings"),
    [
        ("in.csv", {}),
        (["other.csv", "~/in.csv"], {}),
        ("other.csv", {"mask": "in.csv"}),
        ("other.csv", {"calibration": {"a": "in.csv"}}),
    ],
)
def test_input_is_never_replaceable(tmp_path, monkeypatch, inputs, settings):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    write_table(HITS, "in.csv")
    with pytest.raises(hitmill.InputError, match="is an input"):
        validate_cluster_outputs(tmp_path / "in.csv", None, None, inputs, settings, overwrite=True)
