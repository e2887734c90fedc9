import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

import hitmill
from hitmill.cli import main
from hitmill.cli.simulate import PIXEL_WORKLOADS
from hitmill.readers import read_table
from hitmill.simulate import pixels, segments
from hitmill.writers import write_table


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_simulate(arguments):
    return CliRunner().invoke(main, f"simulate {arguments}", catch_exceptions=False).exit_code


def test_writes_the_generators_hits():
    assert set(PIXEL_WORKLOADS) == set(pixels.WORKLOADS)
    assert run_simulate("telescope -o hits.parquet --seed 3 --events 20") == 0
    assert read_table("hits.parquet").equals(pixels.generate("telescope", 3, 20))


def test_writes_a_raw_run():
    assert run_simulate("timepix3 -o run.tpx3 --hits 1234") == 0
    assert hitmill.cluster("run.tpx3").counters.hits_in == 1234


def test_sigterm_leaves_no_file(directory):
    arguments = ["simulate", "timepix3", "-o", "run.tpx3", "--hits", "100000000"]
    with subprocess.Popen([sys.executable, "-m", "hitmill", *arguments]) as process:
        while process.poll() is None and not any(path.stat().st_size for path in directory.iterdir()):
            time.sleep(0.01)
        process.terminate()
    assert (process.returncode, list(directory.iterdir())) == (1, [])


def test_writes_tpc_digits():
    assert run_simulate("tpc-sparse -o digits.arrow") == 0
    assert set(hitmill.read("digits.arrow", detector="alice-tpc")["sector"].to_numpy()) == set(range(9))


def test_writes_segments_and_their_links():
    assert run_simulate("segments -o graph.parquet --segments 100") == 0
    assert (read_table("graph.parquet"), read_table("graph.links.parquet")) == segments.generate(0, 100)


@pytest.mark.parametrize(
    "arguments",
    [
        "bogus -o a.csv",
        "timepix3 -o a.csv",
        "shapes -o a.tpx3",
        "shapes -o a.csv --hits 5",
        "shapes -o a.csv --events 0",
    ],
)
def test_bad_request_exits_with_2_and_writes_nothing(directory, arguments):
    assert run_simulate(arguments) == 2
    assert not list(directory.iterdir())


@pytest.mark.parametrize(
    ("arguments", "name"),
    [("telescope", "a.parquet"), ("segments --segments 9", "a.h5"), ("timepix3 --hits 9", "a.tpx3")],
)
def test_earlier_simulation_is_replaced_but_measured_data_is_not(directory, arguments, name):
    assert [run_simulate(f"{arguments} -o {name}") for _ in range(2)] == [0, 0]
    if name.endswith(".tpx3"):
        (directory / name).write_bytes((directory / name).read_bytes()[:-8] + bytes(8))
    else:
        write_table(read_table(name).replace_schema_metadata(), name)
    measured = (directory / name).read_bytes()
    assert run_simulate(f"{arguments} -o {name}") == 2
    assert (directory / name).read_bytes() == measured
    assert run_simulate(f"{arguments} -o {name} --overwrite") == 0


def test_text_file_needs_overwrite_because_measured_hits_have_the_same_header():
    assert [run_simulate(f"telescope -o a.csv {option}") for option in ("", "", "--overwrite")] == [0, 2, 0]
