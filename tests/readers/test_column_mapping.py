"""Column roles, and the refusal of unknown columns that could change the result."""

import pickle
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill.readers import Upload, dataset, open_batches, open_hits, read_table
from hitmill.schemas.columns import ColumnMappingDetails, ColumnMappingError
from hitmill.writers import write_table
from support.device_array import DeviceArray

NEIGHBOURS = {"x": [1, 2], "y": [1, 1]}
COMPLETE = NEIGHBOURS | {"event": [0, 0], "module": [0, 0], "charge": [5, 6]}


def make_table(names):
    return {name: [1, 2] for name in names.split(",")}


def get_source_names(names, **settings):
    return open_hits(make_table(names), settings).names


def get_error_details(hits, **settings):
    with pytest.raises(ColumnMappingError) as raised:
        open_hits(hits, settings)
    return raised.value.details


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "event_number,column,row,tot,BCID",
            {"event": "event_number", "x": "column", "y": "row", "charge": "tot"},
        ),
        ("EventID,X [px],Y (px),ADC", {"event": "EventID", "x": "X [px]", "y": "Y (px)", "charge": "ADC"}),
        ("event,x,y,col,row,tot,charge", {"event": "event", "x": "x", "y": "y", "charge": "charge"}),
        ("Unnamed: 0,index,__index_level_0__,,x,y", {"x": "x", "y": "y"}),
        (
            "geometry_id,measurement_id,channel0,channel1,timestamp,value",
            {"module": "geometry_id", "x": "channel0", "y": "channel1", "charge": "value"},
        ),
        ("euEvt,iden,col,row,lv1", {"event": "euEvt", "module": "iden", "x": "col", "y": "row"}),
    ],
)
def test_aliases_and_layouts_assign_roles(names, expected):
    assert get_source_names(names) == expected


def test_aliases_depend_on_detector():
    assert get_source_names("row,col,adc", detector="cms-phase1") == {"x": "row", "y": "col", "charge": "adc"}
    names = get_source_names("sector,row,pad,time,adc", detector="alice-tpc")
    assert list(names) == ["sector", "row", "pad", "time", "charge"]


def test_integer_indices_are_preferred_to_float_positions():
    hits = {"x": [0.25], "y": [0.5], "column": [3], "row": [4]}
    assert hitmill.read(hits).to_pydict() == {"x": [3], "y": [4]}


@pytest.mark.parametrize(
    "columns",
    [{"x": "b", "y": "a", "charge": None}, "x=b, y=a,charge=", '{"x": "b", "y": "a", "charge": null}'],
)
def test_columns_setting_overrides_aliases(columns):
    assert get_source_names("event,x,a,b,adc", columns=columns) == {"event": "event", "x": "b", "y": "a"}


def test_strips_have_no_y():
    assert hitmill.read(make_table("x"), columns={"y": None}).to_pydict() == {"x": [1, 2], "y": [0, 0]}


@pytest.mark.parametrize(
    ("names", "settings", "message", "remedies"),
    [
        ("x,y,q,trigger", {}, "`event`.*'trigger' varies", ["event=trigger", "event=,module=,time="]),
        ("x,y,adc,value", {}, "`event`.*'value' varies", ["event=value", "event="]),
        ("event,x,y,plane", {}, "`charge`.*'plane'", ["module=plane", "charge=", "ignore=plane"]),
        ("hit_id,ch0,ch1,value", {}, "'hit_id'", ["module="]),
        ("x,y,time", {}, "would merge the whole run", ["time=", "event=time"]),
        ("x,y,toa", {"columns": "event="}, "time_window", ["time="]),
        ("x,y,q,tof", {"columns": "event=,module="}, "`time`.*'tof'", ["event=,module=,time="]),
        ("event,x,y,bcid", {"time_window": 1}, "`time_window` needs a `time`", ["time=bcid"]),
        ("event,x,v", {}, r"No column found for `y`\. Unrecognised columns: 'v'", ["y=v"]),
        ("x,y,trig", {"columns": "event=trigg"}, "did you mean 'trig'", ["event=trig"]),
        ("x,y", {"columns": "z=x"}, "'z' is not one of", []),
        ("x,y", {"columns": "x"}, "ROLE=NAME", []),
        ("x,y", {"columns": "charge=x+y"}, "only event and module", []),
        ("x,y", {"min_charge": 3}, "`min_charge` needs a `charge`", []),
        ("x,y", {"detector": "cms-phase1", "min_charge": 0}, "`min_charge_layer1` needs a `charge`", []),
        ("x,y", {"calibration": {"gain": 2}, "columns": "charge="}, "`calibration` needs a `charge`", []),
    ],
)
def test_ambiguous_columns_are_refused_until_assigned(names, settings, message, remedies):
    with pytest.raises(hitmill.InputError, match=message):
        get_source_names(names, **settings)
    for columns in remedies:
        assert "x" in get_source_names(names, **settings | {"columns": columns})


@pytest.mark.parametrize(
    ("values", "expected_roles"),
    [
        ([1, 2], ["event", "module", "charge", "time"]),
        ([1.0, float("nan")], ["event", "module", "charge", "time"]),
        ([True, False], ["event", "module", "charge", "time"]),
        ([1, None], ["event", "module", "charge", "time"]),
        ([1.5, 2.0], ["charge", "time"]),
        (["a", "b"], ["event", "module"]),
        (pa.array(["a", None]).dictionary_encode(), ["event", "module"]),
        (np.array([1, 2], "m8[ms]"), ["time"]),
        (np.ones((2, 3)), ["event", "module", "charge", "time"]),
    ],
)
def test_unknown_column_opens_the_roles_that_its_type_could_fill(values, expected_roles):
    assert get_error_details(NEIGHBOURS | {"u": values}).open_roles == expected_roles
    assert open_hits(
        NEIGHBOURS | {"u": values}, {"columns": dict.fromkeys(expected_roles)}
    ).unused_columns == ["u"]
    assert open_hits(COMPLETE | {"u": values}, {}).unused_columns == ["u"]


def test_unknown_column_without_values_separates_nothing():
    assert open_hits(NEIGHBOURS | {"u": [None, None]}, {}).unused_columns == ["u"]


def test_column_of_other_length_is_refused_only_without_events():
    assert get_error_details(NEIGHBOURS | {"hits_per_event": [1, 1, 0]}).open_roles == ["event"]
    assert len(hitmill.read(NEIGHBOURS | {"event": [0, 0], "hits_per_event": [2]})) == 2


def test_jagged_unknown_column_is_checked_only_if_it_lists_hits():
    hits = {"x": [[1, 2]], "y": [[1, 1]], "adc": [[3, 4]]}
    assert get_error_details(hits | {"plane": [[0.0, 1.0]]}).open_roles == ["module"]
    assert open_hits(hits | {"track_id": [[0, 1, 2]], "n": [2]}, {}).unused_columns == ["track_id", "n"]


def test_one_error_lists_all_roles_in_each_syntax_without_guessing():
    hits = make_table("Trig,Xs,y,Amp,junk")
    details = get_error_details(hits, columns={"ignore": "junk", "time": None})
    assert details.open_roles == ["event", "module", "x", "charge"]
    assert [column.name for column in details.columns if not column.is_known] == ["Trig", "Xs", "Amp"]
    error = ColumnMappingError(ColumnMappingDetails.model_validate_json(details.model_dump_json()))
    assert "'Trig' (int64), 'Xs' (int64), 'Amp' (int64)" in str(error)
    placeholders = '"event": NAME, "module": NAME, "x": NAME, "charge": NAME'
    assert f'`columns={{"ignore": "junk", "time": None, {placeholders}}}`' in str(error)
    value = "ignore=junk,time=,event=NAME,module=NAME,x=NAME,charge=NAME"
    assert f"`--columns {value}`" in error.format_message("command")
    assert f"`columns={value}`" in error.format_message("http")
    assert pickle.loads(pickle.dumps(error)).details == details


def test_terminal_escapes_in_names_are_escaped():
    name = "\x1b]0;title\x07"
    with pytest.raises(ColumnMappingError) as raised:
        hitmill.read(
            Upload(f"x,y,{name}a,{name}b\n1,1,1,1\n2,1,2,2\n".encode(), name=name), columns=f"ignore={name}b"
        )
    assert all(raised.value.format_message(syntax).isprintable() for syntax in ("python", "command", "http"))
    hits = open_hits({"x[\x1b[2J]": [1], "y": [1], "q": [1], name: [1]}, {})
    assert (hits.names["x"], hits.unused_columns) == ("x[\\x1b[2J]", ["\\x1b]0;title\\x07"])


def test_time_is_clustered_only_with_window_but_always_read():
    hits = open_hits(make_table("event,x,y,time,tof"), {})
    assert (list(hits.columns), hits.unused_columns) == (["event", "x", "y"], ["time", "tof"])
    assert "time" in get_source_names("x,y,time", time_window=5)
    assert hitmill.read(make_table("x,y,t")).column_names == ["x", "y", "time"]


def test_read_result_clusters_like_the_input():
    cells = make_table("geometry_id,measurement_id,channel0,channel1,timestamp,value")
    assert hitmill.cluster(hitmill.read(cells)).clusters.equals(hitmill.cluster(cells).clusters)


@pytest.mark.parametrize("values", [[1, 2], [1.0, 2.0], ["a", "b"]])
@pytest.mark.parametrize(("role", "qualifier"), [("module", "layer"), ("event", "run")])
def test_id_with_two_qualifier_values_is_refused(role, qualifier, values):
    hits = COMPLETE | {qualifier: values}
    with pytest.raises(hitmill.InputError, match=f"{role} 0 occurs with several values of '{qualifier}'"):
        hitmill.read(hits)
    with pytest.raises(hitmill.InputError, match="several values"):
        list(open_batches(hits, {}, 1))
    assert len(set(hitmill.read(hits, columns={role: [qualifier, role]})[role].to_pylist())) == 2
    assert hitmill.read(hits, columns={"ignore": qualifier})[role].to_pylist() == [0, 0]
    if role == "module":
        assert hitmill.read(hits, columns={role: role})[role].to_pylist() == [0, 0]
    else:
        with pytest.raises(hitmill.InputError, match="several values"):
            hitmill.read(hits, columns={role: role})
    assert len(hitmill.read(hits | {role: [5, 6]})) == 2


def classify_by_reference(events, values, is_role_open):
    """Return whether the unknown column ``values`` must be refused."""
    values_by_event = defaultdict(set)
    for row, (event, value) in enumerate(zip(events, values, strict=True)):
        if is_role_open or row == 0 or event != events[row - 1]:
            values_by_event[event].add(value)
    varies = any(len(distinct) > 1 for distinct in values_by_event.values())
    if is_role_open or not varies:
        return varies
    changes = {-1: [], 0: [], 1: []}
    for (previous_event, previous_value), (event, value) in pairwise(zip(events, values, strict=True)):
        changes[np.sign(event - previous_event)].append(value != previous_value)
    is_shuffled = len(changes[-1]) >= 4 and len(changes[-1]) > (len(events) - 1) / 3
    return any(
        not any(compared)
        or (sum(compared) <= sum(changes[-1]) and np.mean(compared) <= np.mean(changes[-1]) / 2)
        for compared in ([changes[1]] if is_shuffled else [changes[1], changes[0]])
    )


@pytest.mark.parametrize("is_role_open", [False, True])
@pytest.mark.parametrize("wrap", [np.asarray, DeviceArray])
def test_refusal_matches_reference_at_every_batch_size(is_role_open, wrap, monkeypatch):
    random = np.random.default_rng(5)
    outcomes = set()
    for _ in range(150):
        lengths = random.integers(1, 4, 5)
        events = np.repeat(random.integers(0, 8, 5), lengths)
        values = random.choice([events * 0.5, np.repeat(random.integers(0, 2, 5), lengths), events % 2])
        values = np.rint(2 * values)
        values[-1] += random.random() < 0.2
        hits = {"event": events, "x": events, "y": events, "charge": events, "u": values}
        hits |= {} if is_role_open else {"module": events}
        expected = classify_by_reference(events, values, is_role_open)
        outcomes.add(bool(expected))
        for batch_rows in (1, 3, 100):
            monkeypatch.setattr(dataset, "CHECK_BATCH_ROWS", batch_rows)
            try:
                list(open_batches({name: wrap(column) for name, column in hits.items()}, {}, batch_rows))
                is_refused = False
            except ColumnMappingError:
                is_refused = True
            assert is_refused == expected, (events, values, batch_rows)
    assert outcomes == {False, True}


@pytest.mark.parametrize("columns", [{}, {"module": None}])
@pytest.mark.parametrize("name", ["run", "spill"])
def test_restart_after_millions_of_events_is_refused(tmp_path, name, columns):
    event_count = 1_200_000
    # Only event 0 occurs in both runs, so a check with a limited history would miss it.
    events = np.append(np.arange(event_count, dtype=np.int32), np.int32(0))
    ones = np.ones(len(events), np.uint8)
    runs = np.append(ones[1:], np.uint8(2))
    write_table(
        pa.table({name: runs, "event": events, "x": ones, "y": ones, "adc": ones}), tmp_path / "a.arrow"
    )
    with pytest.raises(ColumnMappingError, match=rf"a\.arrow: .*'{name}'"):
        list(open_batches(tmp_path / "a.arrow", {"columns": columns}, 2**18))


def test_restart_is_refused_for_an_overridden_event_column():
    hits = {"trigger": [0, 1, 0], "bias": [1.5, 1.5, 2.5], "x": [1] * 3, "y": [1] * 3, "q": [1] * 3}
    assert get_error_details(hits, columns="event=trigger").open_roles == ["event"]
    assert len(hitmill.read(hits, columns="event=trigger,ignore=bias")) == 3


def make_event_table(events, **unknown_columns):
    zeros = np.zeros(len(events), np.int64)
    return pa.table(
        {"event": events, **dict.fromkeys(["module", "x", "y", "charge"], zeros), **unknown_columns}
    )


@pytest.mark.parametrize("batch_rows", [1, 2, 100])
@pytest.mark.parametrize(
    ("events", "values"),
    [
        ([0, 1, 2, 0, 0, 1, 2], [0, 0, 0, 1, 2, 2, 2]),
        ([0, 1, 2, 0, 1, 2, 2, 3], [0, 0, 0, 1, 2, 2, 3, 3]),
        ([0, 0, 1, 1, 0, 0, 0, 0, 1, 1], [10, 10, 20, 20, 30, 30, 40, 40, 50, 50]),
    ],
    ids=["spill", "spill_starts_at_ascent", "timestamp"],
)
def test_restart_at_an_equal_event_number_is_refused(events, values, batch_rows, monkeypatch):
    monkeypatch.setattr(dataset, "CHECK_BATCH_ROWS", batch_rows)
    assert "several values of 'u'" in get_error_details(make_event_table(events, u=values)).problem


@pytest.mark.parametrize("event_count", [30, 3000])
@pytest.mark.parametrize("order", ["ascending", "descending", "shuffled", "by_plane"])
def test_per_hit_columns_are_accepted_in_any_row_order(order, event_count):
    for seed in range(20):
        random = np.random.default_rng(seed)
        hit_counts = random.integers(1, 7, event_count)
        events = np.repeat(np.arange(event_count), hit_counts)
        hit_index = np.concatenate([np.arange(hit_count) for hit_count in hit_counts])
        hits = make_event_table(events, hit_number=hit_index, truth=random.integers(0, 3, len(events)))
        keys = {
            "ascending": events,
            "descending": -events,
            "shuffled": random.random(len(events)),
            "by_plane": random.integers(0, 2, len(events)),
        }
        hits = hits.take(np.argsort(keys[order], kind="stable"))
        assert open_hits(hits, {}).unused_columns == ["hit_number", "truth"]


def test_restart_in_an_arrow_stream_is_refused():
    hits = make_event_table([0, 1, 0, 1], spill=[0, 0, 1, 1])
    with pytest.raises(ColumnMappingError, match="several values of 'spill'"):
        hitmill.cluster(hits.to_reader())


@pytest.mark.parametrize("name", ["event", "event_number"])
def test_only_ignore_disables_the_restart_check(name):
    hits = make_event_table([0, 1, 0, 1], spill=[0, 0, 1, 1]).rename_columns({"event": name})
    assert "several values of 'spill'" in get_error_details(hits, columns={"event": name}).problem
    assert len(hitmill.read(hits, columns={"event": name, "ignore": "spill"})) == 4


def test_read_preserves_the_pybar_weight_offset(tmp_path):
    hits = {"event_number": [0, 0], "relative_BCID": [0, 0], "column": [10, 11], "row": [1, 1], "tot": [0, 3]}
    table = hitmill.read(hits)
    pq.write_table(table, path := tmp_path / "hits.parquet")
    for source in (hits, table, hitmill.read(table), path):
        assert hitmill.cluster(source).clusters["x"].to_pylist() == [10.8]
    assert hitmill.cluster(table, weight_offset=0).clusters["x"].to_pylist() == [11.0]
    assert hitmill.read(hits | {"charge": [0, 3]}).field("charge").metadata is None


@pytest.mark.parametrize("batch_rows", [1, 100])
@pytest.mark.parametrize("texts", [["010", "10"], ["10", "010"], ["010", "0010"], ["1e1", "10"]])
@pytest.mark.parametrize("columns", [{}, {"module": ["module", "chip"]}])
def test_two_spellings_of_a_numeric_id_are_refused(tmp_path, texts, columns, batch_rows):
    pq.write_table(pa.table(COMPLETE | {"module": texts, "chip": [0, 0]}), path := tmp_path / "hits.parquet")
    with pytest.raises(hitmill.InputError, match="are both the number 10"):
        list(open_batches(path, {"columns": columns}, batch_rows))


@pytest.mark.parametrize("texts", [["9", "10"], ["09", "10"], ["9.0", " 10"]])
@pytest.mark.parametrize("convert", [list, np.array, lambda texts: pa.array(texts).dictionary_encode()])
def test_numeric_text_ids_with_one_spelling_are_numbers(texts, convert):
    assert hitmill.read(COMPLETE | {"module": convert(texts)})["module"].to_pylist() == [9, 10]


def test_separate_files_may_repeat_events_with_other_values():
    uploads = [Upload(b"event,x,y,q,word\n1,1,1,1,%d\n0,1,1,1,7\n" % word) for word in (5, 6)]
    assert len(hitmill.read(uploads, separate_files=True)) == 4


def test_per_event_column_may_be_the_charge_only_if_no_event_has_two_hits():
    hits = {"event": [0, 1, 2], "x": [1] * 3, "y": [1] * 3, "amp": [7.5, 8.5, 7.5]}
    assert get_error_details(hits).open_roles == ["charge"]
    assert len(hitmill.read(hits | {"event": [0, 1, 0]})) == 3


@pytest.mark.parametrize("has_statistics", [False, True])
def test_large_file_does_not_read_fractional_unknown_columns(tmp_path, monkeypatch, has_statistics):
    monkeypatch.setattr(dataset, "MIN_PROBE_BYTES", 0)
    hits = NEIGHBOURS | {"event": [0, 0], "q": [1, 1]}
    table = pa.table(hits | {"phase": [0.5, 0.7]})
    pq.write_table(table, path := tmp_path / "hits.parquet", write_statistics=has_statistics)
    requests, read = [], pq.ParquetFile.read
    monkeypatch.setattr(
        pq.ParquetFile, "read", lambda file, names, **_: requests.append(names) or read(file, names)
    )
    assert open_hits(path, {}).unused_columns == ["phase"]
    assert requests == [["phase"]] * (not has_statistics) + [["event", "x", "y", "q"]]
    pq.write_table(pa.table(hits | {"phase": [0.0, 1.0]}), path)
    assert get_error_details(path).open_roles == ["module"]


def test_joined_columns_give_distinct_ids_or_an_error():
    hits = {"a": [1, 0, 0, -1], "b": [0, 1, -1, 0], "c": [0, 0, 0, 0], "x": [0] * 4, "y": [0] * 4}
    module = hitmill.read(hits, columns="module=a+b+c")["module"].to_pylist()
    assert module[:2] == [1 << 42, 1 << 21]
    assert len(set(module)) == 4
    with pytest.raises(hitmill.InputError, match="'c', row 3: 1048576 does not fit the 21 bits"):
        hitmill.read(hits | {"c": [0, 0, 0, 2**20]}, columns="module=a+b+c")


@pytest.mark.parametrize("extension", ["parquet", "arrow", "csv", "json", "jsonl", "h5", "root"])
def test_text_ids_are_categories_in_every_format(tmp_path, extension):
    hits = {
        "event": ["e1", "e1", "e0"],
        "module": ["M26_0", "DUT, rear", "M26_0"],
        "x": [1] * 3,
        "y": [1] * 3,
    }
    write_table(pa.table(hits), path := tmp_path / f"hits.{extension}")
    assert hitmill.read(path).to_pydict() == read_table(path).to_pydict() == hits
    batches = list(open_batches(path, {}, 1))
    assert [batch.columns["module"].tolist() for batch in batches] == [[0], [1], [0]]
    assert batches[0].categories == {"event": ["e1", "e0"], "module": ["M26_0", "DUT, rear"]}


def test_text_ids_keep_their_spelling_in_later_chunks(monkeypatch):
    monkeypatch.setattr("hitmill.readers.formats.csv.HEAD_BYTES", 30)
    monkeypatch.setattr("hitmill.readers.formats.csv.CHUNK_BYTES", 8)
    upload = Upload(b"module,x,y\nA,1,1\n" + b"01,1,1\n" * 9)
    assert hitmill.read(upload)["module"].to_pylist() == ["A"] + ["01"] * 9


def test_text_ids_can_be_joined_and_kept_apart_by_file():
    upload = Upload(b"event,plane,chip,x,y\nfirst,DUT,0,1,1\nfirst,DUT,1,1,1\n")
    hits = hitmill.read([upload, upload], columns="module=plane+chip", separate_files=True)
    assert hits["module"].to_pylist() == ["DUT+0", "DUT+1"] * 2
    assert hits["event"].to_pylist() == ["0:first", "0:first", "1:first", "1:first"]


def test_text_ids_are_compared_as_unicode():
    assert (
        hitmill.read(NEIGHBOURS | {"module": ["\u00e9", "e\u0301"]})["module"].to_pylist() == ["\u00e9"] * 2
    )
    with pytest.raises(hitmill.InputError, match="not valid UTF-8"):
        hitmill.read(Upload(b"module,x,y\nM\xe4,1,1\nM\xf6,1,1\n"))


@pytest.mark.parametrize("missing", [None, "", "NA", "#N/A"])
def test_missing_text_id_is_refused(missing):
    with pytest.raises(hitmill.InputError, match="'module', row 1: the value is missing"):
        hitmill.read(NEIGHBOURS | {"module": ["A", missing]})


@pytest.mark.parametrize("extension", ["csv", "json", "parquet"])
def test_tof_column_is_read_with_missing_values(tmp_path, extension):
    write_table(
        pa.table(NEIGHBOURS | {"time": [5, 9], "tof": [None, 2.5]}), path := tmp_path / f"a.{extension}"
    )
    np.testing.assert_equal(open_hits(path, {"time_window": 1}).columns["tof"], [np.nan, 2.5])
