"""The messages of a command. They go to standard error, so that standard output holds only data."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from hitmill.schemas.columns import ColumnMappingError, escape_text
from hitmill.schemas.counters import Counters
from hitmill.schemas.errors import HitmillError

if TYPE_CHECKING:
    from hitmill.result import Outcome

MAX_LISTED_COLUMNS = 30


def echo(text: str) -> None:
    """Print one line. Control characters, which may come from a file or a service, are escaped."""
    click.echo(f"hitmill: {escape_text(text)}", err=True)


def echo_error(error: HitmillError) -> None:
    """Print ``error``, with any suggested setting in the syntax of the command line."""
    echo(error.format_message("command") if isinstance(error, ColumnMappingError) else str(error))


def echo_outcome(outcome: "Outcome") -> None:
    """Print the used and the unused columns, the warnings, and what an overflow lost."""
    used = [role if role == name else f"{role}={name}" for role, name in outcome.columns.items()]
    if used:
        echo(f"used the columns {', '.join(used)}")
    if unused := outcome.unused_columns:
        extra_count = len(unused) - MAX_LISTED_COLUMNS
        suffix = f" and {extra_count:,} more" if extra_count > 0 else ""
        echo(f"unused columns: {', '.join(unused[:MAX_LISTED_COLUMNS])}{suffix}")
    for warning in outcome.warnings:
        echo(f"warning: {warning}")
    if not outcome.complete:
        echo(
            f"incomplete: fixed buffers lost {outcome.counters.cluster_overflow:,} clusters and "
            f"{outcome.counters.peak_overflow:,} peaks; raise or omit --max-clusters and --max-peaks"
        )


def print_json_summary(outcome: "Outcome") -> None:
    """Print the output of ``--json``: the counters, ``complete``, ``unused_columns`` and ``warnings``."""
    extras = {name: getattr(outcome, name) for name in ("complete", "unused_columns", "warnings")}
    click.echo(json.dumps(outcome.counters.model_dump() | extras))


def format_excluded_hits(counters: Counters) -> str:
    """Return a parenthesis with the counts of the hits that are in no cluster, or an empty string."""
    reasons = ("invalid", "masked", "duplicate", "cut", "overflow")
    counts = [f"{count:,} {reason}" for reason in reasons if (count := getattr(counters, f"hits_{reason}"))]
    return f" (hits left out: {', '.join(counts)})" if counts else ""


@contextmanager
def show_notices() -> Iterator[None]:
    """Print each distinct warning of hitmill's loggers, and one line if kernels are being compiled."""
    handler, compile_logger = _NoticeHandler(), logging.getLogger("hitmill.compile")
    level = compile_logger.level
    compile_logger.setLevel(logging.INFO)
    logging.getLogger("hitmill").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("hitmill").removeHandler(handler)
        compile_logger.setLevel(level)


class _NoticeHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        is_compiling = record.name == "hitmill.compile"
        text = "compiling kernels, once; later runs start quickly" if is_compiling else record.getMessage()
        if text not in self._printed:
            self._printed.add(text)
            echo(text)
