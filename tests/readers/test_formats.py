"""Properties of every file format."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill.readers import Upload, estimate_row_count, open_batches, open_hits, read_table
from hitmill.readers.files import read_each_file
from hitmill.readers.memory import open_memory
from hitmill.schemas.formats import FORMATS, Format
from support.files import SAVERS, make_hits, save_hits, to_lists

for_each_format = pytest.mark.parametrize("name", SAVERS)


@for_each_format
def test_file_round_trips_exactly(tmp_path, name):
    path = save_hits(make_hits(), tmp_path / name)
    assert hitmill.read(path).to_pydict() == to_lists(make_hits())
    assert read_table(path).to_pydict() == to_lists(make_hits())


@for_each_format
def test_upload_format_is_detected_from_bytes(tmp_path, name):
    data = save_hits(make_hits(), tmp_path / name).read_bytes()
    assert hitmill.read(Upload(pa.py_buffer(data))).to_pydict() == to_lists(make_hits())


@for_each_format
@pytest.mark.parametrize("batch_rows", [7, 100, 10_000])
def test_batches_concatenate_to_whole_read(tmp_path, name, batch_rows):
    path = save_hits(make_hits(), tmp_path / name)
    whole, batches = open_hits(path, {}), list(open_batches(path, {}, batch_rows))
    assert all(0 < len(batch) <= batch_rows and batch.names == whole.names for batch in batches)
    assert [batch.first_row for batch in batches] == np.cumsum([0, *map(len, batches)])[:-1].tolist()
    assert [batch.progress for batch in batches] == sorted(batch.progress for batch in batches)
    for column, values in whole.columns.items():
        assert {batch.columns[column].dtype for batch in batches} == {values.dtype}
        assert np.concatenate([batch.columns[column] for batch in batches]).tolist() == values.tolist()


@for_each_format
def test_file_without_rows_gives_no_hits(tmp_path, name):
    path = save_hits(make_hits(0), tmp_path / name)
    assert len(hitmill.read(path)) == 0
    assert [len(batch) for batch in open_batches(path, {}, 10)] == [0]


@for_each_format
def test_invalid_value_error_names_row_in_file(tmp_path, name):
    columns = make_hits()
    columns["x"] = np.where(np.arange(300) == 234, 2.5, columns["x"])
    path = save_hits(columns, tmp_path / name)
    with pytest.raises(hitmill.InputError, match=rf"{name}: column 'x', row 234: 2.5 is not a whole"):
        list(open_batches(path, {}, 50))


@pytest.mark.parametrize("name", sorted(set(SAVERS) - {"hits.csv", "hits.jsonl"}))
def test_truncated_file_is_refused(tmp_path, name):
    data = save_hits(make_hits(), tmp_path / name).read_bytes()
    for length in {*range(1, len(data), len(data) // 23), len(data) - 8, len(data) - 1}:
        with pytest.raises(hitmill.InputError):
            hitmill.read(Upload(data[:length]))


@pytest.mark.parametrize(("name", "removed_bytes"), [("hits.csv", 25), ("hits.jsonl", 3)])
def test_truncated_last_row_is_refused(tmp_path, name, removed_bytes):
    data = save_hits(make_hits(), tmp_path / name).read_bytes()
    with pytest.raises(hitmill.InputError, match=r"row 299.*truncated"):
        hitmill.read(Upload(data[:-removed_bytes]))


def test_arrow_stream_truncated_between_batches_is_refused():
    sink, batch = pa.BufferOutputStream(), pa.record_batch(make_hits())
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write(batch)
        boundary = sink.tell()
        writer.write(batch)
    data = sink.getvalue()
    assert len(pa.ipc.open_stream(data[:boundary]).read_all()) == len(batch)
    with pytest.raises(hitmill.InputError, match="truncated"):
        hitmill.read(Upload(data[:boundary]))
    with pytest.raises(hitmill.InputError, match="bytes follow"):
        hitmill.read(Upload(data.to_pybytes() * 2))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("hits.csv", b"", "0 bytes"),
        ("hits.bin", bytes(range(256)), "neither text nor"),
        ("hits.parquet", b"x,y\n1,2\n", "cannot be read as parquet"),
    ],
)
def test_non_table_file_error_names_file(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(hitmill.InputError, match=f"{name}: .*{message}"):
        hitmill.read(tmp_path / name)


def test_missing_file_and_directory_are_input_errors(tmp_path):
    with pytest.raises(hitmill.InputError, match=r"absent\.csv: No such file"):
        hitmill.read(tmp_path / "absent.csv")
    with pytest.raises(hitmill.InputError, match="Is a directory"):
        hitmill.read(tmp_path)


def test_tilde_prefix_need_not_be_home_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~hits.csv").write_text("x,y\n1,2\n")
    assert hitmill.cluster_file("~hits.csv", "~clusters.csv").counters.clusters == 1
    assert len(read_table("~clusters.csv")) == 1


def test_memory_mapped_arrow_file_is_read_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("hitmill.readers.formats.arrow.SINGLE_READ_BYTES", 0)
    path = save_hits(make_hits(), tmp_path / "hits.arrows")
    batches = [batch.to_table() for batch in open_batches(path, {}, 70)]
    assert pa.concat_tables(batches).to_pydict() == hitmill.read(path).to_pydict() == to_lists(make_hits())


def test_signature_outranks_extension(tmp_path):
    path = save_hits(make_hits(), tmp_path / "hits.parquet").rename(tmp_path / "odd: name.csv")
    assert len(hitmill.read(path)) == 300


@pytest.mark.parametrize("row_counts", [(300, 300), (300, 5), (5, 300)])
@pytest.mark.parametrize("name", ["hits.parquet", "hits.feather", "records.h5", "tree.root", "columns.npz"])
def test_concatenated_files_are_refused(tmp_path, name, row_counts):
    first, second = (save_hits(make_hits(count), tmp_path / name).read_bytes() for count in row_counts)
    with pytest.raises(hitmill.InputError, match=r"second file starts|cannot be read as arrow"):
        hitmill.read(Upload(first + second))


def test_parquet_page_index_is_not_a_second_file(tmp_path):
    pq.write_table(pa.table(make_hits()), tmp_path / "a.parquet", write_page_index=True, row_group_size=10)
    assert len(hitmill.read(tmp_path / "a.parquet")) == 300


@pytest.mark.parametrize("title", ["TPX3 run 12", "PAR1 scan", "ARROW1"])
def test_title_line_is_not_a_signature(title):
    assert len(hitmill.read(Upload(f"{title}\nx,y\n1,2\n".encode()))) == 1


def test_format_setting_outranks_extension(tmp_path):
    path = save_hits(make_hits(), tmp_path / "hits.csv").rename(tmp_path / "hits.h5")
    assert len(hitmill.read(path, format="csv")) == 300
    with pytest.raises(hitmill.InputError, match="unknown format 'xls'; choose from arrow"):
        hitmill.read(path, format="xls")


@pytest.mark.parametrize("source", [Upload(b"0 0 0 0\n0 5 0 0\n"), np.zeros((4, 4))])
def test_headerless_matrix_error_names_frames_format(source):
    with pytest.raises(hitmill.InputError, match='format="frames"'):
        hitmill.read(source)


@for_each_format
def test_row_count_estimate_is_within_a_factor_of_ten(tmp_path, name):
    path = save_hits({name: np.zeros(3000, np.int32) for name in "xy"}, tmp_path / name)
    assert 300 <= estimate_row_count(Upload(path), {}) <= 30_000
    assert estimate_row_count(Upload(b"PAR1\0"), {}) == 0


@read_each_file
def read_byte_pairs(file, request):
    with file.open() as stream:
        x, y = np.frombuffer(stream.read()[4:], np.uint8).reshape(-1, 2).T
    yield open_memory({"x": x, "y": y})


def test_new_format_needs_one_reader_and_one_registry_entry(monkeypatch):
    entry = Format(
        "pairs",
        (".pairs",),
        ("application/x-pairs",),
        reader=f"{__name__}:read_byte_pairs",
        signature=b"XY\0\0",
    )
    monkeypatch.setitem(FORMATS, entry.name, entry)
    assert hitmill.read(Upload(b"XY\0\0\1\2\3\4")).to_pydict() == {"x": [1, 3], "y": [2, 4]}
