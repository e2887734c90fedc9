"""Validates the digits, encodes them as words and sorts the words.

| Target | Digits | Algorithm |
|---|---|---|
| CPU | Usual | A counting sort by plane |
| GPU | At most ``MAX_CELLS_PER_DIGIT`` cells of the bounding box a digit | A bitmap sort (``cell_index``) |
| GPU | Sparser | The array library's radix sort |
| Both | Ids that do not fit in a word | A sort by columns, after which the lines are renumbered |
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import (
    Array,
    Column,
    Number,
    at,
    atomic_add,
    cpu_kernel,
    device_function,
    kernel,
)
from hitmill.kernels.primitives.inlining import prevent_inlining
from hitmill.kernels.primitives.prefetch import prefetch
from hitmill.kernels.primitives.sort import gather, sort_indices
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.kernels.tpc.cell_index import MAX_CELLS_PER_DIGIT, CellIndex, build_hash_index, sort_with_bitmap
from hitmill.kernels.tpc.digit_encoding import (
    IDS,
    MIN_LINE_GAP,
    NO_EVENT,
    WORD_BITS,
    Digits,
    EncodingParameters,
    Ids,
    InvalidDigitsError,
    Layout,
    WordEncoding,
    decode_words,
    encode_digit,
    encode_word,
    get_layout_row,
    get_plane_index,
    has_valid_charge,
    has_valid_pad,
)

MAX_DIGITS = 2**31 // MIN_LINE_GAP - 1
"""Up to this many digits, the line indices of ``_sort_by_columns`` fit in 32 bits."""
SCATTER_ROWS = 256
"""The digits that one work item of ``scatter_to_buckets`` takes."""
TILES_PER_CHUNK = 8
"""A chunk's length over ``target.tile_rows``. Strips fit the cache anyway, and a chunk costs Python time."""
MIN_TILE_DIGITS = 4096
"""The mean tile length below which the Python time for each tile exceeds the cost of a sort by columns."""
MIN_DIGITS_FOR_SCALAR_EVENT = 2**16
"""From here on, not reading a constant ``event`` column, which saves 3%, is worth a second compilation."""

Decoder = Callable[[Target, Array, Ids], None]
"""``decode(target, words, ids)`` writes the ids of some of a tile's words to ``ids``."""


class Tile(NamedTuple):
    """The words of some whole planes. On a CPU they may still be out of order within the tile."""

    words: Array
    decode: Decoder
    cell_index: CellIndex | None = None
    """Set on a GPU."""


def sort_digits(
    target: Target, digits: Digits, layout: Layout, last_time: int, invalid: Array
) -> tuple[list[Tile], WordEncoding]:
    """Encode and sort digits. Reading their ranges synchronises the device.

    Args:
        target: The target that holds ``digits`` and ``layout``.
        digits: The digits, in any order.
        layout: The pad layout.
        last_time: The maximum valid time bin.
        invalid: Output. Element 0 is set if a pad or a charge is out of range, and on a GPU also if two
            digits share a cell.

    Returns:
        The tiles in output order (one on a GPU), and the encoding of their words.

    Raises:
        InvalidDigitsError: A sector, row or time is out of range.
    """
    digit_count, chunks = len(digits.pad), _split_into_chunks(target, digits)
    if not digit_count:
        return [], WordEncoding(dict.fromkeys(IDS, (0, 0)))
    ranges = _compute_ranges(target, chunks) | {"pad": (0, layout.max_pads - 1)}
    for name, maximum in ("sector", layout.sectors - 1), ("row", layout.rows - 1), ("time", last_time):
        if ranges[name][0] < 0 or ranges[name][1] > maximum:
            raise InvalidDigitsError
    encoding = WordEncoding(ranges)
    excess_bits = encoding.bit_count - WORD_BITS
    if not target.on_gpu and (excess_bits <= 0 or MIN_TILE_DIGITS << excess_bits <= len(chunks[0].pad)):
        return _sort_by_plane(target, chunks, layout, encoding, invalid), encoding

    decode: Decoder = partial(decode_words, encoding.get_fields())
    if excess_bits > 0:
        words, decode = _sort_by_columns(target, digits, layout, encoding, invalid)
    elif encoding.cell_count <= MAX_CELLS_PER_DIGIT * digit_count:
        words, bitmap = sort_with_bitmap(target, digits, layout, encoding, invalid)
        return [Tile(words, decode, bitmap)], encoding
    else:
        words = _encode_digits(target, digits, layout, encoding.get_parameters(), invalid)
        target.sort(words.view(np.uint64))
    index = build_hash_index(target, words, encoding.line_stride, invalid) if target.on_gpu else None
    return [Tile(words, decode, index)], encoding


def _split_into_chunks(target: Target, digits: Digits) -> list[Digits]:
    """Split into the same number of chunks for each thread, unless they would be shorter than a tile."""
    digit_count = len(digits.pad)
    if target.on_gpu or digit_count < 2 * target.tile_rows:
        return [digits]
    chunks_per_thread = -(-digit_count // (TILES_PER_CHUNK * target.tile_rows * target.threads))
    chunk_count = min(chunks_per_thread * target.threads, digit_count // target.tile_rows)
    return [
        Digits(*(column if np.isscalar(column) else column[start:end] for column in digits))
        for start, end in pairwise(digit_count * k // chunk_count for k in range(chunk_count + 1))
    ]


def _compute_ranges(target: Target, chunks: list[Digits]) -> dict[str, tuple[int, int]]:
    names = [name for name in IDS[:-1] if not np.isscalar(getattr(chunks[0], name))]
    by_chunk = target.map(lambda chunk: target.compute_min_max([getattr(chunk, n) for n in names]), chunks)
    ranges = {"event": (0, 0)}
    for name, chunk_ranges in zip(names, zip(*by_chunk, strict=True), strict=True):
        ranges[name] = min(chunk_ranges)[0], max(maximum for _, maximum in chunk_ranges)
    return ranges


def _encode_digits(
    target: Target, digits: Digits, layout: Layout, parameters: EncodingParameters, invalid: Array
) -> Array:
    words = target.empty(len(digits.pad), np.int64)
    target.launch(encode_digit, len(words), digits, layout, parameters, words, invalid)
    return words


class Buckets(NamedTuple):
    """One chunk's state in the counting sort. A digit's bucket is ``plane_index >> shift``."""

    shift: int
    next_indices: Array
    """For each bucket, the output index of the chunk's next digit."""
    pending_words: Array
    pending_indices: Array


@device_function
def _get_bucket(i: int, digits: Digits, parameters: EncodingParameters, buckets: Buckets) -> Number:
    return get_plane_index(i, digits, parameters) >> np.uint64(buckets.shift)


@cpu_kernel
def count_buckets(
    item: int, digit_count: int, digits: Digits, parameters: EncodingParameters, buckets: Buckets
) -> None:
    """Counting sort, histogram pass: count ``SCATTER_ROWS`` digits in ``buckets.next_indices``."""
    start = item * SCATTER_ROWS
    row_count = min(SCATTER_ROWS, digit_count - start)
    for i in range(row_count):
        buckets.pending_indices[i] = _get_bucket(start + i, digits, parameters, buckets)
    half = row_count // 2
    for i in range(half):  # Neighbours often share a bucket, so two distant digits are counted at once.
        buckets.next_indices[buckets.pending_indices[i]] += 1
        buckets.next_indices[buckets.pending_indices[half + i]] += 1
    buckets.next_indices[buckets.pending_indices[row_count - 1]] += row_count & 1


@device_function
def _has_valid_pads(start: int, row_count: int, digits: Digits, layout: Layout, pad_counts: Array) -> Number:
    prevent_inlining()
    for i in range(row_count):
        pad_counts[i] = get_layout_row(start + i, digits, layout)
    for i in range(row_count):
        pad_counts[i] = layout.pads[pad_counts[i]]
    valid_count = np.int32(0)
    for i in range(row_count):
        valid_count = np.int32(valid_count + has_valid_pad(start + i, digits, pad_counts[i]))
    return valid_count == row_count


@device_function
def _move_pending_words(
    row_count: int, buckets: Buckets, words: Array, digits: Digits, next_start: int
) -> None:
    """The loops are separate, so that no increment waits for the store of a word."""
    prevent_inlining()
    for i in range(row_count):
        index = atomic_add(buckets.next_indices, buckets.pending_indices[i], 1)
        buckets.pending_indices[i] = index
        prefetch(words, index)
    for i in range(next_start, next_start + SCATTER_ROWS, 16):  # A cache line has 16 values of 32 bits.
        prefetch(digits.time, i)
        prefetch(digits.charge, i)
    for i in range(row_count):
        words[buckets.pending_indices[i]] = buckets.pending_words[i]


@cpu_kernel
def scatter_to_buckets(
    item: int,
    digit_count: int,
    digits: Digits,
    layout: Layout,
    parameters: EncodingParameters,
    buckets: Buckets,
    words: Array,
    invalid: Array,
) -> None:
    """Counting sort, scatter pass: encode ``SCATTER_ROWS`` digits and move their words to their buckets."""
    start = item * SCATTER_ROWS
    row_count, valid_count = min(SCATTER_ROWS, digit_count - start), 0
    if _has_valid_pads(start, row_count, digits, layout, buckets.pending_indices):
        for i in range(row_count):
            is_valid, word = (
                has_valid_charge(start + i, digits),
                encode_word(start + i, digits, layout, parameters),
            )
            bucket = _get_bucket(start + i, digits, parameters, buckets)
            buckets.pending_indices[i], buckets.pending_words[i] = bucket, word
            valid_count += is_valid
    if valid_count == row_count:
        _move_pending_words(row_count, buckets, words, digits, start + SCATTER_ROWS)
    else:
        invalid[0] = True


def _sort_by_plane(
    target: Target, chunks: list[Digits], layout: Layout, encoding: WordEncoding, invalid: Array
) -> list[Tile]:
    """Run a stable counting sort by plane, which fully sorts digits that are in readout order.

    Where planes outnumber a chunk's digits, several planes share a bucket. If the encoding is wider than a
    word, a new tile starts wherever the dropped bits change, and the tile's decoder restores them.
    """
    plane_bits = encoding.bit_count - encoding.shifts["row"]
    shift = max(0, plane_bits - max(8, len(chunks[0].pad).bit_length() - 1))
    parameters, (min_event, max_event) = encoding.get_parameters(), encoding.ranges["event"]
    if min_event == max_event and len(chunks[0].pad) >= MIN_DIGITS_FOR_SCALAR_EVENT:
        chunks = [chunk._replace(event=NO_EVENT) for chunk in chunks]
        parameters = WordEncoding(encoding.ranges | {"event": (0, 0)}).get_parameters()
    counts = np.zeros((len(chunks), 1 << (plane_bits - shift)), INDEX)

    def create_buckets(next_indices: Array) -> Buckets:
        return Buckets(shift, next_indices, np.empty(SCATTER_ROWS, np.int64), np.empty(SCATTER_ROWS, INDEX))

    def count_chunk(k: int) -> None:
        digit_count = len(chunks[k].pad)
        arguments = digit_count, chunks[k], parameters, create_buckets(counts[k])
        target.launch(count_buckets, -(-digit_count // SCATTER_ROWS), *arguments)

    def scatter_chunk(k: int) -> None:
        digit_count = len(chunks[k].pad)
        arguments = digit_count, chunks[k], layout, parameters, create_buckets(starts[k]), words, invalid
        target.launch(scatter_to_buckets, -(-digit_count // SCATTER_ROWS), *arguments)

    target.map(count_chunk, range(len(chunks)))
    bucket_sizes = counts.sum(axis=0, dtype=INDEX)
    bucket_ends = bucket_sizes.cumsum(dtype=INDEX)
    starts = list(accumulate(counts[:-1], initial=bucket_ends - bucket_sizes))
    words = target.empty(int(bucket_ends[-1]), np.int64)
    target.map(scatter_chunk, range(len(chunks)))

    # Entry k is the end of the words whose dropped bits are k.
    group_ends = bucket_ends.reshape(1 << max(0, encoding.bit_count - WORD_BITS), -1)[:, -1].tolist()
    tile_ends = {0, *group_ends}
    if len(chunks) > 1:
        even_ends = np.linspace(0, len(words), min(target.threads, 2) * len(chunks) + 1)[1:]
        tile_ends.update(bucket_ends[bucket_ends.searchsorted(even_ends)].tolist())
    return [
        Tile(words[start:end], partial(decode_words, encoding.get_fields(bisect_left(group_ends, end))))
        for start, end in pairwise(sorted(tile_ends))
    ]


@kernel
def get_line_gap(i: int, event: Column, sector: Array, row: Array, time: Array, last: int) -> np.int64:
    """Coordinate compression: return the gap from sorted digit ``i`` to the next, up to ``MIN_LINE_GAP``."""
    if i < last and at(event, i) == at(event, i + 1) and sector[i] == sector[i + 1] and row[i] == row[i + 1]:
        return min(np.int64(time[i + 1]) - np.int64(time[i]), np.int64(MIN_LINE_GAP))
    return np.int64(MIN_LINE_GAP)


@kernel
def add_line_index(i: int, line_indices: Array, shift: int, words: Array) -> None:
    """Coordinate compression: put the compressed line index above the pad in ``words[i]``."""
    words[i] += np.int64(line_indices[i]) << shift


def _sort_by_columns(
    target: Target, digits: Digits, layout: Layout, encoding: WordEncoding, invalid: Array
) -> tuple[Array, Decoder]:
    """Sort by the id columns, then replace each digit's plane and time with a compressed line index."""
    digit_count = len(digits.pad)
    ranges = [encoding.ranges[name] for name in IDS if not np.isscalar(getattr(digits, name))]
    permutation = sort_indices(target, digit_count, list(digits[: len(IDS)]), ranges)
    pad_and_charge = encoding.get_parameters()._replace(line_mask=0)
    words = gather(target, _encode_digits(target, digits, layout, pad_and_charge, invalid), permutation)
    line_ids = (gather(target, column, permutation) for column in digits[: len(IDS) - 1])
    line_indices = target.scan(get_line_gap, digit_count, *line_ids, digit_count - 1)
    target.launch(add_line_index, digit_count, line_indices, encoding.shifts["time"], words)

    def decode(target: Target, selected_words: Array, ids: Ids) -> None:
        rows = gather(target, permutation, words.searchsorted(selected_words))
        for column, output in zip(digits, ids, strict=False):
            output[:] = gather(target, column, rows)

    return words, decode
