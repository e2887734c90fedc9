"""``hitmill image``: files of hits to an image, or to a stack of images by time of flight."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import hitmill
from hitmill.cli import EXIT_INCOMPLETE
from hitmill.cli.messages import echo, echo_outcome, format_excluded_hits, print_json_summary, show_notices
from hitmill.cli.options import (
    FILE,
    Command,
    add_device_options,
    add_json_option,
    add_overwrite_option,
    add_server_options,
    create_client,
)
from hitmill.cli.settings import add_setting_options, get_settings
from hitmill.schemas.errors import ServiceError
from hitmill.schemas.images import ImageSettings, parse_image_settings
from hitmill.schemas.settings import DETECTORS

PIXEL_DETECTORS = [model for model in DETECTORS.values() if {"x", "y"} <= model.spec.columns.keys()]


@click.command(cls=Command)
@click.argument("inputs", metavar="IN...", nargs=-1, required=True, type=FILE)
@click.option("-o", "--output", required=True, type=FILE, help="The image: .tiff, .h5 or .npy.")
@add_setting_options(ImageSettings)
@add_overwrite_option
@add_device_options
@add_server_options
@add_json_option
@add_setting_options(*PIXEL_DETECTORS)
def command(
    inputs: tuple[Path, ...],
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
    """Cluster files of hits, and write the cluster counts by position and time of flight.

    Exit status: 0 done, 2 bad input, 3 written but incomplete (an overflow), 1 anything else.
    """
    bins = get_settings({field: options.pop(field) for field in ImageSettings.model_fields})
    paths, settings = list(inputs), get_settings(options)
    outcome: Any
    if (client := create_client(server, name, tags, device, threads)) is None:
        with show_notices():
            outcome = hitmill.image_file(
                paths, output, overwrite=overwrite, device=device, threads=threads, **bins, **settings
            )
        image = outcome.image
    else:
        from hitmill.images.files import validate_image_output

        parse_image_settings(bins)
        validate_image_output(output, [paths, *settings.values()], overwrite=overwrite)
        with client:
            job = client.submit(paths, labels=False, name=name, tags=tags, **settings)
            try:
                image, outcome = job.fetch_image(**bins), job.status()
            except KeyboardInterrupt:
                with suppress(ServiceError):
                    job.cancel()
                raise
        image.save(output, overwrite=overwrite)
    counters, shape = outcome.counters, " x ".join(map(str, image.counts.shape))
    echo(f"{counters.hits_in:,} hits gave {counters.clusters:,} clusters{format_excluded_hits(counters)}")
    inside_count = int(image.spectrum.sum())
    echo(f"{inside_count:,} are in the {shape} cells of {output}, and {image.outside_count:,} are outside")
    echo_outcome(outcome)
    if as_json:
        print_json_summary(outcome)
    if not outcome.complete:
        sys.exit(EXIT_INCOMPLETE)
