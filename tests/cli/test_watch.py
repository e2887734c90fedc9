"""``hitmill watch``, locally and through the service."""

import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import hitmill
from hitmill.cli.watch import command
from hitmill.cli.watch_directory import DirectoryFollower, FileBatch
from hitmill.readers import Upload
from hitmill.simulate.timepix3 import generate_words
from support.service import HITMILL, Process, service, wait_until  # noqa: F401


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "remote"])
def test_killed_watch_resumes_and_equals_one_call(tmp_path, request, is_remote):
    data = np.concatenate(list(generate_words(2, 60_000))).tobytes()
    camera, output = tmp_path / "camera", tmp_path / "clusters"
    camera.mkdir()
    (camera / "settings.json").write_text("{}")
    options = [camera, "-o", output, "--look-ahead", "2e6", "--max-lateness", "1e6"]
    options += ["--server", request.getfixturevalue("service").url] if is_remote else []
    parts = {8: data[:100_001], 9: data[100_001:250_000], 10: data[250_000:300_000]}
    for number, part in parts.items():
        (camera / f"run_{number}.tpx3").write_bytes(part)
    process = Process([*HITMILL, "watch", *options, "--settle", 600], tmp_path / "watch.log")
    try:
        process.wait_for_log("reading run_9")
        wait_until(lambda: list(output.glob("*.parquet")) or process.popen.poll(), "the first clusters")
    finally:
        process.kill()
    assert "run_10" not in process.read_log()

    (camera / "run_10.tpx3").write_bytes(data[250_000:])
    result = CliRunner().invoke(command, list(map(str, [*options, "--settle", 0, "--close-after", 0])))
    assert result.exit_code == 0, (result.output, result.exception)
    assert "run_8" not in result.output
    assert "60,000 hits gave" in result.output
    assert pq.read_table(output).equals(hitmill.cluster(Upload(data)).clusters)

    result = CliRunner().invoke(command, list(map(str, [*options, "--min-size", 2])))
    assert "holds a run with min_size=None" in str(result.exception)


def test_watch_syncs_its_files_before_the_checkpoint_and_that_before_a_deletion(tmp_path, monkeypatch):
    camera, output = tmp_path / "camera", tmp_path / "clusters"
    camera.mkdir()
    for event in range(3):
        (camera / f"{event}.csv").write_text(f"event,x,y\n{event},1,1\n")
    unsynced_paths, checked_operations = {}, set()
    synced_inodes, replace, unlink = set(), os.replace, os.unlink

    def record_sync(descriptor):
        synced_inodes.add(inode := os.fstat(descriptor).st_ino)
        unsynced_paths.pop(inode, None)

    def check_replace(source, target):
        inode, target = Path(source).stat().st_ino, Path(target)
        if inode not in synced_inodes:
            unsynced_paths[inode] = target
        if target.name == "checkpoint.json":
            checked_operations.add("checkpoint")
            assert not unsynced_paths
        replace(source, target)
        unsynced_paths[target.parent.stat().st_ino] = target.parent
        synced_inodes.clear()

    def check_unlink(path, **options):
        if Path(path).is_relative_to(output):
            checked_operations.add("deletion")
            assert not unsynced_paths
        unlink(path, **options)

    for name, function in {"fsync": record_sync, "replace": check_replace, "unlink": check_unlink}.items():
        monkeypatch.setattr(os, name, function)
    result = CliRunner().invoke(command, [str(camera), "-o", str(output), "--settle=0", "--close-after=0"])
    assert result.exit_code == 0, (result.output, result.exception)
    assert checked_operations == {"checkpoint", "deletion"}
    assert pq.read_table(output)["event"].to_pylist() == [0, 1, 2]


def test_follower_continues_a_raw_file_and_rejects_an_earlier_name(tmp_path):
    follower, taken = DirectoryFollower(tmp_path, None, None, settle_s=0), {}
    for size, expected in [(8, FileBatch("2.tpx3", 0, 8)), (24, FileBatch("2.tpx3", 8, 24))]:
        (tmp_path / "2.tpx3").write_bytes(bytes(size))
        assert follower.find_batches(taken) == [expected]
    assert follower.find_batches(taken) == []
    (tmp_path / "1.tpx3").write_bytes(bytes(8))
    with pytest.raises(hitmill.InputError, match="its name sorts before"):
        follower.find_batches(taken)
