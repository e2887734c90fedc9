"""``hitmill resolve``: files of segments and links to a file of tracks."""

from pathlib import Path
from typing import Any

import click

import hitmill
from hitmill.cli.messages import show_notices
from hitmill.cli.options import (
    FILE,
    Command,
    add_device_options,
    add_json_option,
    add_overwrite_option,
    add_server_options,
    create_client,
)
from hitmill.cli.outputs import report_tracks
from hitmill.cli.settings import add_setting_options, get_settings
from hitmill.schemas.resolve import ResolveSettings


@click.command(cls=Command)
@click.argument("segments", type=FILE)
@click.argument("links", type=FILE)
@click.option(
    "-o", "--output", required=True, type=FILE, help="The tracks. The extension selects the format."
)
@add_overwrite_option
@add_device_options
@add_server_options
@add_json_option
@add_setting_options(ResolveSettings)
def command(
    segments: Path,
    links: Path,
    output: Path,
    overwrite: bool,
    device: str,
    threads: int | None,
    server: str | None,
    name: str | None,
    tags: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Join track segments into tracks.

    SEGMENTS has the column segment, and for legs and positions also n_clusters, q_pt, z_min and z_max.
    LINKS has source, target and optionally round.
    """
    from hitmill.writers import validate_table_outputs, write_table

    validate_table_outputs({"tracks": output}, [segments, links], overwrite=overwrite)
    settings = get_settings(options)
    client = create_client(server, name, tags, device, threads)
    if client is None:
        with show_notices():
            result = hitmill.resolve(segments, links, device=device, threads=threads, **settings)
    else:
        with client:
            result = client.resolve(segments, links, name=name, tags=tags, **settings)
    write_table(result.tracks, output)
    report_tracks(result, output, as_json)
