"""``hitmill plot``: clusters hit files and writes their plots as one HTML page."""

import sys
from pathlib import Path
from typing import Any

import click

from hitmill.cli import EXIT_INCOMPLETE
from hitmill.cli.messages import echo, echo_outcome, show_notices
from hitmill.cli.options import FILE, Command, add_device_options, add_overwrite_option
from hitmill.cli.settings import add_setting_options, get_settings
from hitmill.plots.position import validate_position
from hitmill.schemas.errors import InputError
from hitmill.schemas.images import PlotBins, parse_plot_bins
from hitmill.schemas.settings import DETECTORS

REPORT_SIGNATURE = b"<title>hitmill</title>"
SIGNATURE_SEARCH_BYTES = 2048


@click.command(cls=Command)
@click.argument("inputs", metavar="IN...", nargs=-1, required=True, type=FILE)
@click.option("-o", "--output", required=True, type=FILE, help="The report, an .html file.")
@click.option(
    "--at",
    metavar="NAME=VALUE,...",
    default="",
    help="Where the event display starts, as in event=12,module=3, time=2e9 or sector=4,row=60.",
)
@add_setting_options(PlotBins)
@add_overwrite_option
@add_device_options
@add_setting_options(*DETECTORS.values())
def command(
    inputs: tuple[Path, ...],
    output: Path,
    at: str,
    overwrite: bool,
    device: str,
    threads: int | None,
    **options: Any,
) -> None:
    """Cluster files of hits, and write the plots as one HTML file that opens with no network.

    Exit status: 0 done, 2 bad input, 3 written but incomplete (an overflow), 1 anything else.
    """
    from hitmill.pipeline.api import cluster
    from hitmill.plots.builder import make_plots
    from hitmill.plots.plot_data import PlotData, read_file_hits
    from hitmill.plots.report import Report
    from hitmill.writers import validate_output

    bins = parse_plot_bins({name: options.pop(name) for name in PlotBins.model_fields})
    settings, paths = get_settings(options), list(inputs)
    pairs = (pair.partition("=") for pair in at.split(",") if pair.strip())
    position = validate_position({name.strip(): value for name, _, value in pairs})
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output}: a report is a web page, so its name must end in .html.")
    validate_output(output, "report", _is_report, [paths, *settings.values()], overwrite=overwrite)
    with show_notices():
        result = cluster(paths, device=device, threads=threads, **settings)
        plots = make_plots(PlotData.from_result(result, read_file_hits(paths, settings), bins), position)
    report = Report(plots, result, paths[0].name + (f" and {len(paths) - 1} more" if paths[1:] else ""))
    report.save(output)
    echo(f"{len(report)} plots of {result.counters.hits_in:,} hits written to {output}")
    if notice := plots["page"].get("notice"):
        echo(notice)
    echo_outcome(result)
    if not result.complete:
        sys.exit(EXIT_INCOMPLETE)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return REPORT_SIGNATURE in file.read(SIGNATURE_SEARCH_BYTES)
