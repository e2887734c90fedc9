"""The GPU's neighbour index: from a cell to the digit that it holds, in constant time.

Cells are numbered along each line, and 64 consecutive cells form a *block*. For each block the index has a
bit mask of the occupied cells, and the rank of its first digit in the sorted words. A digit's rank is the
block's rank plus a population count: Jacobson's rank structure for a bit vector.

``BitmapIndex`` stores every block of the digits' bounding box. Building it also sorts the digits.
``HashIndex`` stores only the occupied blocks, for digits that fill little of that box.
"""

from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import (
    Array,
    Number,
    atomic_add,
    atomic_cas,
    device_function,
    dispatch,
    kernel,
    probe_index,
)
from hitmill.kernels.primitives.hash_table import MULTIPLIER, NONE, hash_integer
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.kernels.tpc.digit_encoding import (
    CHARGE_BITS,
    PAD_REACH,
    TIME_REACH,
    BitFields,
    Digits,
    EncodingParameters,
    Layout,
    WordEncoding,
    encode_or_flag,
    extract_field,
)

BLOCK_BITS = 6
BLOCK_CELLS = 1 << BLOCK_BITS
WINDOW_PADS = 2 * PAD_REACH + 1
LINE_MASK = 2**WINDOW_PADS - 1
MAX_CELLS_PER_DIGIT = 256
"""The limit for a ``BitmapIndex``, at which it takes 48 bytes a digit."""


class BoundingBox(NamedTuple):
    """Numbers the cells of a batch in row-major order, from ``first_cell``."""

    fields: BitFields
    sector_count: int
    row_count: int
    time_count: int
    first_cell: int


class BitmapIndex(NamedTuple):
    """``masks`` and ``ranks`` have one entry for each block of ``box``."""

    masks: Array
    ranks: Array
    line_stride: int
    box: BoundingBox


class HashIndex(NamedTuple):
    """A hash table with linear probing, from a block to the rank of its first digit."""

    masks: Array
    """At the rank of each block's first digit, the block's mask."""
    slots: Array
    """The rank of a block's first digit, or ``NONE``."""
    line_stride: int
    words: Array
    slot_mask: int
    multiplier: np.uint64


CellIndex = BitmapIndex | HashIndex


@device_function
def count_bits(mask: Number) -> Number:
    """Return the population count of a 64-bit mask. Compilers reduce this pattern to one instruction."""
    bits = np.uint64(mask)
    pairs = bits - ((bits >> np.uint64(1)) & np.uint64(0x5555555555555555))
    low_pairs = np.uint64(0x3333333333333333)
    nibbles = (pairs & low_pairs) + ((pairs >> np.uint64(2)) & low_pairs)
    octets = (nibbles + (nibbles >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return np.int64((octets * np.uint64(0x0101010101010101)) >> np.uint64(56))


@device_function
def _get_cell_bit(cell: Number) -> Number:
    return np.uint64(1) << np.uint64(cell & (BLOCK_CELLS - 1))


@device_function
def _get_box_cell(box: BoundingBox, line_stride: int, word: Number) -> Number:
    sector = extract_field(box.fields.event, word) * box.sector_count + extract_field(box.fields.sector, word)
    plane = sector * box.row_count + extract_field(box.fields.row, word)
    line = plane * box.time_count + extract_field(box.fields.time, word)
    return box.first_cell + line * line_stride + extract_field(box.fields.pad, word)


@device_function
def _get_bitmap_cell(index: BitmapIndex, word: Number) -> Number:
    return _get_box_cell(index.box, index.line_stride, word)


@device_function
def _get_hashed_cell(index: HashIndex, word: Number) -> Number:
    return word >> CHARGE_BITS


get_cell = dispatch({BitmapIndex: _get_bitmap_cell, HashIndex: _get_hashed_cell})
"""``get_cell(index, word)``: the number of the word's cell in ``index``."""


@device_function
def _find_bitmap_block(index: BitmapIndex, block: Number) -> tuple[Number, Number]:
    return probe_index(index.masks, block), np.int64(index.ranks[block])


@device_function
def _get_word_block(word: Number) -> Number:
    return word >> (CHARGE_BITS + BLOCK_BITS)


@device_function
def _hash_block(index: HashIndex, block: Number) -> Number:
    return hash_integer(block, index.multiplier) & index.slot_mask


@device_function
def _find_hashed_block(index: HashIndex, block: Number) -> tuple[Number, Number]:
    slot = _hash_block(index, block)
    rank = np.int64(probe_index(index.slots, slot))
    while rank != NONE and _get_word_block(index.words[rank]) != block:
        slot = (slot + 1) & index.slot_mask
        rank = np.int64(probe_index(index.slots, slot))
    return np.uint64(0) if rank == NONE else index.masks[rank], rank


_find_block = dispatch({BitmapIndex: _find_bitmap_block, HashIndex: _find_hashed_block})
"""``_find_block(index, block)``: the block's mask and rank. The rank of an empty block is unspecified."""


@device_function
def find_line(index: CellIndex, cell: Number, dt: int) -> tuple[Number, Number]:
    """Look up the ``WINDOW_PADS`` cells that are centred on ``cell``'s pad, ``dt`` time bins later.

    Returns:
        The rank of the first digit in those cells, and a bit for each cell that has a digit.
    """
    start = cell + dt * index.line_stride - PAD_REACH
    offset = start & (BLOCK_CELLS - 1)
    mask, rank = _find_block(index, start >> BLOCK_BITS)
    occupied = np.int64(mask >> np.uint64(offset)) & LINE_MASK
    rank += count_bits(mask & (_get_cell_bit(start) - np.uint64(1)))
    if offset > BLOCK_CELLS - WINDOW_PADS:
        next_mask, next_rank = _find_block(index, (start >> BLOCK_BITS) + 1)
        rank = rank if occupied else next_rank
        occupied |= np.int64(next_mask << np.uint64(BLOCK_CELLS - offset)) & LINE_MASK
    return rank, occupied


@kernel
def mark_digit_cell(
    i: int,
    digits: Digits,
    layout: Layout,
    parameters: EncodingParameters,
    index: BitmapIndex,
    words: Array,
    invalid: Array,
) -> None:
    """Bitmap sort, first pass: encode digit ``i`` and set its cell's bit."""
    word = encode_or_flag(i, digits, layout, parameters, invalid)
    words[i] = word
    cell = get_cell(index, word)
    atomic_add(index.masks, cell >> BLOCK_BITS, _get_cell_bit(cell))


@kernel
def count_block_digits(block: int, masks: Array) -> Number:
    """Bitmap sort, the input of the prefix sum: the population count of a block."""
    return count_bits(masks[block])


@kernel
def scatter_word_by_rank(
    i: int,
    words: Array,
    digit_count: int,
    index: BitmapIndex,
    block_count: int,
    sorted_words: Array,
    invalid: Array,
) -> None:
    """Bitmap sort, second pass: move ``words[i]`` to the rank of its cell."""
    word = words[i]
    cell = get_cell(index, word)
    mask, rank = _find_block(index, cell >> BLOCK_BITS)
    if index.ranks[block_count] != digit_count:
        # Two digits added the same bit. Later kernels still need a valid word at every index.
        invalid[0] = True
        sorted_words[i] = word
    else:
        sorted_words[rank + count_bits(mask & (_get_cell_bit(cell) - np.uint64(1)))] = word


def sort_with_bitmap(
    target: Target, digits: Digits, layout: Layout, encoding: WordEncoding, invalid: Array
) -> tuple[Array, BitmapIndex]:
    """Encode and sort digits in two passes, by the rank of each cell in a bitmap of the bounding box.

    Args:
        target: A GPU target. Nothing here synchronises it.
        digits: The digits, in any order.
        layout: The pad layout, which must contain each digit's sector and row.
        encoding: The encoding for ``digits``. It must fit in ``WORD_BITS``.
        invalid: Output. Element 0 is set if a digit is out of range or two digits share a cell.

    Returns:
        The ascending words, and their index.
    """
    digit_count, extents = len(digits.pad), encoding.extents
    margin = TIME_REACH * extents["pad"] + PAD_REACH
    box = BoundingBox(encoding.get_fields(), extents["sector"], extents["row"], extents["time"], margin)
    masks = target.zeros((margin + encoding.cell_count) // BLOCK_CELLS + 2, np.uint64)
    words, sorted_words = target.empty(digit_count, np.int64), target.empty(digit_count, np.int64)
    index = BitmapIndex(masks, target.empty(0, INDEX), extents["pad"], box)
    target.launch(
        mark_digit_cell, digit_count, digits, layout, encoding.get_parameters(), index, words, invalid
    )
    index = index._replace(ranks=target.scan(count_block_digits, len(masks), masks))
    target.launch(
        scatter_word_by_rank, digit_count, words, digit_count, index, len(masks), sorted_words, invalid
    )
    return sorted_words, index


@kernel
def insert_block(i: int, index: HashIndex, digit_count: int, invalid: Array) -> None:
    """If digit ``i`` is the first of its block, compute the block's mask and insert it by linear probing."""
    block = _get_word_block(index.words[i])
    if i > 0 and _get_word_block(index.words[i - 1]) == block:
        if index.words[i - 1] >> CHARGE_BITS == index.words[i] >> CHARGE_BITS:
            invalid[0] = True
        return
    mask = np.uint64(0)
    for digit in range(i, min(i + BLOCK_CELLS, digit_count)):
        if _get_word_block(index.words[digit]) != block:
            break
        mask |= _get_cell_bit(index.words[digit] >> CHARGE_BITS)
    index.masks[i] = mask
    slot = _hash_block(index, block)
    while atomic_cas(index.slots, slot, NONE, i) != NONE:
        slot = (slot + 1) & index.slot_mask


def build_hash_index(target: Target, words: Array, line_stride: int, invalid: Array) -> HashIndex:
    """Index ascending ``words``. Sets ``invalid[0]`` if two of them share a cell."""
    slot_count = 1 << (3 * len(words) // 2).bit_length()
    masks, slots = target.empty(len(words), np.uint64), target.full(slot_count, NONE, INDEX)
    index = HashIndex(masks, slots, line_stride, words, slot_count - 1, MULTIPLIER)
    target.launch(insert_block, len(words), index, len(words), invalid)
    return index
