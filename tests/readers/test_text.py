"""Text tables and JSON, as people and their programs save them."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import hitmill
from hitmill.readers import ColumnsWidenedError, Upload, open_batches, read_columns
from hitmill.readers.formats import csv as text
from hitmill.readers.formats import json as json_text
from hitmill.readers.formats import text_stream
from hitmill.writers import write_table
from support.files import make_hits, to_lists, to_rows

EXPECTED = {"module": [2**60 + 1, 7], "x": [1, 30], "y": [2, 4], "charge": [0.5, 1200.0]}
CLEAN = "module,x,y,charge\n1152921504606846977,1,2,0.5\n7,30,4,1200\n"
HEADER, FIRST, SECOND = CLEAN.splitlines()


def read_upload(content, **settings):
    return hitmill.read(
        Upload(content.encode() if isinstance(content, str) else content), **settings
    ).to_pydict()


VARIANTS = {
    "clean": CLEAN,
    "no last newline": CLEAN.strip(),
    "CRLF and a byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and thousands": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200,0"),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "spaces and decimal commas": CLEAN.replace(",", " ").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("0.5", '"0,5"'),
    "quoted thousands": CLEAN.replace("1200", '"1,200"'),
    "aligned": "  " + CLEAN.replace(",", " \t  ").replace("\n", "  \n "),
    "aligned with tabs": CLEAN.replace(",", "\t").replace("\t", "\t\t", 4),
    "padded": CLEAN.replace(",", " , "),
    "upper case": CLEAN.upper(),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "blank lines": f"\n\n{HEADER}\n\n{FIRST}\n  \n,,,\n{SECOND}\n\n",
    "comments": f"# x y scan\n# 1,2,3,4\n{HEADER}\n# note\n{FIRST}\n#8,8,8,8\n{SECOND}\n# end",
    "titles": f"x y scan of 2024,,,\nRun,12,,\n,,,\n{CLEAN}",
    "a title in Latin-1": b"Pitch 55 \xb5m\n" + CLEAN.encode(),
    "Excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "commented header": "# " + CLEAN,
    "header delimited unlike the rows": f"# {HEADER}\n" + f"{FIRST}\n{SECOND}\n".replace(",", " "),
    "units": CLEAN.replace(",", " ").replace("charge", "charge [e]"),
    "a row of units": f"{HEADER}\n-,px,[pixel],e-\n{FIRST}\n{SECOND}\n",
    "no-break spaces": CLEAN.replace("1200", "1\u00a0200"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters in the rows": f"{HEADER}\n{FIRST},\n{SECOND},\n",
    "row index": f",{HEADER}\n0,{FIRST}\n1,{SECOND}\n",
    "a row commented out": f",{HEADER}\n0,{FIRST}\n#1,8,8,8,8\n2,{SECOND}\n",
    "R's row names": f'{HEADER}\n"1",{FIRST}\n"2",{SECOND}\n',
    "floats for integers": f"{HEADER}\n1152921504606846977.0,1.0,2.00,.5\n+7.0,3e1,4.,1.2E+03\n",
    "notes": f'{HEADER},note\n{FIRST},"one, two\nthree #4"\n{SECOND},\n',
}


AMBIGUOUS_VARIANTS = ("comments", "a row commented out", "notes")
"""With no event column, a comment between rows may end a frame, and a text column may be the event."""


@pytest.mark.parametrize("variant", AMBIGUOUS_VARIANTS)
def test_ambiguous_variant_needs_columns_setting(variant):
    with pytest.raises(hitmill.InputError, match="`event`"):
        read_upload(VARIANTS[variant])


@pytest.mark.parametrize("variant", VARIANTS)
def test_saved_variant_equals_clean_table(variant):
    assert (
        read_upload(VARIANTS[variant], columns="event=" if variant in AMBIGUOUS_VARIANTS else {}) == EXPECTED
    )


@pytest.mark.parametrize("chunk_bytes", [1, 7, 64])
def test_chunk_size_does_not_change_result(chunk_bytes, monkeypatch):
    monkeypatch.setattr(text, "HEAD_BYTES", 100)
    monkeypatch.setattr(text, "CHUNK_BYTES", chunk_bytes)
    body = f'{FIRST},\r\n# a 2" wafer\r\n{SECOND},"one,\r\ntwo"\r\n\r\n'
    assert read_upload(f"{HEADER},note\r\n" + 9 * body, columns="event=") == {
        name: 9 * values for name, values in EXPECTED.items()
    }


def test_numpy_savetxt_gives_integers(tmp_path):
    np.savetxt(tmp_path / "hits.txt", [[3, 1, 2, 40]], header="event x y charge")
    table = hitmill.read(tmp_path / "hits.txt")
    assert table.to_pydict() == {"event": [3], "x": [1], "y": [2], "charge": [40]}
    assert {str(kind) for kind in table.schema.types} == {"int64"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,2\n3,\n", "'y', row 1: the value is missing"),
        ("x,y,charge\n1,2,3\n\n3,4,n/a\n", "'charge', row 1: 'n/a' is not a number"),
        ("x,y\n1,2\nx,y\n3,4\n", "'x', row 1: 'x' is not a number"),
        ("x,y\na,b\n3,4\n", "'x', row 0: 'a' is not a number"),
        ("x,y,charge\n1,2,3\n1,2,3,5\n", "row 1 .* has 4 cells, but the header has 3.*decimal comma"),
        ("x,y,charge\n1,2,3,5\n1,2,3,5\n", "row 0 .* has 4 cells"),
        ("module,x,y\n1.15292E+18,1,2\n", "'module', row 0: .* too large for a float"),
        ('x,y,note\n1,2,"open\n3,4,b\n', "never closed"),
        ("x,y,x\n1,2,3\n", "2 columns are named 'x'"),
        ("x,y\n1,2\n#REF!,4\n", "'x', row 1: '#REF!' is not a number"),
        ("x,y\n#N/A,2\n3,4\n", "'x', row 0: '#N/A' is not a number"),
        ("1,2,3\n4,5,6\n", "no header"),
        ("Run 7\na,b\n1,2\n", r"No column found for `x`, `y`. .*'a' \(int64\), 'b'"),
        ("# trigger x y\n1.0e+00 2.0e+00 3.0e+00\n", "`event`.*'trigger' has one value per hit"),
    ],
)
def test_invalid_text_error_names_cause(content, message):
    with pytest.raises(hitmill.InputError, match=message):
        read_upload(content)


@pytest.mark.parametrize(
    ("content", "point", "comma"),
    [("x\ty\tq\n1\t2\t1,234\n", 1234, 1.234), ("x;y;q\n1;2;1.234\n", 1.234, 1234)],
)
def test_ambiguous_separator_needs_decimal_setting(content, point, comma):
    with pytest.raises(hitmill.InputError, match=r"'q', row 0: .*234.* setting `decimal`"):
        read_upload(content)
    assert read_upload(content, decimal=".")["charge"] == [point]
    assert read_upload(content, decimal=",")["charge"] == [comma]


def test_headerless_columns_are_positional():
    assert read_upload("5 1 2\n6 3 4\n", columns="event=f0,x=f1,y=f2") == {
        "event": [5, 6],
        "x": [1, 3],
        "y": [2, 4],
    }
    needs = {"x": "integer", "y": "integer"}
    assert to_lists(read_columns(Upload(b"1 2\n3 4\n"), needs, {}, "mask")) == {"x": [1, 3], "y": [2, 4]}
    with pytest.raises(hitmill.InputError, match="no header"):
        read_columns(Upload(b"1 2 900\n"), needs, {"module": "integer"}, "mask")


def test_late_float_widens_column_type(monkeypatch):
    monkeypatch.setattr(text, "HEAD_BYTES", 40)
    upload = Upload(b"x,y,charge\n" + b"1,2,3\n" * 100 + b"1,2,0.5\n")
    with pytest.raises(ColumnsWidenedError) as widened:
        list(open_batches(upload, {}, 10))
    batches = list(open_batches(upload, {}, 10, widened.value.types))
    assert {batch.columns["charge"].dtype for batch in batches} == {np.dtype(float)}
    assert (
        sum(batch.columns["charge"].sum() for batch in batches)
        == sum(read_upload(upload.data)["charge"])
        == 300.5
    )


@pytest.mark.parametrize("orient", ["columns", "records", "split", "table"])
def test_pandas_json_orientations_are_read(orient):
    assert read_upload(pd.DataFrame(EXPECTED).to_json(orient=orient)) == EXPECTED


@pytest.mark.parametrize("note", ["plain", 'has "}," in it', [{"a": 1}, {"a": 2}]])
def test_long_row_list_is_parsed_in_chunks(note, monkeypatch):
    monkeypatch.setattr(json_text, "HEAD_BYTES", 500)
    monkeypatch.setattr(json_text, "LIST_CHUNK_BYTES", 500)
    assert read_upload(json.dumps([row | {"note": note} for row in to_rows(make_hits())])) == to_lists(
        make_hits()
    )


@pytest.mark.parametrize("lines", [False, True])
@pytest.mark.parametrize("late", [{"charge": 0.5}, {"module": 2**63 + 1}, {"x": 3.0}, {"y": "7"}, {}])
def test_late_json_row_may_change_type(late, lines):
    hits = [{"module": 2**60 + 1, "x": 1, "y": 2, "charge": 3}] * 5000
    hits[4000] = hits[0] | late
    content = "\n".join(map(json.dumps, hits)) if lines else json.dumps(hits)
    assert read_upload(content) == hitmill.read(hits).to_pydict()
    with pytest.raises(hitmill.InputError, match="row 5000"):
        read_upload(content + "\nnull" if lines else content[:-1] + ", null]")


@pytest.mark.parametrize("name", ["hits.csv.gz", "hits.jsonl.gz"])
def test_gzip_is_decompressed_concurrently(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text_stream, "GZIP_CHUNK_BYTES", 2**18)
    random = np.random.default_rng(1)
    table = pa.table({axis: random.integers(0, 2**62, 60_000) for axis in "xy"})
    write_table(table, path := tmp_path / name)
    assert hitmill.read(path) == table
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(hitmill.InputError, match="may be truncated"):
        hitmill.read(path)


def test_late_json_key_is_refused(monkeypatch):
    monkeypatch.setattr(json_text, "HEAD_BYTES", 100)
    monkeypatch.setattr(json_text, "LIST_CHUNK_BYTES", 100)
    with pytest.raises(hitmill.InputError, match="'module' first appears in row 50;"):
        read_upload(json.dumps([{"x": 1, "y": 1}] * 50 + [{"x": 1, "y": 1, "module": 2}]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"x": 1, "y": 2}, {"x": 1}]', "'y', row 1: the value is missing"),
        ('[{"x": 1, "y": 2}, 3]', "row 1 is not an object"),
        ('{"x": [1], "y": 2}', "single value"),
        ('{"x": [1], "y": [2]} and more', "cannot be read as json"),
    ],
)
def test_invalid_json_error_names_cause(content, message):
    with pytest.raises(hitmill.InputError, match=message):
        read_upload(content)
