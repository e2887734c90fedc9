"""HDF5, ROOT and NumPy files, which can hold more than one table, and the limits on uploads."""

import gzip
import io
import shutil
from pathlib import Path

import awkward as ak
import h5py
import numpy as np
import pyarrow as pa
import pytest
import uproot

import hitmill
from hitmill.readers import Upload, files, open_batches
from hitmill.writers import write_table
from support.files import SAVERS, make_hits, save_hits, to_records

EVENTS = {"x": [[1, 2], [], [3]], "y": [[4, 5], [], [6]]}
FLAT = {"event": [0, 0, 2], "x": [1, 2, 3], "y": [4, 5, 6]}


def write_hdf5(path, **tables):
    with h5py.File(path, "w") as file:
        for name, columns in tables.items():
            file[name] = to_records(columns)
    return path


def write_root(path, **tables):
    with uproot.recreate(path) as file:
        for name, columns in tables.items():
            file.mktree(name, {key: values.dtype for key, values in columns.items()}).extend(columns)
    return path


@pytest.mark.parametrize("write", [write_hdf5, write_root])
def test_table_is_selected_by_setting_then_name_then_columns(tmp_path, write):
    other = {"temperature": np.ones(3)}
    path = write(tmp_path / "a", Hits=make_hits(1), more=make_hits(2), other=other)
    assert [len(hitmill.read(path, table=name)) for name in (None, "more", "/more")] == [1, 2, 2]
    with pytest.raises(hitmill.InputError, match=r"no table 'mor'; the file has .*'more'"):
        hitmill.read(path, table="mor")
    assert len(hitmill.read(write(tmp_path / "b", other=other, digis=make_hits(2)))) == 2
    with pytest.raises(hitmill.InputError, match="'one', 'two'; select one with the setting `table`"):
        hitmill.read(write(tmp_path / "c", one=make_hits(1), two=make_hits(2)))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["tree", "ntuple"])
def test_jagged_branch_entries_are_events(tmp_path, kind, nested):
    branches = (
        {"hits": ak.zip(EVENTS)} if nested else {name: ak.Array(values) for name, values in EVENTS.items()}
    )
    path = tmp_path / "events.root"
    with uproot.recreate(path) as file:
        if kind == "tree":
            types = {name: values.type.content for name, values in branches.items()}
            file.mktree("events", types, field_name=lambda outer, inner: f"{outer}.{inner}").extend(branches)
        else:
            file.mkrntuple("events", branches)
    assert hitmill.read(path).to_pydict() == hitmill.read(Upload(path)).to_pydict() == FLAT
    assert pa.concat_tables(batch.to_table() for batch in open_batches(path, {}, 1)).to_pydict() == FLAT
    assert hitmill.read([path, path])["event"].to_pylist() == [0, 0, 2, 3, 3, 5]


@pytest.mark.parametrize("extension", ["parquet", "arrow"])
def test_jagged_batches_are_limited_by_hit_count(tmp_path, extension):
    table = pa.table({"x": [list(range(50))] * 20, "y": [[0] * 50] * 20})
    write_table(table, tmp_path / f"events.{extension}")
    batches = [batch.to_table() for batch in open_batches(tmp_path / f"events.{extension}", {}, 100)]
    assert [len(batch) for batch in batches] == [100] * 10
    assert pa.concat_tables(batches).equals(hitmill.read(table))


@pytest.mark.parametrize("order", "CF")
def test_plain_array_columns_are_positional(tmp_path, order):
    np.save(tmp_path / "hits.npy", np.array([[1, 2, 9], [3, 4, 9]], order=order))
    assert hitmill.read(tmp_path / "hits.npy", columns="x=f0,y=f1,charge=f2")["y"].to_pylist() == [2, 4]


def test_pickled_arrays_are_refused(tmp_path):
    objects = np.array([1, None], object)
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "b.npz", x=objects, y=[1, 2])
    for name in ("a.npy", "b.npz"):
        with pytest.raises(hitmill.InputError, match="pickled"):
            hitmill.read(tmp_path / name)


def add_external_link(file, other):
    file["Hits"] = h5py.ExternalLink(str(write_hdf5(other, Hits=make_hits())), "Hits")


def add_indirect_link(file, other):
    file["outside"] = h5py.ExternalLink(str(write_hdf5(other, Hits=make_hits())), "/")
    file["Hits"] = h5py.SoftLink("/outside/Hits")


def add_external_storage(file, other):
    data = to_records(make_hits())
    other.write_bytes(data.tobytes())
    file.create_dataset("Hits", data.shape, data.dtype, external=[(str(other), 0, data.nbytes)])


def add_virtual_dataset(file, other):
    layout = h5py.VirtualLayout((300,), to_records(make_hits()).dtype)
    layout[:] = h5py.VirtualSource(str(write_hdf5(other, Hits=make_hits())), "Hits", (300,))
    file.create_virtual_dataset("Hits", layout)


@pytest.mark.parametrize(
    "add_reference", [add_external_link, add_indirect_link, add_external_storage, add_virtual_dataset]
)
def test_only_trusted_hdf5_may_refer_to_other_files(tmp_path, add_reference):
    with h5py.File(tmp_path / "hits.h5", "w") as file:
        add_reference(file, tmp_path / "other")
    assert hitmill.read(tmp_path / "hits.h5")["x"].to_pylist() == make_hits()["x"].tolist()
    with pytest.raises(hitmill.InputError, match=r"^upload: .* refers to another file"):
        hitmill.read(Upload(tmp_path / "hits.h5"))


def test_root_upload_with_invalid_class_names_is_refused(tmp_path):
    data = write_root(tmp_path / "hits.root", Hits=make_hits()).read_bytes()
    assert b"fMaxBaskets" in data
    with pytest.raises(hitmill.InputError, match="not valid C"):
        hitmill.read(Upload(data.replace(b"fMaxBaskets", b"fMax'askets")))


@pytest.mark.parametrize(
    "name", [name for name in SAVERS if name not in ("hits.csv", "hits.npy", "hits.arrows")]
)
def test_unpacked_size_limit_applies_only_to_uploads(tmp_path, name, monkeypatch):
    monkeypatch.setattr(files, "UNPACKED_CEILING", 5000)
    path = save_hits(make_hits(), tmp_path / name)
    assert len(hitmill.read(path)) == 300
    with pytest.raises(hitmill.InputError, match="unpacks to more than"):
        hitmill.read(Upload(path))


def test_upload_stating_huge_table_is_refused():
    data = io.BytesIO()
    with h5py.File(data, "w") as file:
        file.create_dataset("Hits", (10**12,), to_records(make_hits()).dtype, chunks=(1000,))
    with pytest.raises(hitmill.InputError, match=r"unpacks to more than 1\.0 GiB"):
        hitmill.read(Upload(data.getvalue()))


@pytest.mark.parametrize("text", [b"[" * 10**6, b'{"x":' * 10**5, b'{"x": 1, "y": 1}\n' + b"[" * 10**6])
def test_deeply_nested_json_is_refused(text):
    for data in (text, gzip.compress(text)):
        with pytest.raises(hitmill.InputError, match="nested more than 200"):
            hitmill.read(Upload(data))


def test_too_many_columns_are_refused():
    columns = ",".join(f'"k{index}": [1]' for index in range(20_000))
    with pytest.raises(hitmill.InputError, match="20000 columns"):
        hitmill.read(Upload(f"{{{columns}}}".encode()))


def write_columns(path, columns):
    if path.suffix == ".npz":
        np.savez(path, **columns)
        return path
    with h5py.File(path, "w") as file:
        file.update(columns)
    return path


@pytest.mark.parametrize("name", ["hits.h5", "hits.npz"])
def test_arrays_of_other_shapes_are_never_skipped(tmp_path, name):
    path, hits = tmp_path / name, {"event": [0, 0], "x": [1, 2], "y": [1, 1]}
    assert hitmill.read(write_columns(path, hits | {"charge": [[3], [4]]}))["charge"].to_pylist() == [3, 4]
    assert hitmill.read(write_columns(path, hits | {"version": 3})).to_pydict() == hits
    for extra, message in [
        ({"charge": np.ones((2, 3))}, r"'charge' is float64 with the shape \(n, 3\)"),
        ({"samples": np.ones((2, 3))}, "'samples' cannot be read as one value per hit"),
        ({"module": 3}, "differ in length"),
    ]:
        with pytest.raises(hitmill.InputError, match=message):
            hitmill.read(write_columns(path, hits | extra))


def test_broken_hdf5_link_is_refused(tmp_path):
    columns = {"x": [1], "y": [1], "charge": h5py.ExternalLink("absent.h5", "charge")}
    with pytest.raises(hitmill.InputError, match=r"'charge' is a link to 'absent\.h5'"):
        hitmill.read(write_columns(tmp_path / "hits.h5", columns))


def test_pandas_fixed_format_uses_a_repeating_or_named_index(tmp_path):
    path = shutil.copy(Path(__file__).with_name("inputs") / "pandas_fixed.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file["hits/block0_items"][0] = b"index"
        file["hits/axis1"][:] = [0, 0, 1]
    with pytest.raises(hitmill.InputError, match="'pandas_index' varies"):
        hitmill.read(path)
    with h5py.File(path, "r+") as file:
        file["hits/axis1"].attrs["name"] = np.bytes_("event")
    assert hitmill.read(path).to_pydict() == {
        "event": [0, 0, 1],
        "x": [3, 4, 4],
        "y": [7] * 3,
        "charge": [30, 10, 5],
    }


def test_pytables_boolean_column_is_read(tmp_path):
    records = np.array([(1, 2, 1), (3, 4, 0)], [("x", "u1"), ("y", "u1"), ("module", "u1")])
    stored_type = h5py.h5t.create(h5py.h5t.COMPOUND, 3)
    for offset, name in enumerate(records.dtype.names):
        stored_type.insert(
            name.encode(), offset, h5py.h5t.STD_B8LE if name == "module" else h5py.h5t.STD_U8LE
        )
    with h5py.File(tmp_path / "hits.h5", "w") as file:
        dataset = h5py.h5d.create(file.id, b"Hits", stored_type, h5py.h5s.create_simple((2,)))
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, records, stored_type)
    batches = open_batches(tmp_path / "hits.h5", {}, 1)
    assert [batch.to_table().to_pylist() for batch in batches] == [
        [{"module": 1, "x": 1, "y": 2}],
        [{"module": 0, "x": 3, "y": 4}],
    ]
