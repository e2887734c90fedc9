"""Advacam's ``.t3pa``: raw Timepix3 hits as text, also after a program has saved them again as CSV."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from hitmill.arrays import Array, ColumnLocation, to_array
from hitmill.readers.files import File, ReadRequest, read_each_file
from hitmill.readers.formats.csv import HEAD_BYTES, create_text_source
from hitmill.readers.formats.csv_dialect import SPACES, Dialect, detect_dialect
from hitmill.readers.formats.text_stream import TextStream
from hitmill.readers.formats.timepix3 import chips
from hitmill.readers.formats.timepix3.t3pa_clock import ToaUnwrapper
from hitmill.readers.source import Block, Field, Fields, Source
from hitmill.schemas.errors import InputError
from hitmill.schemas.reading import RawSettings

COLUMN_MAXIMA = {
    "Index": 2**63 - 1,
    "Matrix Index": 2**24 - 1,
    "ToA": 2**58,
    "ToT": 2**16 - 1,
    "FToA": 31,
    "Overflow": 255,
}
LOST_DATA_START, LOST_DATA_END = 116, 117
"""The ``Matrix Index`` of the marker rows around lost data."""
SPREADSHEET_MAX_INTEGER = 10**11
"""From this value on, a spreadsheet saves six significant digits."""


@read_each_file
def read_t3pa(file: File, request: ReadRequest) -> Iterator[Source]:
    """Yield the hits of ``file``. Marker rows are dropped, and those for lost data give a warning.

    Raises:
        InputError: The header or a value is invalid, or the roll-overs of ``ToA`` cannot be resolved.
    """
    with TextStream(file) as stream:
        head = stream.read(HEAD_BYTES)
        dialect = _detect_t3pa_dialect(head)
        text = create_text_source(stream, head, dialect, request.settings.decimal)
        decoder = _RowDecoder(chips.get_raw_settings(request.settings), dialect.delimiter != SPACES)
        known = (*COLUMN_MAXIMA, "", "Unnamed: 0")  # pandas saves its row index under the last two.
        if extra := [field.name for field in dialect.fields if field.name not in known]:
            request.warnings.append(
                f"{file.name}: columns that .t3pa does not define were ignored: {extra!r:.200}"
            )

        def read_blocks(names: Sequence[str], row_count: int | None) -> Iterator[Block]:
            for block in text.read_blocks(list(COLUMN_MAXIMA), row_count):
                yield from decoder.decode_block(block)
            if decoder.loss_count:
                request.warnings.append(
                    f"{file.name}: intervals in which the camera lost data: {decoder.loss_count}"
                )

        yield Source(chips.get_raw_fields(decoder.layout), read_blocks)


def _detect_t3pa_dialect(head: bytes) -> Dialect:
    """Return the dialect of a file that starts with ``head``."""
    header = re.split(rb"[\r\n]", head, maxsplit=1)[0]
    line = header.decode("utf-8-sig", "replace")
    # Pixet separates by tabs or runs of spaces, although one name has a space.
    if line.lower().split() == " ".join(COLUMN_MAXIMA).lower().split() and not line.startswith("\t"):
        return Dialect(tuple(Field(name, "integer") for name in COLUMN_MAXIMA), SPACES, len(header))

    def has_columns(fields: Fields) -> bool:
        return {field.name for field in _standardize_names(fields)} >= COLUMN_MAXIMA.keys()

    dialect = detect_dialect(head, has_columns)
    if not has_columns(dialect.fields):
        raise InputError(
            f"expected the .t3pa header {', '.join(COLUMN_MAXIMA)}; found {line!r:.100}. "
            "To read the file as a plain table, set format='csv'."
        )
    return replace(dialect, fields=_standardize_names(dialect.fields))


def _standardize_names(fields: Fields) -> Fields:
    """Return ``fields`` with Pixet's spelling of the names that differ only in case or punctuation."""
    spellings = {name.lower().replace(" ", ""): name for name in COLUMN_MAXIMA}
    return tuple(
        field._replace(name=spellings.get(re.sub(r"[\W_]", "", field.name.lower()), field.name))
        for field in fields
    )


class _RowDecoder:
    """Converts the rows of one file to hits, block by block."""

    def __init__(self, settings: RawSettings, is_csv: bool) -> None:
        # Advacam's devices differ in how their chips lie, so only an explicit layout stitches them.
        self.layout = "chips" if settings.layout == "auto" else settings.layout
        self.loss_count = 0
        placements = chips.compute_placements(self.layout, settings.chip_gap, settings.flip_y)
        self._placements, self._is_csv = placements.astype(np.int16), is_csv
        self._unwrapper = ToaUnwrapper()
        self._chips: set[int] = set()
        self._first_row = self._last_marker = 0

    def decode_block(self, block: Block) -> Iterator[Block]:
        """Yield one block of hits for each measurement that has rows in ``block``."""
        table = {
            name: _to_checked_array(block.columns[name], ColumnLocation(name, self._first_row))
            for name in COLUMN_MAXIMA
        }
        row_count = len(table["Index"])
        # With several chips, Overflow holds the chip number. With one, it marks a row that is not a hit.
        is_hit = (table["Overflow"] == 0) | (table["Matrix Index"] > 0xFFFF)
        self._count_losses(table["Matrix Index"][~is_hit])
        restarts = [row for row in np.flatnonzero(table["Index"] == 0) if self._first_row + row]
        for index, (start, stop) in enumerate(pairwise([0, *restarts, row_count])):
            if index:
                self._unwrapper = ToaUnwrapper()
            selected = slice(None) if is_hit[start:stop].all() else is_hit[start:stop]
            hits = self._decode_hits({name: values[start:stop][selected] for name, values in table.items()})
            yield Block(hits, block.progress, starts_measurement=index > 0)
        self._first_row += row_count

    def _count_losses(self, markers: Array) -> None:
        """Count each start marker, and each end marker whose start is missing."""
        markers = np.append(self._last_marker, markers[np.isin(markers, (LOST_DATA_START, LOST_DATA_END))])
        is_start = markers == LOST_DATA_START
        self.loss_count += int(np.count_nonzero(is_start[1:] | ~is_start[:-1]))
        self._last_marker = markers[-1]

    def _decode_hits(self, table: dict[str, Array]) -> dict[str, Array]:
        if self._is_csv:
            _check_precision(table["ToA"])
        pixel = table["Matrix Index"]
        chip = (pixel >> 16).astype(np.uint8)
        self._chips.update(np.flatnonzero(np.bincount(chip)).tolist())
        chips.check_chips(self.layout, self._chips)
        ticks = 16 * self._unwrapper.unwrap(table["ToA"], table["Index"]) - table["FToA"]
        chips.check_time_limit(int(ticks.max(initial=0)))
        x_start, x_step, y_start, y_step = self._placements.take(chip, axis=0).T
        return {
            "module": chip,
            "x": (x_start + x_step * pixel.astype(np.uint8)).view(np.uint16),
            "y": (y_start + y_step * (pixel >> 8).astype(np.uint8)).view(np.uint16),
            "ToT": table["ToT"].astype(np.uint16),
            "ToA": ticks * chips.TICK_NS,
        }


def _to_checked_array(column: object, location: ColumnLocation) -> Array:
    values, maximum = to_array(column, "integer", location), COLUMN_MAXIMA[location.column]
    if len(values) and (values.min() < 0 or values.max() > maximum):
        row = ((values < 0) | (values > maximum)).argmax()
        location.raise_error(row, f"{values[row]} is outside 0 to {maximum}", "the file may be damaged")
    return values.astype(np.int64, copy=False)


def _check_precision(toa: Array) -> None:
    large = toa[toa >= SPREADSHEET_MAX_INTEGER]
    if len(large) > 1 and not (large % 10**6).any():
        raise InputError(
            f"'ToA' has only six significant digits, as in {large[0]:.5E}: a spreadsheet has rounded it. "
            "Read the original .t3pa file."
        )
