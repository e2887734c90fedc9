import csv
import io
import json
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import uproot

import hitmill
from hitmill.readers import Upload, read_table
from hitmill.schemas.formats import FORMATS
from hitmill.writers import encode_table, open_table_writers, write_table, write_tables
from support.files import make_hits

EXTENSIONS = ["parquet", "arrow", "arrows", "csv", "tsv", "csv.gz", "json", "jsonl", "h5", "root"]
every_extension = pytest.mark.parametrize("extension", EXTENSIONS)


@every_extension
def test_table_written_in_batches_round_trips_exactly(tmp_path, extension):
    table, path = pa.table(make_hits()), tmp_path / f"out.{extension}"
    with open_table_writers({path: table.schema}) as writers:
        for batch in (table[:0], table[:100], table[100:100], table[100:]):
            writers[path].write(batch)
    assert read_table(path).to_pydict() == table.to_pydict()
    assert list(tmp_path.iterdir()) == [path]


def test_batches_may_cross_hdf5_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("hitmill.writers.hdf5.CHUNK_BYTES", 80)
    table, path = pa.table({"a": range(47)}), tmp_path / "out.h5"
    with open_table_writers({path: table.schema}) as writers:
        for batch in (table[:3], table[3:10], pa.concat_tables([table[10:35], table[35:]])):
            writers[path].write(batch)
    assert read_table(path) == table


@pytest.mark.parametrize("extension", ["h5", "root"])
def test_booleans_and_missing_floats_are_written_as_numbers(tmp_path, extension):
    write_table(pa.table({"a": [True, False], "b": [0.5, None]}), path := tmp_path / f"out.{extension}")
    assert str(read_table(path).to_pydict()) == "{'a': [True, False], 'b': [0.5, nan]}"


@every_extension
def test_table_with_no_rows_is_a_valid_file(tmp_path, extension):
    with open_table_writers({tmp_path / f"out.{extension}": pa.table(make_hits()).schema}):
        pass
    assert len(hitmill.read(tmp_path / f"out.{extension}")) == 0


@every_extension
def test_failure_leaves_the_old_file_and_no_other(tmp_path, extension):
    table, path = pa.table(make_hits()), tmp_path / f"out.{extension}"
    path.write_text("old")

    def write_and_interrupt():
        with open_table_writers({path: table.schema}) as writers:
            writers[path].write(table)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


def test_several_files_appear_together_or_not_at_all(tmp_path):
    with pytest.raises(hitmill.InputError, match="nulls"):
        write_tables(
            {tmp_path / "a.csv": pa.table(make_hits()), tmp_path / "b.h5": pa.table({"a": [1, None]})}
        )
    assert not list(tmp_path.iterdir())


def test_file_that_is_replaced_keeps_its_permissions_and_its_links(tmp_path):
    target, link = tmp_path / "target.csv", tmp_path / "link.csv"
    target.touch(0o600)
    link.symlink_to(target)
    write_table(pa.table({"a": [1]}), link)
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (True, "a\n1\n", 0o600)


def test_name_may_be_as_long_as_the_file_system_allows(tmp_path):
    write_table(pa.table({"a": [1]}), path := tmp_path / ("簇" * 83 + ".csv"))
    assert path.read_text() == "a\n1\n"


def test_only_the_last_extension_selects_the_delimiter(tmp_path):
    write_table(pa.table({"a": [1], "b": [2]}), path := tmp_path / "hits.tsv.clusters.csv")
    assert path.read_text() == "a,b\n1,2\n"


@pytest.mark.parametrize("name", ["out.xlsx", "out", "out.tpx3", "out.parquet.gz", "absent/out.csv"])
def test_unwritable_path_is_rejected(tmp_path, name):
    with pytest.raises(hitmill.InputError, match="out"):
        write_table(pa.table(make_hits()), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [name for name, entry in FORMATS.items() if entry.is_streamable])
@pytest.mark.parametrize("row_count", [0, 2, 25_000])
def test_encoded_chunks_contain_all_rows(name, row_count, monkeypatch):
    monkeypatch.setattr("hitmill.writers.tables.ROWS_PER_CHUNK", 10_000)
    table, chunks = pa.table(make_hits(row_count)), list(encode_table(pa.table(make_hits(row_count)), name))
    assert len(chunks) == max(-(-row_count // 10_000), 1)
    assert hitmill.read(Upload(b"".join(chunks), name)).to_pydict() == table.to_pydict()


def test_json_is_strict_json():
    table = pa.table(
        {'a"é': [np.nan, np.inf, 1.5, None], "b": [True, False, None, True], "c": ['"\n', "", "é", None]}
    )
    rows = json.loads(b"".join(encode_table(table, "json")), parse_constant=pytest.fail)
    assert rows == table.set_column(0, 'a"é', [[None, None, 1.5, None]]).to_pylist()


def test_text_stays_text_in_a_spreadsheet():
    table = pa.table({"=1+1": ["=2+2", "@x", "-3+3", 'a,"b"'], "n": [-1, 2, 3, 4]})
    rows = list(csv.reader(io.StringIO(b"".join(encode_table(table, "csv")).decode())))
    assert rows == [["'=1+1", "n"], ["'=2+2", "-1"], ["'@x", "2"], ["'-3+3", "3"], ['a,"b"', "4"]]


def test_settings_are_stored_in_the_metadata(tmp_path):
    clusters = hitmill.cluster({"x": [1], "y": [1]}, min_size=1).clusters
    settings = clusters.schema.metadata[b"hitmill"]
    for extension in ("parquet", "arrow", "h5", "root"):
        write_table(clusters, tmp_path / f"out.{extension}")
    assert pq.read_schema(tmp_path / "out.parquet").metadata[b"hitmill"] == settings
    assert pa.ipc.open_file(tmp_path / "out.arrow").schema.metadata[b"hitmill"] == settings
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["Clusters"].attrs["hitmill"] == settings.decode()
    with uproot.open(tmp_path / "out.root") as file:
        assert (file["hitmill"], file["Clusters"].num_entries) == (settings.decode(), 1)


def test_full_disk_raises_and_leaves_no_file(tmp_path):
    script = f"""
import resource, numpy, pyarrow, pytest, hitmill, hitmill.writers
table = pyarrow.table({{"a": numpy.random.default_rng(0).random(200_000)}})
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for extension in {EXTENSIONS}:
    with pytest.raises(hitmill.HitmillError, match="cannot write .*File too large"):
        hitmill.writers.write_table(table, f"out.{{extension}}")
"""
    subprocess.run([sys.executable, "-B", "-c", script], cwd=tmp_path, check=True)
    assert list(tmp_path.iterdir()) == []


def read_with_own_library(path):
    """Read the columns of an output without hitmill's readers."""
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            records = file["Hits"][:]
        return {"module": [value.decode() for value in records["module"]], "n": records["n"].tolist()}
    if path.suffix == ".root":
        with uproot.open(path) as file:
            return {name: values.tolist() for name, values in file["Hits"].arrays(library="np").items()}
    if ".csv" in path.suffixes or path.suffix == ".tsv":
        options = pyarrow.csv.ParseOptions(
            delimiter="\t" if path.suffix == ".tsv" else ",", newlines_in_values=True
        )
        return pyarrow.csv.read_csv(path, parse_options=options).to_pydict()
    if path.suffix in (".json", ".jsonl"):
        return pd.read_json(path, lines=path.suffix == ".jsonl").to_dict("list")
    readers = {".arrow": pa.ipc.open_file, ".arrows": pa.ipc.open_stream}
    return (
        readers[path.suffix](path).read_all() if path.suffix in readers else pq.read_table(path)
    ).to_pydict()


@every_extension
@pytest.mark.parametrize(
    "text_type", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())]
)
def test_text_ids_are_written_in_every_format(tmp_path, monkeypatch, extension, text_type):
    monkeypatch.setattr("hitmill.writers.hdf5.CHUNK_BYTES", 64)
    ids = ["A1", "007", 'a "b",\tc\nd', "Sensor-é簇", "x" * 300, "A1"] * 3
    table = pa.table({"module": pa.array(ids).cast(text_type), "n": range(len(ids))})
    with open_table_writers({(path := tmp_path / f"out.{extension}"): table.schema}) as writers:
        for batch in (table[:1], table[1:1], table[1:]):
            writers[path].write(batch)
    assert read_with_own_library(path) == table.to_pydict()
