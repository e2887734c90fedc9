import json
import re
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import hitmill
from hitmill.cli import main
from hitmill.readers import read_table
from hitmill.schemas.settings import DETECTORS
from hitmill.simulate.timepix3 import generate_words

HITS = "event_number,column,row,tot\n0,1,1,5\n0,2,2,5\n0,9,9,1\n1,1,1,7\n"


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hits.csv").write_text(HITS)
    (tmp_path / "mask.csv").write_text("x,y\n9,9\n")
    return tmp_path


def run_cluster(arguments):
    return CliRunner().invoke(main, f"cluster {arguments}", catch_exceptions=False, color=True)


def test_writes_the_library_result_and_reports_the_used_columns():
    result = run_cluster(
        "hits.csv -o out.parquet --labels labels.csv --json --min-charge 2 --device cpu --threads 1"
    )
    expected = hitmill.cluster("hits.csv", min_charge=2)
    assert result.exit_code == 0
    assert read_table("out.parquet").equals(expected.clusters)
    assert read_table("labels.csv").to_pydict() == {"cluster": [0, 0, -1, 1]}
    assert json.loads(result.stdout) == expected.counters.model_dump() | {
        "complete": True,
        "unused_columns": [],
        "warnings": [],
    }
    assert "event=event_number, x=column, y=row, charge=tot" in result.stderr


def test_every_setting_is_an_option():
    help_text = run_cluster("--help").stdout
    assert all(
        f"--{name.replace('_', '-')} " in help_text
        for model in DETECTORS.values()
        for name in model.model_fields
    )


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ("--connectivity 4", [1, 1, 1, 1]),
        ("--mask mask.csv", [2, 1]),
        ("--mask [[1,1]]", [1, 1]),
        ("--columns event= --columns charge=", [3, 1]),
        ("--columns '{\"event\": null}'", [3, 1]),
    ],
)
def test_options_reach_the_settings(options, sizes):
    assert run_cluster(f"hits.csv -o out.csv {options}").exit_code == 0
    assert read_table("out.csv")["size"].to_pylist() == sizes


@pytest.mark.parametrize(("flag", "expected"), [("--shape", True), ("--no-shape", False), ("", False)])
def test_boolean_setting_is_a_flag(flag, expected):
    assert run_cluster(f"{flag} hits.csv -o out.csv").exit_code == 0
    assert ("sigma_x" in read_table("out.csv").column_names) == expected


def test_overflow_is_written_and_exits_with_3():
    result = run_cluster("hits.csv -o out.csv --max-clusters 1")
    assert (result.exit_code, len(read_table("out.csv"))) == (3, 2)
    assert "lost 1 clusters" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.csv -o out.csv", "No such file"),
        ("hits.csv hits.csv -o out.csv --labels labels.csv", "starts again"),
        ("hits.csv -o out.xlsx", "extension"),
        ("hits.csv -o out.csv --labels absent/labels.csv", "does not exist"),
        ("hits.csv -o out.csv --min-size 0", "min_size"),
        ("hits.csv -o out.csv --q-max-cut 3", "no setting 'q_max_cut'"),
        ("hits.csv -o out.csv --bogus 3", "No such option"),
        ("hits.csv -o ./hits.csv", "overwrit"),
        ("hits.csv -o mask.csv --mask mask.csv", "overwrit"),
        ("hits.csv -o out.csv --labels out.csv", "overwrit"),
        ("hits.csv -o out.csv --detector alice-tpc --labels labels.csv", "no labels"),
        ("hits.csv -o out.csv --peaks-file peaks.csv", "no peaks"),
        ("hits.csv -o out.csv --detector alice-tpc --peaks", "--peaks-file"),
        ("hits.csv -o mask.csv", "--overwrite"),
        ("hits.csv -o hits.csv --overwrite", "is an input"),
        ("hits.csv -o out.csv --calibration a=1.txt,a=2.txt", "twice"),
        ("hits.csv -o out.csv --tag a", "--server"),
    ],
)
def test_bad_input_exits_with_2_and_changes_no_file(directory, arguments, message):
    before = {path: path.read_text() for path in directory.iterdir()}
    result = run_cluster(arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert {path: path.read_text() for path in directory.iterdir()} == before


def test_output_that_links_to_an_input_is_rejected(directory):
    (directory / "link.csv").symlink_to("hits.csv")
    assert run_cluster("hits.csv -o link.csv").exit_code == 2


def test_tpc_peaks_are_written_to_their_own_file(directory):
    (directory / "digits.csv").write_text("sector,row,pad,time,charge\n0,5,20,7,50\n0,5,21,7,20\n")
    assert run_cluster("digits.csv -o out.csv --detector alice-tpc --peaks-file peaks.csv").exit_code == 0
    assert read_table("peaks.csv")["pad"].to_pylist() == [20]


def test_server_gives_the_same_files(service):
    options = "--mask mask.csv --shape --columns charge=tot --json"
    local = run_cluster(f"hits.csv -o local.parquet --labels local.csv {options}")
    remote = run_cluster(f"hits.csv -o remote.parquet --labels remote.csv {options} --server {service.url}")
    assert (remote.exit_code, remote.stdout) == (0, local.stdout)
    assert "x=column" in remote.stderr
    assert read_table("remote.parquet").equals(read_table("local.parquet"))
    assert read_table("remote.csv").equals(read_table("local.csv"))


@pytest.fixture(params=["local", "service"])
def server_option(request):
    return f"--server {request.getfixturevalue('service').url}" if request.param == "service" else ""


def test_forgotten_output_name_keeps_the_first_input(directory, server_option):
    (directory / "run1.csv").write_text(HITS)
    result = run_cluster(f"-o run1.csv hits.csv {server_option}")  # As the shell expands `-o run*.csv`.
    assert (result.exit_code, (directory / "run1.csv").read_text()) == (2, HITS)
    assert "--overwrite" in result.stderr
    assert run_cluster(f"-o run1.csv hits.csv --overwrite {server_option}").exit_code == 0
    assert run_cluster(f"-o run1.csv hits.csv --connectivity 4 {server_option}").exit_code == 0
    assert read_table("run1.csv")["size"].to_pylist() == [1, 1, 1, 1]


def test_unused_columns_are_reported_without_control_characters(directory, server_option):
    name = "q\x1b]0;title\x07\x9b2J\u202e"
    columns = {"event": [0], "module": [0], "x": [1], "y": [1], "charge": [1], name: [0.5]}
    pq.write_table(pa.table(columns), "hits.parquet")
    result = run_cluster(f"hits.parquet -o out.csv --json {server_option}")
    assert json.loads(result.stdout)["unused_columns"] == [ascii(name)[1:-1]]
    assert "unused columns: q\\x1b]0;title" in result.stderr
    outputs = [result.output]
    for arguments in (f"hits.parquet --columns 'charge={name}'", f"'{name}.csv'", f"hits.csv '--{name}'"):
        outputs.append(run_cluster(f"{arguments} -o out.csv {server_option}").output)
    outputs.append(CliRunner().invoke(main, ["resolve", "a", "b", name, "-o", "c.csv"], color=True).output)
    for output in outputs:
        assert "title" in output
        assert output.replace("\n", "").isprintable()


def test_warnings_are_printed_once(directory, server_option):
    (directory / "run.tpx3").write_bytes(b"".join(generate_words(0, 20_000))[:-3])
    result = run_cluster(f"run.tpx3 -o out.csv --whole-chunks --json {server_option}")
    (warning,) = json.loads(result.stdout)["warnings"]
    assert "that chunk was dropped" in warning
    assert [line for line in result.stderr.splitlines() if "dropped" in line] == [
        f"hitmill: warning: {warning}"
    ]


def test_column_error_shows_the_option_to_pass(directory, server_option):
    (directory / "unknown.csv").write_text("x,y,amp\n1,1,5\n1,2,6\n")
    result = run_cluster(f"unknown.csv -o out.csv {server_option}")
    assert result.exit_code == 2
    assert re.search(r"`--columns \S*charge=NAME", result.stderr)


def test_frames_take_a_mask_and_a_calibration_as_images(directory, server_option):
    frame, mask = np.zeros((2, 4, 4), int)
    frame[0, 0], frame[3, 1], frame[1, 3], mask[1, 3] = 10, 20, 30, 1
    gains = np.arange(1, 17).reshape(4, 4)
    images = {"frame": frame, "mask": mask, "a": gains, "b": 0 * gains, "c": 0 * gains, "t": 0 * gains}
    for name, image in images.items():
        np.savetxt(f"{name}.txt", image, "%d")
    options = "--format frames --mask mask.txt --calibration a=a.txt,b=b.txt,c=c.txt,t=t.txt"
    assert run_cluster(f"frame.txt -o out.parquet {options} {server_option}").exit_code == 0
    clusters = read_table("out.parquet").to_pydict()
    assert (clusters["x"], clusters["y"]) == ([0, 1], [0, 3])
    assert clusters["charge"] == pytest.approx([10 / 1, 20 / 14])


def test_server_password_is_not_printed(service):
    url = service.url.replace("//", "//user:s3cret@")
    assert run_cluster(f"hits.csv -o out.csv --server {url}").exit_code == 0
    result = run_cluster(f"hits.csv -o out.csv --server {url.replace('http', 'ftp')}")
    assert result.exit_code == 2
    assert "s3cret" not in result.output


def test_hits_may_come_through_a_pipe():
    command = [sys.executable, "-m", "hitmill", "cluster", "/dev/stdin", "-o", "out.csv"]
    subprocess.run(command, input=HITS, text=True, check=True, capture_output=True)
    assert read_table("out.csv")["size"].to_pylist() == [2, 1, 1]


def test_metadata_lists_the_applied_tables():
    run_cluster("hits.csv -o masked.parquet --mask mask.csv")
    run_cluster("hits.csv -o plain.parquet")
    assert json.loads(pq.read_schema("masked.parquet").metadata[b"hitmill_applied"]) == ["mask"]
    assert b"hitmill_applied" not in pq.read_schema("plain.parquet").metadata


# Like a kernel, the hash runs for minutes without the interpreter, which can then run no signal handler.
BUSY_COMMAND = """
import hashlib, signal, click
from hitmill.cli.options import Command
from hitmill.writers import atomic_write

@click.command(cls=Command)
def run_forever():
    with atomic_write("out.csv"):
        print(flush=True)
        hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)

for number in (signal.SIGINT, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
run_forever()
"""


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_stops_a_command_in_machine_code_and_leaves_no_temporary_file(directory, stop_signal):
    before = set(directory.iterdir())
    with subprocess.Popen([sys.executable, "-c", BUSY_COMMAND], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.2)
            process.send_signal(stop_signal)
            assert process.wait(30) == 1
        finally:
            process.kill()
    assert set(directory.iterdir()) == before
