"""The bit fields of the 64-bit words that a SPIDR board writes.

A ``word`` is an int64. The rules that run for every pixel take ``halves``, the uint32 view of a batch,
because a CPU's vector register holds twice as many of those.
"""

import numpy as np

from hitmill.kernels.language import Array, Number, device_function

HEADER_MAGIC = 0x33585054
"""The bytes ``TPX3``, in the low half of a chunk header."""
CHIP_COUNT = 256

# The top 4 bits of a payload word.
PIXEL, FRAME_PIXEL, TDC = 0xB, 0xA, 0x6
# The top 8 bits of a payload word.
GLOBAL_LOW, GLOBAL_HIGH, HEARTBEAT = 0x44, 0x45, 0x5C
TDC1_RISING, TDC1_FALLING, TDC2_RISING, TDC2_FALLING = 0x6F, 0x6A, 0x6E, 0x6B

COUNT_NS = 25.0
"""The unit of all clocks in this package."""
TICK_NS = COUNT_NS / 16
TDC_COUNT_NS = COUNT_NS / 8
TDC_FINE_STEPS = 12

# The counts after which each clock rolls over: 26.8 s, 107 s, 429 s and 81 days.
PIXEL_PERIOD, TDC_PERIOD, HEARTBEAT_PERIOD, GLOBAL_PERIOD = 2**30, 2**32, 2**34, 2**48

SLOT_BITS = 22
"""A time slot is 2**22 counts (0.1 s). The clock follows the slots of pixels, not their exact times."""


@device_function
def get_word_type(word: int) -> Number:
    """Return the top 4 bits of ``word``."""
    return (word >> 60) & 0xF


@device_function
def get_word_subtype(word: int) -> Number:
    """Return the top 8 bits of ``word``."""
    return (word >> 56) & 0xFF


@device_function
def has_header_magic(word: int) -> Number:
    """Return whether ``word`` ends like a chunk header. A pixel word can do so by chance."""
    return np.uint32(word & 0xFFFFFFFF) == np.uint32(HEADER_MAGIC)


@device_function
def starts_segment(halves: Array, i: int) -> Number:
    """Return whether word ``i``, which is not the first, starts a segment.

    A segment is a run of pixel words in one time slot, or any other single word. A possible header is always
    a segment of its own, so segments are found without knowing where the chunks start.
    """
    low, previous_low = halves[2 * i], halves[2 * i - 2]
    other_type = np.uint32((halves[2 * i + 1] ^ (PIXEL << 28)) | (halves[2 * i - 1] ^ (PIXEL << 28))) >> 28
    differs = np.uint32(other_type | ((low ^ previous_low) & 0xFF00)) != np.uint32(0)
    return differs | has_header_magic(low) | has_header_magic(previous_low)


@device_function
def get_slot_start(word: int) -> Number:
    """Return the start of a pixel's time slot in counts, modulo ``PIXEL_PERIOD``."""
    return ((word >> 8) & 0xFF) << SLOT_BITS


@device_function
def get_pixel_fields(halves: Array, i: int) -> tuple[Number, Number, Number]:
    """Return the column and the row of pixel word ``i`` on its chip, and its ToT in counts."""
    low, address = halves[2 * i], np.uint16((halves[2 * i + 1] >> 12) & 0xFFFF)
    column = np.uint16(((address >> 8) & 0xFE) | ((address >> 2) & 1))
    row = np.uint16(((address >> 1) & 0xFC) | (address & 3))
    return column, row, np.uint16((low >> 20) & 0x3FF)


@device_function
def compute_time_ns(halves: Array, i: int, slot: int) -> Number:
    """Return the time of pixel word ``i`` in ns, given the index of its time slot since the clock started."""
    low, high = halves[2 * i], halves[2 * i + 1]
    counts = np.int32(((low & 0xFF) << 14) | ((high & 0xFFF) << 2) | (low >> 30))
    ticks = np.int32(
        16 * counts - np.int32((low >> 16) & 0xF)
    )  # AVX2 converts int32 to float, but not int64.
    return TICK_NS * (np.float64(slot) * (16 << SLOT_BITS) + np.float64(ticks))
