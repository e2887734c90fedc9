"""The data-parallel passes over a batch of words: find the segments, and decode the pixels in them.

Between the two, ``records.resolve_records`` reads the first word of each segment on the host. A CPU loops
over segments with vector instructions. A GPU takes one word per work item; a prefix sum gives its segment.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from hitmill.kernels.language import Array, Number, cpu_kernel, device_function, kernel
from hitmill.kernels.targets.base import Target
from hitmill.kernels.timepix3.words import (
    compute_time_ns,
    get_pixel_fields,
    starts_segment,
)

# The fields of a record: the index and the value of a segment's first word.
RECORD_INDEX, RECORD_WORD, RECORD_SIZE = range(3)
# The fields of a resolved segment. The offset is a word's index less its hit's row, or NO_HITS.
SEGMENT_OFFSET, SEGMENT_CHIP, SEGMENT_SLOT, SEGMENT_SIZE = range(4)
NO_HITS = -1
# The fields of a chip's placement: x = X_START + X_STEP * column, and y likewise from the row.
X_START, X_STEP, Y_START, Y_STEP, PLACEMENT_SIZE = range(5)

VECTOR_WORDS = 32


class HitColumns(NamedTuple):
    """Decoded hits, with the types in ``HIT_DTYPES``."""

    chip: Array
    x: Array
    y: Array
    time_over_threshold: Array
    time_ns: Array


HIT_DTYPES = (np.uint8, np.uint16, np.uint16, np.uint16, np.float64)


class SegmentedWords(NamedTuple):
    """A batch of words, divided into segments."""

    words: Array
    records: NDArray[np.int64]
    """On the host: ``RECORD_SIZE`` values for each segment."""
    segment_scan: Array
    """On a GPU: the number of segments that start before each word, and the total. None on a CPU."""


def find_segments(target: Target, words: Array) -> SegmentedWords:
    """Divide ``words``, a non-empty int64 array on ``target``, into segments. Synchronises the device."""
    word_count, halves = len(words), words.view(np.uint32)
    if not target.on_gpu:
        records = target.empty(RECORD_SIZE * word_count + 1, np.int64)
        target.launch(collect_segment_records, 1, word_count, words, halves, records)
        return SegmentedWords(words, records[: RECORD_SIZE * records[-1]], None)
    scan = target.scan(is_segment_start, word_count, halves)
    records = target.empty(RECORD_SIZE * target.read_scalars(scan[-1:])[0], np.int64)
    target.launch(write_segment_record, word_count, words, scan, records)
    return SegmentedWords(words, target.download(records), scan)


def decode_hits(
    target: Target,
    batch: SegmentedWords,
    segments: NDArray[np.int32],
    placements: NDArray[np.int32],
    hits: HitColumns,
) -> None:
    """Decode the pixel words of ``batch``. Synchronises the device, so any stream can read ``hits``.

    Args:
        segments: On the host: ``SEGMENT_SIZE`` values for each record of ``batch``.
        placements: On the host: ``PLACEMENT_SIZE`` int32 values for each chip number.
        hits: Output, on ``target``. Requires a row for each hit.
    """
    word_count, halves = len(batch.words), batch.words.view(np.uint32)
    if target.on_gpu:
        tables = target.upload(segments), target.upload(placements)
        target.launch(decode_pixel_word, word_count, halves, batch.segment_scan, *tables, hits)
        target.synchronize()
    else:
        count = len(batch.records) // RECORD_SIZE
        target.launch(
            decode_segment, count, count, word_count, halves, batch.records, segments, placements, hits
        )


@device_function
def _write_record(records: Array, segment: Number, index: int, word: int) -> None:
    records[RECORD_SIZE * segment + RECORD_INDEX] = index
    records[RECORD_SIZE * segment + RECORD_WORD] = word


@kernel
def is_segment_start(i: int, halves: Array) -> Number:
    """Flag the first word of each segment."""
    return i == 0 or starts_segment(halves, i)


@kernel
def write_segment_record(i: int, words: Array, segment_scan: Array, records: Array) -> None:
    """Stream compaction of the words that start a segment."""
    if segment_scan[i + 1] != segment_scan[i]:
        _write_record(records, np.int64(segment_scan[i]), i, words[i])


@cpu_kernel
def collect_segment_records(_: int, word_count: int, words: Array, halves: Array, records: Array) -> None:
    """Serial stream compaction by bit masks of 32 flags. The last element of ``records`` gets the count."""
    _write_record(records, 0, 0, words[0])
    count = start = 1
    while start < word_count:
        flags = np.uint32(0)
        if start + VECTOR_WORDS <= word_count:  # A constant trip count compiles to vector instructions.
            for i in range(VECTOR_WORDS):
                flags = np.uint32(flags | (np.uint32(starts_segment(halves, start + i)) << i))
        else:
            for i in range(word_count - start):
                flags = np.uint32(flags | (np.uint32(starts_segment(halves, start + i)) << i))
        remaining = np.int64(flags)
        while remaining:
            index = start + trailing_zeros(remaining)
            _write_record(records, count, index, words[index])
            count, remaining = count + 1, remaining & (remaining - 1)
        start += VECTOR_WORDS
    records[RECORD_SIZE * word_count] = count


@device_function
def _get_placement(placements: Array, chip: int) -> tuple[int, int, int, int]:
    first = PLACEMENT_SIZE * chip
    x_start, x_step = placements[first + X_START], placements[first + X_STEP]
    return x_start, x_step, placements[first + Y_START], placements[first + Y_STEP]


@device_function
def _to_sensor(coordinate: int, start: int, step: int) -> Number:
    return np.uint16(start + step * coordinate)


@kernel
def decode_pixel_word(
    i: int, halves: Array, segment_scan: Array, segments: Array, placements: Array, hits: HitColumns
) -> None:
    """Decode word ``i``, if it is a pixel, into its row of ``hits``."""
    first = SEGMENT_SIZE * (np.int64(segment_scan[i + 1]) - 1)
    if segments[first + SEGMENT_OFFSET] != NO_HITS:
        row, chip = i - segments[first + SEGMENT_OFFSET], segments[first + SEGMENT_CHIP]
        x_start, x_step, y_start, y_step = _get_placement(placements, chip)
        hits.chip[row] = np.uint8(chip)
        column, chip_row, time_over_threshold = get_pixel_fields(halves, i)
        hits.x[row] = _to_sensor(column, x_start, x_step)
        hits.y[row] = _to_sensor(chip_row, y_start, y_step)
        hits.time_over_threshold[row] = time_over_threshold
        hits.time_ns[row] = compute_time_ns(halves, i, segments[first + SEGMENT_SLOT])


@cpu_kernel
def decode_segment(
    segment: int,
    segment_count: int,
    word_count: int,
    halves: Array,
    records: Array,
    segments: Array,
    placements: Array,
    hits: HitColumns,
) -> None:
    """Decode one segment into its rows of ``hits``, in short loops that compile to vector instructions."""
    first = SEGMENT_SIZE * segment
    offset, chip = segments[first + SEGMENT_OFFSET], segments[first + SEGMENT_CHIP]
    if offset == NO_HITS:
        return
    start = records[RECORD_SIZE * segment + RECORD_INDEX]
    stop = records[RECORD_SIZE * (segment + 1) + RECORD_INDEX] if segment + 1 < segment_count else word_count
    x_start, x_step, y_start, y_step = _get_placement(placements, chip)
    slot, row = segments[first + SEGMENT_SLOT], start - offset
    for i in range(stop - start):
        hits.chip[row + i] = chip
    for i in range(stop - start):
        column, chip_row, time_over_threshold = get_pixel_fields(halves, start + i)
        hits.x[row + i] = _to_sensor(column, x_start, x_step)
        hits.y[row + i] = _to_sensor(chip_row, y_start, y_step)
        hits.time_over_threshold[row + i] = time_over_threshold
    for i in range(stop - start):
        hits.time_ns[row + i] = compute_time_ns(halves, start + i, slot)
