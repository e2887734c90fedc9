"""``cluster_file``: disorder, errors, progress and the files that it leaves."""

import io
import os
import pickle
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hitmill
from hitmill.pipeline import inputs
from hitmill.readers import read_table
from support.batches import assert_same_result, cluster_in_one_batch, cluster_to_files


def make_pairs(count):
    """Two hits an event, which touch."""
    rows = np.arange(2 * count)
    return {"event": rows // 2, "x": rows % 2, "y": 0 * rows, "charge": 1.0 + rows}


@pytest.fixture
def run(tmp_path, set_batch_rows):
    set_batch_rows(20)
    pq.write_table(pa.table(make_pairs(100)), tmp_path / "run.parquet")
    return tmp_path / "run.parquet"


@pytest.mark.parametrize("move", [(0, 199), (199, 0)], ids=["a late hit", "an early hit"])
def test_out_of_order_hit_joins_its_event_in_small_batches(tmp_path, set_batch_rows, batches, move):
    order = list(range(200))
    order.insert(move[1], order.pop(move[0]))
    hits = {name: column[order] for name, column in make_pairs(100).items()}
    set_batch_rows(20)
    result = cluster_to_files(tmp_path, hits)
    assert result.clusters["size"].to_pylist() == [2] * 100
    assert_same_result(result, cluster_in_one_batch(hits))
    assert max(batch.hit_count for batch in batches) < 30


def test_input_change_between_readings_raises(tmp_path, set_batch_rows):
    def write_run(late_hits):
        table = pa.table(make_pairs(100))
        pq.write_table(pa.concat_tables([table, table[:late_hits]]), tmp_path / "new.parquet")
        (tmp_path / "new.parquet").replace(tmp_path / "run.parquet")

    write_run(1)
    set_batch_rows(20)
    with pytest.raises(hitmill.InputError, match="changed between two readings"):
        hitmill.cluster_file(tmp_path / "run.parquet", tmp_path / "out.csv", progress=lambda _: write_run(2))


def test_late_float_in_text_file_widens_charge(tmp_path, set_batch_rows):
    lines = [f"{row // 2},{row % 2},0,{row}" for row in range(150_000)]
    (tmp_path / "run.csv").write_text("\n".join(["event,x,y,charge", *lines, "75000,0,0,0.5"]))
    set_batch_rows(20_000)
    expected = cluster_in_one_batch(tmp_path / "run.csv")
    assert_same_result(cluster_to_files(tmp_path, tmp_path / "run.csv"), expected)
    assert_same_result(hitmill.cluster(tmp_path / "run.csv"), expected)


@pytest.mark.parametrize("column", ["charge", "time"])
def test_invalid_value_reports_row_and_leaves_no_file(tmp_path, set_batch_rows, column):
    hits = make_pairs(100)
    hits["time"] = hits.pop("event") + np.random.default_rng(1).uniform(0, 8, 200)
    hits[column][141] = np.nan
    set_batch_rows(20)
    (tmp_path / "clusters.parquet").write_text("earlier")
    with pytest.raises(hitmill.InputError, match=f"column '{column}', row 141: "):
        cluster_to_files(tmp_path, hits, time_window=1, threads=3, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clusters.parquet", "hits.parquet"]
    assert (tmp_path / "clusters.parquet").read_text() == "earlier"


def test_empty_run_gives_empty_files_with_their_columns(tmp_path):
    hits = make_pairs(0)
    assert_same_result(cluster_to_files(tmp_path, hits), cluster_in_one_batch(hits))


@pytest.mark.parametrize("extension", ["csv", "arrow", "jsonl", "h5", "root"])
def test_every_format_takes_batches(tmp_path, run, extension):
    if extension in ("h5", "root"):
        pytest.importorskip("hdf5plugin" if extension == "h5" else "uproot")
    clusters, labels = (tmp_path / f"{name}.{extension}" for name in ("clusters", "labels"))
    hitmill.cluster_file(run, clusters, labels)
    assert read_table(clusters)["event"].to_pylist() == list(range(100))
    assert read_table(labels)["cluster"].to_pylist() == make_pairs(100)["event"].tolist()


def test_pipe_is_read_once_even_if_it_is_out_of_order(tmp_path, set_batch_rows):
    set_batch_rows(2)
    os.mkfifo(pipe := tmp_path / "hits.csv")
    text = "event,x,y\n0,1,1\n1,1,1\n2,1,1\n3,1,1\n4,1,1\n5,1,1\n0,2,1\n"
    writer = threading.Thread(target=pipe.write_text, args=[text])
    writer.start()
    assert cluster_to_files(tmp_path, pipe).labels.tolist() == [0, 1, 2, 3, 4, 5, 0]
    writer.join()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output": "run.parquet"}, "is an input"),
        ({"output": "out.csv", "labels": "out.csv"}, "would overwrite each other"),
        ({"output": "out.docx"}, "the extension selects"),
        ({"output": "out.csv", "peaks_file": "peaks.csv"}, "has no peaks"),
        ({"output": "out.csv", "labels": "labels.csv", "detector": "alice-tpc"}, "has no labels"),
        ({"output": "out.csv", "detector": "alice-tpc", "peaks": True}, "requires a peaks file"),
    ],
)
def test_invalid_outputs_raise_before_clustering(run, monkeypatch, batches, arguments, message):
    monkeypatch.chdir(run.parent)
    with pytest.raises(hitmill.InputError, match=message):
        hitmill.cluster_file(run, **arguments)
    assert not batches


@pytest.mark.parametrize("terminal", [True, False])
def test_bar_is_shown_only_on_a_terminal(run, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(inputs, "PROGRESS_BAR_DELAY_S", 0)
    hitmill.cluster_file(run, run.with_name("out.parquet"))
    assert ("%|" in screen.getvalue()) == terminal


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("to_file", [False, True])
def test_progress_rises_to_one_and_can_stop_the_call(run, batches, threads, to_file):
    class Stop(BaseException):
        pass

    def run_call(progress):
        arguments = (run, run.with_name("out.parquet"))
        function = hitmill.cluster_file if to_file else hitmill.cluster
        function(*arguments[: 1 + to_file], threads=threads, progress=progress)

    def raise_stop(fraction):
        if fraction > 0.3:
            raise Stop

    with pytest.raises(Stop):
        run_call(raise_stop)
    assert len(batches) <= 3
    assert [path.name for path in run.parent.iterdir()] == [run.name]
    fractions = []
    run_call(fractions.append)
    assert fractions == sorted(set(fractions))
    assert (len(fractions), fractions[-1]) == (11, 1)


def test_input_is_not_overwritten_through_equivalent_path(run, monkeypatch):
    monkeypatch.setenv("HOME", str(run.parent))
    (mask := run.with_name("mask.csv")).write_text("x,y\n9,9\n")
    for output in (run, "~/run.parquet", mask):
        with pytest.raises(hitmill.InputError, match="is an input"):
            hitmill.cluster_file("~/run.parquet", output, mask=[mask])
    assert hitmill.cluster_file(run, "~/out.csv").counters.clusters == len(read_table("~/out.csv")) == 100


def test_streamed_result_survives_pickle_and_directory_change(run, monkeypatch):
    monkeypatch.setattr("hitmill.pipeline.limits.STREAMING_BYTES", 0)
    monkeypatch.chdir(run.parent)
    result = pickle.loads(pickle.dumps(hitmill.cluster(run.name)))
    monkeypatch.chdir("/")
    assert "join" in result.stages_s
    assert result.modules["hits"].to_pylist() == [2] * 100


@pytest.mark.parametrize("headroom", [0, 0.5, 3])
def test_labels_do_not_depend_on_the_estimated_hit_count(run, monkeypatch, headroom):
    monkeypatch.setattr("hitmill.pipeline.limits.LABEL_HEADROOM", headroom)
    result = hitmill.cluster(run, threads=2)
    assert "join" in result.stages_s
    assert result.labels.tolist() == [row // 2 for row in range(200)]


def test_error_of_earliest_batch_is_raised(tmp_path, set_batch_rows):
    hits = make_pairs(100)
    hits["charge"][41::20] = -1
    set_batch_rows(20)
    for _ in range(10):
        with pytest.raises(hitmill.InputError, match="row 41: "):
            cluster_to_files(tmp_path, hits, threads=4)
