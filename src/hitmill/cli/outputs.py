"""Writes the result of a job on a service, and reports the outcome of a clustering command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from hitmill.cli import EXIT_INCOMPLETE
from hitmill.cli.messages import echo, echo_outcome, format_excluded_hits, print_json_summary

if TYPE_CHECKING:
    from hitmill.result import Outcome, Result


def write_result(result: "Result", output: Path, labels: Path | None, peaks: Path | None) -> None:
    """Write the clusters of ``result`` to ``output``, and its labels and peaks where a path is given."""
    import pyarrow as pa

    from hitmill.arrays import to_arrow
    from hitmill.writers import write_tables

    tables = {output: result.clusters}
    if labels:
        tables[labels] = pa.Table.from_arrays([to_arrow(result.labels)], ["cluster"])
    if peaks:
        tables[peaks] = result.peaks
    write_tables(tables)


def report_clusters(outcome: "Outcome", output: Path, as_json: bool) -> None:
    """Print the summary of a clustering call, and exit with ``EXIT_INCOMPLETE`` after an overflow."""
    counters = outcome.counters
    excluded = format_excluded_hits(counters)
    echo(f"{counters.hits_in:,} hits gave {counters.clusters:,} clusters in {output}{excluded}")
    _report_outcome(outcome, as_json)


def report_tracks(outcome: "Outcome", output: Path, as_json: bool) -> None:
    """Print the summary of a resolve call."""
    counters = outcome.counters
    echo(f"{counters.hits_in:,} segments gave {counters.clusters:,} tracks, written to {output}")
    _report_outcome(outcome, as_json)


def _report_outcome(outcome: "Outcome", as_json: bool) -> None:
    echo_outcome(outcome)
    if as_json:
        print_json_summary(outcome)
    if not outcome.complete:
        sys.exit(EXIT_INCOMPLETE)
