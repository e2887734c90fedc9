"""``hitmill hot-pixels``: a mask of the pixels that fire far more often than those around them."""

from pathlib import Path
from typing import Any

import click

from hitmill.cli.messages import echo, show_notices
from hitmill.cli.options import FILE, Command, add_overwrite_option
from hitmill.cli.settings import add_setting_options, get_settings
from hitmill.schemas.reading import RawSettings
from hitmill.schemas.settings import DETECTORS

MASKABLE_DETECTORS = [model for model in DETECTORS.values() if "mask" in model.model_fields]


@click.command(cls=Command)
@click.argument("inputs", metavar="IN...", nargs=-1, required=True, type=FILE)
@click.option("-o", "--output", required=True, type=FILE, help="The mask. The extension selects the format.")
@click.option(
    "--factor",
    default=5.0,
    type=click.FloatRange(1, 1e9),
    show_default=True,
    help="The multiple of the typical hit count around a pixel that gives its limit.",
)
@click.option(
    "--sigmas",
    default=5.0,
    type=click.FloatRange(0, 1e9),
    show_default=True,
    help="A pixel is hot if it exceeds its limit by this many standard deviations.",
)
@add_overwrite_option
@add_setting_options(*MASKABLE_DETECTORS, only=["detector", *RawSettings.model_fields])
def command(
    inputs: tuple[Path, ...], output: Path, factor: float, sigmas: float, overwrite: bool, **options: Any
) -> None:
    """Find noisy pixels and write them as a mask, for hitmill cluster --mask.

    A pixel is hot if its hits exceed L + SIGMAS * sqrt(L). L is FACTOR times the median count of the other
    pixels in the 5 x 5 square around it, a median of 0 counting as 1.
    """
    from hitmill.hot_pixels import count_hits, select_hot_pixels
    from hitmill.writers import validate_table_outputs, write_table

    validate_table_outputs({"mask": output}, inputs, overwrite=overwrite)
    with show_notices():
        counts = count_hits(list(inputs), get_settings(options))
    hot = select_hot_pixels(counts, factor, sigmas, is_sorted=True)
    write_table(hot, output)
    echo(f"{len(hot):,} of the {len(counts):,} pixels that fired are hot; written to {output}")
