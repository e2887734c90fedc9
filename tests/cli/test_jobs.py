"""``hitmill jobs``, and the options of ``hitmill cluster`` that name a job."""

import json
import secrets
import shlex

import pytest
from click.testing import CliRunner

import hitmill
from hitmill.cli import main
from hitmill.readers import read_table

HITS = {"x": [1, 2, 9], "y": [1, 1, 4]}


@pytest.fixture
def run_command(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(arguments):
        command = [*shlex.split(arguments), "--server", service.url]
        return CliRunner().invoke(main, command, catch_exceptions=False, color=True)

    return run_command


@pytest.fixture
def tag():
    """A tag that no other test's job on the shared service has."""
    return secrets.token_hex(4)


def test_list_filters_and_follows_pages(run_command, service, tag, monkeypatch):
    monkeypatch.setattr("hitmill.cli.jobs.PAGE_SIZE", 2)
    jobs = [service.client.submit(HITS, name=f"run {index}", tags=[tag]) for index in range(4)]
    jobs.append(service.client.submit(HITS, name="run 0", tags=[tag, "b"], max_clusters=1))
    jobs.append(service.client.submit({"x": [1]}, name="bad", tags=[tag]))
    ids = [job.wait().id for job in jobs]

    def list_indices(options):
        return [ids.index(line) for line in run_command(f"jobs list -q --tag {tag} {options}").stdout.split()]

    assert list_indices("") == [5, 4, 3, 2, 1, 0]
    assert list_indices("--limit 3") == [5, 4, 3]
    assert list_indices("--name 'run 0'") == [4, 0]
    assert list_indices("--tag b") == list_indices("--incomplete") == [4]
    assert list_indices("--state failed") == [5]

    rows = [line.split() for line in run_command(f"jobs list --tag {tag}").stdout.splitlines()]
    assert rows[0][:2] == ["ID", "STATE"]
    assert rows[2][:2] + rows[2][4:] == [ids[4], "incomplete", "3", "1", "run", "0", f"{tag},b"]
    lines = run_command(f"jobs list --json --tag {tag}").stdout.splitlines()
    assert [json.loads(line)["id"] for line in lines] == ids[::-1]


def test_cluster_names_its_job_and_show_prints_it(run_command, service, tag, tmp_path):
    (tmp_path / "hits.csv").write_text("x,y\n1,1\n")
    assert run_command(f"cluster hits.csv -o out.csv --name run42 --tag {tag}").exit_code == 0
    (job,) = service.client.jobs(tag=tag).jobs
    record = json.loads(run_command(f"jobs show {job.id}").stdout)
    assert (record["name"], record["tags"], record["files"]) == ("run42", [tag], ["hits.csv"])
    assert record["tables"] == ["clusters"]  # Without --labels, none are stored.
    result = run_command(f"jobs fetch {job.id} -o again.csv --labels labels.csv")
    assert (result.exit_code, "has no labels" in result.stderr) == (2, True)
    assert not (tmp_path / "again.csv").exists()


def test_fetch_writes_the_result_and_keeps_other_files(run_command, service, tmp_path):
    job = service.client.submit(HITS)
    (tmp_path / "raw.csv").write_text("x,y\n1,1\n")
    assert run_command(f"jobs fetch {job.id} -o raw.csv").exit_code == 2
    assert (tmp_path / "raw.csv").read_text() == "x,y\n1,1\n"
    assert run_command(f"jobs fetch {job.id} -o out.arrow --labels raw.csv --overwrite").exit_code == 0
    assert read_table("out.arrow").equals(hitmill.cluster(HITS).clusters)
    assert read_table("raw.csv").to_pydict() == {"cluster": [0, 0, 1]}


def test_fetch_writes_tracks_and_exits_as_cluster_does(run_command, service):
    tracks_job = service.client.submit_resolve({"segment": [4, 7]}, {"source": [4], "target": [7]})
    assert run_command(f"jobs fetch {tracks_job.id} -o tracks.csv").exit_code == 0
    assert read_table("tracks.csv").to_pydict() == {"segment": [4, 7], "track": [4, 4]}
    job_ids = [service.client.submit(HITS, max_clusters=1).id, service.client.submit({"x": [1]}).id, "0" * 24]
    assert [run_command(f"jobs fetch {job_id} -o out.csv").exit_code for job_id in job_ids] == [3, 2, 1]


def test_cancel_keeps_a_job_and_delete_removes_it(processes):
    api = processes.start_api()
    ids = [api.client.submit(HITS).id for _ in range(3)]
    for subcommand, selected in (("cancel", ids[:2]), ("delete", ids[1:])):
        assert CliRunner().invoke(main, ["jobs", subcommand, *selected, "--server", api.url]).exit_code == 0
    assert [(job.id, job.state) for job in api.client.jobs().jobs] == [(ids[0], "cancelled")]


def test_control_characters_in_a_name_are_not_printed(run_command, service, tag):
    job = service.client.submit(HITS, name="a\x1b]0;title\x07\x9b2J\nb", tags=[tag])
    for arguments in (f"list --tag {tag}", f"list --json --tag {tag}", f"show {job.id}"):
        output = run_command(f"jobs {arguments}").output
        assert "title" in output
        assert output.replace("\n", "").isprintable()
