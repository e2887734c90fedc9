"""``hitmill cluster``: files of hits to a file of clusters."""

from pathlib import Path
from typing import Any

import click

import hitmill
from hitmill.cli.messages import show_notices
from hitmill.cli.options import (
    FILE,
    Command,
    add_cluster_output_options,
    add_device_options,
    add_json_option,
    add_server_options,
    create_client,
)
from hitmill.cli.outputs import report_clusters, write_result
from hitmill.cli.settings import add_setting_options, get_settings
from hitmill.schemas.settings import DETECTORS


@click.command(cls=Command)
@click.argument("inputs", metavar="IN...", nargs=-1, required=True, type=FILE)
@click.option(
    "-o", "--output", required=True, type=FILE, help="The clusters. The extension selects the format."
)
@add_cluster_output_options
@add_device_options
@add_server_options
@add_json_option
@add_setting_options(*DETECTORS.values())
def command(
    inputs: tuple[Path, ...],
    output: Path,
    labels: Path | None,
    peaks_file: Path | None,
    overwrite: bool,
    device: str,
    threads: int | None,
    server: str | None,
    name: str | None,
    tags: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Turn files of hits into a file of clusters. Several files make one run.

    Exit status: 0 done, 2 bad input, 3 written but incomplete (an overflow), 1 anything else.
    """
    paths, settings = list(inputs), get_settings(options)
    client = create_client(server, name, tags, device, threads)
    if client is None:
        with show_notices():
            outcome = hitmill.cluster_file(
                paths,
                output,
                labels,
                peaks_file=peaks_file,
                overwrite=overwrite,
                device=device,
                threads=threads,
                **settings,
            )
    else:
        from hitmill.writers import validate_cluster_outputs

        validate_cluster_outputs(output, labels, peaks_file, paths, settings, overwrite=overwrite)
        if peaks_file:
            settings["peaks"] = True
        with client:
            outcome = client.cluster(paths, labels=labels is not None, name=name, tags=tags, **settings)
        write_result(outcome, output, labels, peaks_file)
    report_clusters(outcome, output, as_json)
