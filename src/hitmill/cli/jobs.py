"""``hitmill jobs``: list, inspect, download, cancel and delete the jobs of a service."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

import hitmill
from hitmill.cli.messages import echo
from hitmill.cli.options import FILE, Command, add_cluster_output_options, add_json_option
from hitmill.cli.outputs import report_clusters, report_tracks, write_result
from hitmill.schemas.columns import escape_text
from hitmill.schemas.errors import InputError
from hitmill.schemas.jobs import Job, State

if TYPE_CHECKING:
    from hitmill.client import Client

PAGE_SIZE = 100
TABLE_HEADER = ("ID", "STATE", "CREATED", "HITS", "CLUSTERS", "NAME", "TAGS")

add_server_option = click.option(
    "--server",
    metavar="URL",
    default="http://127.0.0.1:8000",
    show_default=True,
    help="The URL of the service.",
)


@click.group()
def command() -> None:
    """List, inspect, download, cancel and delete the jobs of a service.

    The API token is read from HITMILL_API_TOKEN.
    """


command.command_class = Command


@command.command("list")
@click.option("--state", type=click.Choice(get_args(State)), help="Only jobs in this state.")
@click.option("--name", metavar="TEXT", help="Only jobs with exactly this name.")
@click.option(
    "--tag", "tags", metavar="TEXT", multiple=True, help="Only jobs with this tag. May be repeated."
)
@click.option(
    "--complete/--incomplete",
    default=None,
    help="Only succeeded jobs that are complete, or only those that are not.",
)
@click.option("--limit", type=click.IntRange(1), help="List at most this many jobs. By default, all.")
@click.option("-q", "--quiet", is_flag=True, help="Print only the ids, as for xargs.")
@click.option("--json", "as_json", is_flag=True, help="Print each job as one line of JSON.")
@add_server_option
def list_jobs(
    server: str, tags: tuple[str, ...], limit: int | None, quiet: bool, as_json: bool, **filters: Any
) -> None:
    """List the jobs, the newest first."""
    with hitmill.Client(server) as client:
        jobs = _iterate_jobs(client, limit, {**filters, "tag": tags})
        if quiet or as_json:
            for job in jobs:
                click.echo(escape_text(job.id) if quiet else json.dumps(job.model_dump(mode="json")))
            return
        rows = [TABLE_HEADER, *map(_format_row, jobs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


@command.command("show")
@click.argument("job_id", metavar="ID")
@add_server_option
def show_job(job_id: str, server: str) -> None:
    """Print a job's record as JSON."""
    with hitmill.Client(server) as client:
        click.echo(json.dumps(client.job(job_id).status().model_dump(mode="json"), indent=2))


@command.command("fetch")
@click.argument("job_id", metavar="ID")
@click.option(
    "-o",
    "--output",
    required=True,
    type=FILE,
    help="The clusters or tracks. The extension selects the format.",
)
@add_cluster_output_options
@add_json_option
@add_server_option
def fetch_job(
    job_id: str,
    output: Path,
    labels: Path | None,
    peaks_file: Path | None,
    overwrite: bool,
    as_json: bool,
    server: str,
) -> None:
    """Wait for a job, and write its result. Ctrl-C leaves the job running.

    Exit status: 0 done, 2 bad input, 3 written but incomplete (an overflow), 1 anything else.
    """
    from hitmill.writers import validate_table_outputs, write_table

    with hitmill.Client(server) as client:
        job = client.job(job_id)
        kind = "tracks" if job.status().kind == "resolve" else "clusters"
        extra_outputs = {"labels": labels, "peaks": peaks_file}
        validate_table_outputs({kind: output, **extra_outputs}, overwrite=overwrite)
        result = job.result()
    for name, path in extra_outputs.items():
        if path and getattr(result, name, None) is None:
            raise InputError(f"Job {job_id} has no {name}. Pass no {name} file.")
    if isinstance(result, hitmill.Tracks):
        write_table(result.tracks, output)
        report_tracks(result, output, as_json)
    else:
        write_result(result, output, labels, peaks_file)
        report_clusters(result, output, as_json)


@command.command("cancel")
@click.argument("job_ids", metavar="ID...", nargs=-1, required=True)
@add_server_option
def cancel_jobs(job_ids: tuple[str, ...], server: str) -> None:
    """Stop jobs. A job that has ended stays as it is."""
    with hitmill.Client(server) as client:
        for job_id in job_ids:
            echo(f"job {job_id}: {client.job(job_id).cancel().state}")


@command.command("delete")
@click.argument("job_ids", metavar="ID...", nargs=-1, required=True)
@add_server_option
def delete_jobs(job_ids: tuple[str, ...], server: str) -> None:
    """Stop jobs, and delete them with their inputs and results."""
    with hitmill.Client(server) as client:
        for job_id in job_ids:
            client.job(job_id).delete()
            echo(f"job {job_id}: deleted")


def _iterate_jobs(client: "Client", limit: int | None, filters: dict[str, Any]) -> Iterator[Job]:
    before = None
    while limit != 0:
        page = client.jobs(**filters, before=before, limit=min(limit or PAGE_SIZE, PAGE_SIZE))
        yield from page.jobs
        if page.next is None:
            return
        before, limit = page.next, limit and limit - len(page.jobs)


def _format_row(job: Job) -> tuple[str, ...]:
    counts = (f"{job.counters.hits_in:,}", f"{job.counters.clusters:,}") if job.counters else ("-", "-")
    state = "incomplete" if job.complete is False else job.state
    cells = (job.id, state, f"{job.created_at.astimezone():%F %T}", *counts, job.name, ",".join(job.tags))
    return tuple(map(escape_text, cells))
