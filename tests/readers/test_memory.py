import json
import subprocess
import sys
from decimal import Decimal

import awkward as ak
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill.readers import Upload, open_batches, open_hits, read_table
from support.device_array import DeviceArray
from support.files import make_hits, to_lists, to_records, to_rows

FORMS = {
    "arrays": dict,
    "lists": to_lists,
    "rows": to_rows,
    "records": to_records,
    "table": pa.table,
    "batch": pa.record_batch,
    "chunked and sliced": lambda columns: pa.concat_tables([pa.table(columns)] * 3).slice(300, 300),
    "two chunks": lambda columns: pa.Table.from_batches(pa.table(columns).to_batches(170)),
    "dictionaries": lambda columns: {
        name: pa.array(values).dictionary_encode() for name, values in columns.items()
    },
    "big-endian": lambda columns: {
        n: values.astype(values.dtype.newbyteorder(">")) for n, values in columns.items()
    },
    "pandas": pd.DataFrame,
    "pandas, nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas, categories": lambda columns: pd.DataFrame(columns).astype({"module": "category"}),
    "pandas, events as the index": lambda columns: pd.DataFrame(columns).set_index("event"),
    "polars": pl.DataFrame,
    "polars series": lambda columns: pl.DataFrame(columns).to_dict(),
    "awkward": ak.Array,
}


@pytest.mark.parametrize("form", FORMS)
def test_table_form_gives_plain_arrays_with_equal_values(form):
    columns = open_hits(FORMS[form](make_hits()), {}).columns
    assert to_lists(columns) == to_lists(make_hits())
    assert all(type(values) is np.ndarray and values.flags.c_contiguous for values in columns.values())
    assert all(values.dtype.isnative for values in columns.values())
    assert read_table(FORMS[form](make_hits())).to_pydict() == to_lists(make_hits())


@pytest.mark.parametrize("form", [dict, pa.table, lambda columns: pa.table(columns).slice(5)])
def test_plain_columns_keep_type_and_memory(form):
    original = make_hits()
    for name, values in open_hits(form(original), {}).columns.items():
        assert values.dtype == original[name].dtype
        assert np.shares_memory(values, original[name])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([1, None, 3], "row 1: the value is missing"),
        (pa.array([1, 2, None]), "row 2: the value is missing"),
        (pd.array([1, None, 3], "Int64"), "row 1: the value is missing"),
        (np.ma.masked_equal([1, 2, 3], 3), "row 2: the value is missing"),
        ([1, float("nan"), 3], "row 1: the value is missing"),
        ([1, 2, 3.5], "row 2: 3.5 is not a whole number"),
        ([1, 2, float("inf")], "row 2: inf is not a whole number"),
        ([1, "two", 3], "row 1: 'two' is not a number"),
        ([1, {}, 3], "row 1: '{}' is not a number"),
        (np.array([1, 2, 2.0**60]), "row 2: .* too large for a float"),
        (np.array([1, 2**24 + 2, 3], np.float32), "row 1: .* too large for a float"),
        ([1, 2**64, 3], "row 1: .* too large"),
        (np.ones((3, 2), int), r"shape \(n, 2\)"),
        (np.array([1j, 2, 3]), "not a number"),
        ([1, 2], "differ in length"),
        (7, "single value"),
    ],
)
def test_invalid_column_error_names_column_and_row(x, message):
    with pytest.raises(hitmill.InputError, match=message) as error:
        hitmill.read({"x": x, "y": [0, 0, 0]})
    assert "'x'" in str(error.value)


@pytest.mark.parametrize(
    ("original", "expected"),
    [
        ([1.0, 2.0], [1, 2]),
        ([2**63 + 1, 1], [2**63 + 1, 1]),
        (["1152921504606846977", " 2 "], [2**60 + 1, 2]),
        ([Decimal(2**60 + 1), Decimal(2)], [2**60 + 1, 2]),
        (np.array([2**60 + 1, 2], object), [2**60 + 1, 2]),
        ([True, False], [1, 0]),
    ],
)
def test_ids_of_other_types_stay_exact(original, expected):
    module = open_hits({"module": original, "x": [0, 0], "y": [0, 0]}, {}).columns["module"]
    assert module.dtype.kind in "iu"
    assert module.tolist() == expected


def test_timestamps_keep_their_unit():
    time = pd.to_datetime([2**60 + 1, 2**60 + 2], unit="ns")
    assert hitmill.read({"x": [0, 0], "y": [0, 0], "time": time})["time"].to_pylist() == [
        2**60 + 1,
        2**60 + 2,
    ]


@pytest.mark.parametrize(
    "hits",
    [
        {"x": [[1, 2], [], [3]], "y": [[4, 5], [], [6]]},
        ak.Array({"x": [[1, 2], [], [3]], "y": [[4, 5], [], [6]], "n": [2, 0, 1]}),
        ak.Array([[{"x": 1, "y": 4}, {"x": 2, "y": 5}], [], [{"x": 3, "y": 6}]]),
        ak.Array(
            [{"hits": [{"x": 1, "y": 4}, {"x": 2, "y": 5}]}, {"hits": []}, {"hits": [{"x": 3, "y": 6}]}]
        ),
        ak.to_arrow_table(ak.Array({"x": [[1, 2], [], [3]], "y": [[4, 5], [], [6]]})),
    ],
)
def test_list_entries_are_events(hits):
    assert hitmill.read(hits).to_pydict() == {"event": [0, 0, 2], "x": [1, 2, 3], "y": [4, 5, 6]}


def test_entry_scalars_apply_to_all_hits():
    hits = ak.Array({"event": [7, 9], "module": [1, 2], "x": [[1, 2], [3]], "y": [[4, 5], [6]]})
    assert hitmill.read(hits).select(["event", "module"]).to_pydict() == {
        "event": [7, 7, 9],
        "module": [1, 1, 2],
    }


def test_lists_of_unequal_length_are_refused():
    with pytest.raises(hitmill.InputError, match="'y', row 0: the entry has 1 values, and 2 in 'x'"):
        hitmill.read({"x": [[1, 2], [3]], "y": [[4], [5, 6]]})


@pytest.mark.parametrize("value", [None, 3, b"x,y", np.arange(3), [1, 2], ["a.csv", 3]])
def test_non_table_is_refused(value):
    with pytest.raises(hitmill.InputError):
        hitmill.read(value)


def test_format_imports_only_its_own_library(tmp_path):
    script = (
        "import sys, hitmill; from hitmill.writers import write_table\n"
        "for name in ['a.parquet', 'a.arrow', 'a.csv', 'a.json']:\n"
        "    write_table(hitmill.read(hitmill.read({'x': [1], 'y': [2]})), name); hitmill.read(name)\n"
        "print(*{'pandas', 'polars', 'cupy', 'h5py', 'uproot', 'awkward', 'numba'} & set(sys.modules))\n"
        "for name in ['a.h5', 'a.root']:\n"
        "    write_table(hitmill.read('a.csv'), name)\n"
        "print(*{'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split() == []


@pytest.mark.parametrize("keys", [[0, 1], ["a", "b"], None])
def test_pandas_index_events_are_not_merged(keys):
    if keys:
        frame, index = pd.concat([pd.DataFrame({"x": [1, 2], "y": [1, 1]})] * 2, keys=keys), "pandas_index_0"
    else:
        frame, index = (
            pd.DataFrame({"x": [[1, 2]] * 2, "y": [[1, 1]] * 2}).explode(["x", "y"]),
            "pandas_index",
        )
    with pytest.raises(hitmill.InputError, match=f"`event`.* '{index}' varies"):
        hitmill.read(frame)
    assert hitmill.read(frame, columns={"event": index, "module": None, "charge": None})[
        "event"
    ].to_pylist() == [0, 0, 1, 1]
    assert hitmill.read(frame.assign(event=7))["event"].to_pylist() == [7] * 4


def test_unique_pandas_index_is_ignored():
    frame = pd.DataFrame({"x": [1, 2, 3, 4], "y": [1] * 4}).iloc[[3, 0, 2]]
    assert hitmill.read(frame).to_pydict() == {"x": [4, 1, 3], "y": [1] * 3}


def test_polars_128_bit_integers_are_read_within_64_bits():
    frame = pl.DataFrame(
        {"event": [2**63], "x": [-1], "y": [1]}, dict.fromkeys(("event", "x", "y"), pl.Int128)
    )
    assert hitmill.read(frame).to_pydict() == {"event": [2**63], "x": [-1], "y": [1]}
    with pytest.raises(hitmill.InputError, match="column 'event', row 0"):
        hitmill.read(frame.with_columns(pl.col("event") * 4))


@pytest.mark.parametrize("events", [[5, 5, 5], [0, 1, 1]])
def test_modules_refuses_changed_input(events):
    hits = {"event": np.array([0, 0, 1]), "x": np.array([1, 2, 1]), "y": np.ones(3, int)}
    assert hitmill.cluster(hits).modules["hits"].to_pylist() == [2, 1]
    result = hitmill.cluster(hits)
    hits["event"][:] = events
    with pytest.raises(hitmill.InputError, match="has changed"):
        _ = result.modules


class DlpackColumn:
    """Offers only DLPack, as a PyTorch or JAX tensor does to hitmill."""

    def __init__(self, values, device_type=1):
        self.values, self.device_type, self.dtype = values, device_type, object()

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device_type, 0


class ArrowArrayColumn:
    def __init__(self, values):
        self.__arrow_c_array__ = pa.array(values).__arrow_c_array__


class ArrowStreamColumn:
    def __init__(self, values):
        self.__arrow_c_stream__ = pa.chunked_array([values]).__arrow_c_stream__


@pytest.mark.parametrize(
    "wrap",
    [
        DlpackColumn,
        ArrowArrayColumn,
        ArrowStreamColumn,
        lambda values: values[:, None],
        lambda values: DlpackColumn(values[:, None]),
        lambda values: pa.FixedSizeListArray.from_arrays(pa.array(values), 1),
    ],
)
def test_protocol_columns_and_column_vectors_are_not_copied(wrap):
    original = make_hits()
    columns = open_hits({name: wrap(values) for name, values in original.items()}, {}).columns
    assert to_lists(columns) == to_lists(original)
    assert all(np.shares_memory(columns[name], original[name]) for name in original)


def test_cuda_dlpack_columns_become_device_views_without_reads(monkeypatch):
    def fail_on_read(*arguments):
        pytest.fail("a device value was read")

    monkeypatch.setattr("cupy.from_dlpack", lambda column: DeviceArray(column.values))
    for name in ("get", "__bool__", "__int__", "__float__"):
        monkeypatch.setattr(DeviceArray, name, fail_on_read)
    original = make_hits()
    columns = open_hits(
        {name: DlpackColumn(values, device_type=2) for name, values in original.items()}, {}
    ).columns
    assert all(columns[name].memory is original[name] for name in original)


@pytest.mark.parametrize("form", ["rows", "table", "parquet", "jsonl"])
def test_nested_records_are_expanded(tmp_path, form):
    events = [
        {"header": {"event": 7}, "hits": [{"pixel": {"x": 1, "y": 4}}, {"pixel": {"x": 2, "y": 5}}]},
        {"header": {"event": 8}, "hits": []},
        {"header": {"event": 9}, "hits": [{"pixel": {"x": 3, "y": 6}}]},
    ]
    source = events if form == "rows" else pa.Table.from_pylist(events)
    if form == "parquet":
        pq.write_table(source, source := tmp_path / "a.parquet")
    elif form == "jsonl":
        source = Upload("\n".join(map(json.dumps, events)).encode())
    expected = {"event": [7, 7, 9], "x": [1, 2, 3], "y": [4, 5, 6]}
    assert hitmill.read(source).to_pydict() == expected
    assert pa.concat_tables(batch.to_table() for batch in open_batches(source, {}, 1)).to_pydict() == expected
