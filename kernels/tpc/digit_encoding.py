"""Packs a digit into one integer, a *word*. From the top: event, sector, row, time, pad and charge.

Ascending words are in output order. The event, sector and row identify a *plane*. All bits above the pad
identify a *line*, which is one time bin of a plane. The pad and time fields have spare values, so that a
neighbour beyond the edge of a plane is never a digit of another line or plane.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Column, Number, at, device_function, dispatch, kernel
from hitmill.kernels.targets.base import Target

CHARGE_BITS = 14
CHARGE_MASK = 2**CHARGE_BITS - 1
WORD_BITS = 63
WORD_MASK = 2**WORD_BITS - 1
MAX_ADC = 4096
PAD_REACH, TIME_REACH = 2, 3
"""The maximum distance at which a rule reads a neighbour, in pads and in time bins."""
MIN_LINE_GAP = TIME_REACH + 1
"""Lines at this distance or more are independent, so a longer gap can be shortened to it."""

IDS = ("event", "sector", "row", "time", "pad")
NO_EVENT = np.uint32(0)
"""The ``event`` column of digits that have none."""


class InvalidDigitsError(Exception):
    """A digit is out of range, or two digits share a cell. The caller identifies the row."""


class Digits(NamedTuple):
    """The input columns, on the target."""

    event: Column
    sector: Array
    row: Array
    time: Array
    pad: Array
    charge: Array


class Ids(NamedTuple):
    """One array for each name in ``IDS``."""

    event: Array
    sector: Array
    row: Array
    time: Array
    pad: Array


class Layout(NamedTuple):
    """The pad rows of a chamber. Entry ``sector * rows + row`` of an array describes one pad row."""

    sectors: int
    rows: int
    max_pads: int
    pads: Array
    """The pad count of each row."""
    first_gain: Array
    """The index in ``gains`` of each row's pad 0."""
    gains: Column
    """The gain of each pad, or a scalar if there is no gain map."""


class EncodingParameters(NamedTuple):
    """The constants of ``encode_word``, whose arithmetic is modulo 2**64."""

    plane_offset: np.uint64
    event_shift: np.uint64
    sector_shift: np.uint64
    word_offset: np.uint64
    plane_shift: np.uint64
    time_shift: np.uint64
    line_mask: int
    """The bits of a line's first word that are kept."""


class BitField(NamedTuple):
    """An id is ``offset + ((word >> shift) & mask)``, modulo 2**64."""

    offset: np.uint64
    shift: int
    mask: int


class BitFields(NamedTuple):
    """One bit field for each name in ``IDS``."""

    event: BitField
    sector: BitField
    row: BitField
    time: BitField
    pad: BitField


class WordEncoding:
    """The layout of a word, with each field just wide enough for the digits of one batch.

    Args:
        ranges: The minimum and the maximum of each name in ``IDS``.

    Attributes:
        ranges: The argument. Each field encodes its minimum as 0.
        extents: The number of values of each field, spare values included.
        shifts: The position of each field's lowest bit.
        bit_count: The total width. A word drops the bits from ``WORD_BITS`` up.
    """

    def __init__(self, ranges: dict[str, tuple[int, int]]) -> None:
        spare_values = {"pad": PAD_REACH, "time": TIME_REACH}
        self.ranges = ranges
        self.extents = {
            name: ranges[name][1] - ranges[name][0] + 1 + spare_values.get(name, 0) for name in IDS
        }
        self.shifts: dict[str, int] = {}
        self.bit_count = CHARGE_BITS
        for name in reversed(IDS):
            self.shifts[name] = self.bit_count
            self.bit_count += (self.extents[name] - 1).bit_length()

    @property
    def line_stride(self) -> int:
        """The difference in ``word >> CHARGE_BITS`` between consecutive time bins of a pad."""
        return 1 << (self.shifts["time"] - CHARGE_BITS)

    @property
    def cell_count(self) -> int:
        """The number of cells in the digits' bounding box, spare values included."""
        return prod(self.extents.values())

    def get_parameters(self) -> EncodingParameters:
        """Return the constants for ``encode_word``."""
        plane_shift, time_shift = self.shifts["row"], self.shifts["time"]
        shifts = {name: self.shifts[name] - plane_shift for name in IDS[:3]}
        plane_offset = -sum(self.ranges[name][0] << shift for name, shift in shifts.items())
        word_offset = -(self.ranges["time"][0] << time_shift)
        values = plane_offset, shifts["event"], shifts["sector"], word_offset, plane_shift, time_shift
        return EncodingParameters._make([*(np.uint64(value % 2**64) for value in values), WORD_MASK])

    def get_fields(self, dropped_bits: int = 0) -> BitFields:
        """Return the bit fields that decode a word whose bits from ``WORD_BITS`` up were ``dropped_bits``."""
        fields = []
        for name in IDS:
            shift, mask = self.shifts[name], 2 ** (self.extents[name] - 1).bit_length() - 1
            offset = self.ranges[name][0] + ((dropped_bits << WORD_BITS >> shift) & mask)
            fields.append(BitField(np.uint64(offset % 2**64), min(shift, WORD_BITS), mask & WORD_MASK))
        return BitFields(*fields)


@device_function
def _apply_gain(gains: Array, index: int, charge: Number) -> Number:
    return np.float32(charge) * gains[index]


@device_function
def _skip_gain(gains: Number, index: int, charge: Number) -> Number:
    return charge


_calibrate_charge = dispatch({np.ndarray: _apply_gain, np.generic: _skip_gain})


@device_function
def get_plane_index(i: int, digits: Digits, parameters: EncodingParameters) -> np.uint64:
    """Return the index of digit ``i``'s plane. Indices ascend with event, sector and row."""
    event = np.uint64(at(digits.event, i)) << parameters.event_shift
    sector = np.uint64(digits.sector[i]) << parameters.sector_shift
    return parameters.plane_offset + event + sector + np.uint64(digits.row[i])


@device_function
def _get_line_word(i: int, digits: Digits, parameters: EncodingParameters) -> Number:
    plane = get_plane_index(i, digits, parameters) << parameters.plane_shift
    time = np.uint64(digits.time[i]) << parameters.time_shift
    return np.int64(parameters.word_offset + plane + time) & parameters.line_mask


@device_function
def get_layout_row(i: int, digits: Digits, layout: Layout) -> Number:
    """Return the index of digit ``i``'s pad row in the arrays of ``layout``, which must have that row."""
    return np.int64(digits.sector[i]) * layout.rows + np.int64(digits.row[i])


@device_function
def has_valid_pad(i: int, digits: Digits, pad_count: Number) -> Number:
    """Return whether the pad of digit ``i`` exists in a row of ``pad_count`` pads."""
    return np.uint64(digits.pad[i]) < np.uint64(np.uint32(pad_count))


@device_function
def has_valid_charge(i: int, digits: Digits) -> Number:
    """Return whether the charge of digit ``i`` is from 0 to below ``MAX_ADC``."""
    return (digits.charge[i] >= 0) & (np.float64(digits.charge[i]) < MAX_ADC)


@device_function
def encode_word(i: int, digits: Digits, layout: Layout, parameters: EncodingParameters) -> Number:
    """Step 1: return the word of the valid digit ``i``, with its charge in sixteenths of an ADC count."""
    pad = np.int64(digits.pad[i])
    gain_index = layout.first_gain[get_layout_row(i, digits, layout)] + pad
    # The product is exact. A narrow charge stays a float32, of which a vector register holds twice as many.
    sixteenths = np.float32(16) * _calibrate_charge(layout.gains, gain_index, digits.charge[i])
    quantised = np.int32(sixteenths) if sixteenths < np.float32(CHARGE_MASK) else np.int32(CHARGE_MASK)
    return _get_line_word(i, digits, parameters) + np.int64(np.int32((pad << CHARGE_BITS) + quantised))


@device_function
def encode_or_flag(
    i: int, digits: Digits, layout: Layout, parameters: EncodingParameters, invalid: Array
) -> Number:
    """Return ``encode_word``. For an invalid digit, set ``invalid[0]`` and return its line's first word."""
    if has_valid_pad(i, digits, layout.pads[get_layout_row(i, digits, layout)]) & has_valid_charge(i, digits):
        return encode_word(i, digits, layout, parameters)
    invalid[0] = True
    return _get_line_word(i, digits, parameters)


@kernel
def encode_digit(
    i: int, digits: Digits, layout: Layout, parameters: EncodingParameters, words: Array, invalid: Array
) -> None:
    """Step 1: write the word of digit ``i`` to ``words[i]``."""
    words[i] = encode_or_flag(i, digits, layout, parameters, invalid)


@device_function
def extract_field(field: BitField, word: Number) -> Number:
    """Return the value of ``field`` in ``word``, without the field's offset."""
    return (word >> field.shift) & field.mask


@kernel
def decode_word(i: int, words: Array, fields: BitFields, ids: Ids) -> None:
    """Extract the bit fields of ``words[i]`` into row ``i`` of ``ids``."""
    word = words[i]
    ids.event[i] = np.uint64(extract_field(fields.event, word)) + fields.event.offset
    ids.sector[i] = np.uint64(extract_field(fields.sector, word)) + fields.sector.offset
    ids.row[i] = np.uint64(extract_field(fields.row, word)) + fields.row.offset
    ids.time[i] = np.uint64(extract_field(fields.time, word)) + fields.time.offset
    ids.pad[i] = np.uint64(extract_field(fields.pad, word)) + fields.pad.offset


def decode_words(fields: BitFields, target: Target, words: Array, ids: Ids) -> None:
    """Write the ids of each of ``words`` to ``ids``, whose arrays may have any integer types."""
    unsigned = Ids(*(column.view(f"u{column.itemsize}") for column in ids))  # One kernel for both signs.
    target.launch(decode_word, len(words), words, fields, unsigned)
