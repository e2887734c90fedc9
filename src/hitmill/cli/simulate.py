"""``hitmill simulate``: seeded data for trials and benchmarks."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import click

from hitmill.cli.messages import echo
from hitmill.cli.options import FILE, Command, add_overwrite_option
from hitmill.schemas.errors import InputError

PIXEL_WORKLOADS = ("cms_pu50", "dense", "telescope", "shapes")
TPC_WORKLOADS = {"tpc": (2000, 36), "tpc-sparse": (5200, 9), "tpc-dense": (60000, 1)}
"""The track count of an event, and the count of sectors that are read out."""
NON_NEGATIVE = click.IntRange(0)
PREFIX_BYTES = 2**16


def _write_hits(workload: str, output: Path, seed: int, overwrite: bool, events: int = 1) -> None:
    from hitmill.simulate import pixels, tpc
    from hitmill.writers import mark_simulated, validate_table_outputs, write_table

    validate_table_outputs({"simulated hits": output}, overwrite=overwrite)
    if workload in TPC_WORKLOADS:
        tracks, sectors = TPC_WORKLOADS[workload]
        table = tpc.simulate(seed, tpc.Config(events=events, tracks=tracks, sectors=range(sectors)))
    else:
        table = pixels.generate(workload, seed, events)
    write_table(mark_simulated(table, "simulated hits"), output)
    echo(f"{len(table):,} hits written to {output}")


def _write_raw_run(output: Path, seed: int, overwrite: bool, hits: int = 1_000_000) -> None:
    from hitmill.simulate.timepix3 import generate_words
    from hitmill.writers import atomic_write, validate_output

    def starts_with_same_words(path: Path) -> bool:
        """A raw file has no metadata, so only the generator's own bytes identify an earlier simulation."""
        prefix = b"".join(islice(generate_words(seed, hits), 1))[:PREFIX_BYTES]
        with suppress(OSError), path.open("rb") as file:
            return file.read(PREFIX_BYTES) == prefix
        return False

    if output.suffix.lower() != ".tpx3":
        raise InputError(f"{output}: the workload timepix3 is a raw file, so its name must end in .tpx3.")
    validate_output(output, "simulated hits", starts_with_same_words, overwrite=overwrite)
    with atomic_write(output) as temporary_path, temporary_path.open("wb") as stream:
        for words in generate_words(seed, hits):
            stream.write(words.data)
    echo(f"{hits:,} hits written to {output}")


def _write_segments(
    output: Path, seed: int, overwrite: bool, segments: int = 500_000, links: Path | None = None
) -> None:
    from hitmill.simulate.segments import generate
    from hitmill.writers import mark_simulated, validate_table_outputs, write_tables

    stem, dot, extensions = output.name.partition(".")
    links_output = links or output.parent / f"{stem}.links{dot}{extensions}"
    paths = {"simulated segments": output, "simulated links": links_output}
    validate_table_outputs(paths, overwrite=overwrite)
    tables = generate(seed, segments)
    write_tables(
        {paths[kind]: mark_simulated(table, kind) for kind, table in zip(paths, tables, strict=True)}
    )
    echo(f"{len(tables[0]):,} segments written to {output}, and {len(tables[1]):,} links to {links_output}")


WORKLOADS: dict[str, tuple[Callable[..., None], tuple[str, ...]]] = {
    **{name: (partial(_write_hits, name), ("events",)) for name in (*PIXEL_WORKLOADS, *TPC_WORKLOADS)},
    "timepix3": (_write_raw_run, ("hits",)),
    "segments": (_write_segments, ("segments", "links")),
}
"""The function that writes each workload, and its own options. The first sets the size."""


@click.command(cls=Command)
@click.argument("workload", type=click.Choice(WORKLOADS))
@click.option("-o", "--output", required=True, type=FILE, help="The extension selects the format.")
@click.option(
    "--seed", default=0, type=NON_NEGATIVE, show_default=True, help="The same seed gives the same data."
)
@click.option("--events", type=click.IntRange(1), help="For pixels and the TPC. Default: 1.")
@click.option("--hits", type=NON_NEGATIVE, help="For timepix3, at ten million a second. Default: 1000000.")
@click.option("--segments", type=click.IntRange(2), help="For segments. Default: 500000.")
@click.option(
    "--links", type=FILE, help="For segments: the links. Default: the output's name with .links in it."
)
@add_overwrite_option
def command(workload: str, output: Path, seed: int, overwrite: bool, **options: Any) -> None:
    """Write a simulated workload.

    \b
    cms_pu50, dense    collisions in the CMS pixel detector
    telescope          six planes with a few hits each
    shapes             spirals, combs and other hard patterns
    timepix3           a raw .tpx3 run on one chip
    tpc, tpc-sparse, tpc-dense
                       digits of the ALICE TPC in 36, 9 and 1 sectors
    segments           track segments and links, for hitmill resolve
    """
    write_workload, allowed = WORKLOADS[workload]
    arguments = {name: value for name, value in options.items() if value is not None}
    if unexpected := [name for name in arguments if name not in allowed]:
        raise InputError(f"{workload} has no option --{unexpected[0]}. --{allowed[0]} sets its size.")
    write_workload(output, seed, overwrite, **arguments)
