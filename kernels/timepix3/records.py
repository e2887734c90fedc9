"""The serial pass over a batch: one step for the first word of each segment. Runs on the host.

It follows the chunk headers, feeds the clock, collects the TDC edges, and gives each segment of pixels its
chip, its time slot and its output row.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hitmill.kernels.language import Array, cpu_kernel, device_function
from hitmill.kernels.timepix3.clock import (
    CHIP_TOLERANCE,
    CLOCK_STATE_SIZE,
    HIT_COUNT,
    STALE_CLOCKS,
    UNSET,
    ZERO_FIELDS,
    Clock,
    accept_global_time,
    add_unconfirmed,
    advance_clock,
    is_stale,
)
from hitmill.kernels.timepix3.stages import (
    NO_HITS,
    RECORD_INDEX,
    RECORD_SIZE,
    RECORD_WORD,
    SEGMENT_CHIP,
    SEGMENT_OFFSET,
    SEGMENT_SIZE,
    SEGMENT_SLOT,
)
from hitmill.kernels.timepix3.words import (
    CHIP_COUNT,
    FRAME_PIXEL,
    GLOBAL_HIGH,
    GLOBAL_LOW,
    GLOBAL_PERIOD,
    HEARTBEAT,
    HEARTBEAT_PERIOD,
    PIXEL,
    PIXEL_PERIOD,
    SLOT_BITS,
    TDC,
    TDC1_FALLING,
    TDC1_RISING,
    TDC_COUNT_NS,
    TDC_FINE_STEPS,
    TDC_PERIOD,
    get_slot_start,
    get_word_subtype,
    get_word_type,
    has_header_magic,
)

# The fields of the state that follow the clock's.
(
    STATUS,
    NEXT_HEADER,  # The position of the next chunk header; NO_HEADERS in a file without any.
    CHUNK_POSITION,  # The header of the current chunk; in a file without any, the word of a bad STATUS.
    CHIP,
    CHIP_LIMIT,  # One more than the highest chip number so far.
    EDGE_COUNT,
    INVALID_EDGE_COUNT,
    EARLIEST_HIT,  # The start of the earliest time slot with a hit, if that is negative.
    LATEST_HIT,
    LAST_EDGE,  # The last valid TDC word.
    FIRST_CHIP_FLAG,  # For each chip: 1 if a header has named it.
) = range(CLOCK_STATE_SIZE, CLOCK_STATE_SIZE + 11)
FIRST_GLOBAL_LOW = FIRST_CHIP_FLAG + CHIP_COUNT  # For each chip: the low half of a pending global time.
STATE_SIZE = FIRST_GLOBAL_LOW + CHIP_COUNT
NO_HEADERS = 2**62
TRIGGER_MARGIN = 8
"""This close to its roll-over, a low trigger number is no sign of a reset."""

# Values of STATUS.
OK, MISSING_HEADER, TRUNCATED, FRAME_BASED, UNKNOWN_WORD = range(5)


class Edges(NamedTuple):
    """TDC edges in file order."""

    subtypes: Array
    """The top 8 bits of each edge's word, as uint8."""
    times_ns: Array


class BatchBounds(NamedTuple):
    """Positions in the run, in words."""

    start: int
    stop: int
    file_stop: int
    """A chunk that extends past this position is truncated."""


def create_state() -> NDArray[np.int64]:
    """Return the state before the first word of a run. It is all that one batch passes to the next."""
    state = np.full(STATE_SIZE, UNSET, np.int64)
    state[ZERO_FIELDS] = state[CLOCK_STATE_SIZE:FIRST_GLOBAL_LOW] = 0
    state[CHIP_LIMIT] = 1
    return state


@device_function
def _read_header(state: Array, position: int, word: int, file_stop: int) -> None:
    chip, byte_count = (word >> 32) & 0xFF, (word >> 48) & 0xFFFF
    state[CHUNK_POSITION] = state[NEXT_HEADER]
    if position != state[NEXT_HEADER] or not has_header_magic(word) or byte_count & 7:
        state[STATUS] = MISSING_HEADER
    elif position + (byte_count >> 3) >= file_stop:
        state[STATUS] = TRUNCATED
    else:
        state[NEXT_HEADER] = position + 1 + (byte_count >> 3)
        state[CHIP], state[CHIP_LIMIT] = chip, max(state[CHIP_LIMIT], chip + 1)
        state[FIRST_CHIP_FLAG + chip] = 1


@device_function
def _check_word_type(state: Array, position: int, word_type: int) -> None:
    if word_type == FRAME_PIXEL:
        state[STATUS] = FRAME_BASED
    # Without headers, only the word types tell Timepix3 data from any other bytes.
    if state[NEXT_HEADER] == NO_HEADERS:
        state[CHUNK_POSITION] = position
        if word_type != PIXEL and word_type != FRAME_PIXEL and word_type >> 2 != 1:
            state[STATUS] = UNKNOWN_WORD


@device_function
def _get_fine_step(word: int) -> int:
    return (word >> 5) & 0xF


@device_function
def _read_time(clock: Clock, position: int, word: int) -> tuple[int, int]:
    """Return a payload word's raw time and its clock's period. The period is 0 without a valid time."""
    state = clock.state
    word_type, subtype = get_word_type(word), get_word_subtype(word)
    if word_type == PIXEL:
        return get_slot_start(word), PIXEL_PERIOD
    if word_type == TDC or subtype == HEARTBEAT:
        period = TDC_PERIOD if word_type == TDC else HEARTBEAT_PERIOD
        value = (word >> 12) & (period - 1)
        if word == state[LAST_EDGE] or is_stale(clock.corrections, STALE_CLOCKS, position, value):
            return 0, 0  # A quad repeats each edge on every chip.
        if word_type == TDC and not 1 <= _get_fine_step(word) <= TDC_FINE_STEPS:
            state[INVALID_EDGE_COUNT] += 1
            return 0, 0
        return value, period
    chip = state[CHIP]
    if subtype == GLOBAL_LOW:
        state[FIRST_GLOBAL_LOW + chip] = (word >> 16) & 0xFFFFFFFF
    elif subtype == GLOBAL_HIGH and state[FIRST_GLOBAL_LOW + chip] != UNSET:
        value = ((word >> 16) & 0xFFFF) << 32 | state[FIRST_GLOBAL_LOW + chip]
        state[FIRST_GLOBAL_LOW + chip] = UNSET
        if accept_global_time(clock, position, chip, state[CHIP_LIMIT], value):
            return value, GLOBAL_PERIOD
    return 0, 0


@device_function
def _get_trigger_number(word: int) -> int:
    return (word >> 44) & 0xFFF


@device_function
def _is_first_input(word: int) -> bool:
    subtype: int = get_word_subtype(word)
    return subtype in (TDC1_RISING, TDC1_FALLING)


@device_function
def _is_next_trigger(word: int, last_edge: int) -> bool:
    """Return whether a TDC word continues the trigger count, which a reset restarts. Both edges count."""
    number = _get_trigger_number(word)
    return last_edge != 0 and number > 2 and 1 <= number - _get_trigger_number(last_edge) <= 2


@device_function
def _is_trigger_restart(word: int, last_edge: int) -> bool:
    """Return whether the time and the trigger count of one TDC input both start again, as after a reset."""
    is_same_input = _is_first_input(word) == _is_first_input(last_edge)
    fall = ((last_edge >> 12) & (TDC_PERIOD - 1)) - ((word >> 12) & (TDC_PERIOD - 1))
    time_falls = CHIP_TOLERANCE < fall < TDC_PERIOD - CHIP_TOLERANCE  # Neither disorder nor a roll-over.
    number, last_number = _get_trigger_number(word), _get_trigger_number(last_edge)
    return (
        is_same_input and time_falls and number <= 2 and TRIGGER_MARGIN < last_number < 0xFFF - TRIGGER_MARGIN
    )


@device_function
def _add_edge(state: Array, edges: Edges, word: int, time: int) -> None:
    counts = 8 * time + ((word >> 9) & 7)
    row = state[EDGE_COUNT]
    edges.subtypes[row] = get_word_subtype(word)
    edges.times_ns[row] = TDC_COUNT_NS * counts + TDC_COUNT_NS / TDC_FINE_STEPS * (_get_fine_step(word) - 1)
    state[EDGE_COUNT], state[LAST_EDGE] = row + 1, word


@cpu_kernel
def resolve_records(
    _: int, count: int, records: Array, bounds: BatchBounds, clock: Clock, segments: Array, edges: Edges
) -> None:
    """Run the decoder's state machine over ``count`` records, and write ``segments`` and ``edges``.

    Segments from the first bad ``STATUS`` on have no hits.
    """
    state = clock.state
    first_hit = state[HIT_COUNT]
    for i in range(count):
        first = SEGMENT_SIZE * i
        segments[first + SEGMENT_OFFSET] = NO_HITS
        if state[STATUS] != OK:
            continue
        index, word = records[RECORD_SIZE * i + RECORD_INDEX], records[RECORD_SIZE * i + RECORD_WORD]
        position, word_type = bounds.start + index, get_word_type(word)
        if position >= state[NEXT_HEADER]:
            _read_header(state, position, word, bounds.file_stop)
            continue
        _check_word_type(state, position, word_type)
        value, period = _read_time(clock, position, word)
        if not period:
            continue
        is_consecutive = word_type == TDC and _is_next_trigger(word, state[LAST_EDGE])
        time = advance_clock(clock, position, value, period, is_consecutive)
        if word_type == TDC:
            if state[HIT_COUNT] and _is_trigger_restart(word, state[LAST_EDGE]):
                add_unconfirmed(state, position, TDC_PERIOD)
            _add_edge(state, edges, word, time)
        elif word_type == PIXEL:
            segments[first + SEGMENT_OFFSET] = index - (state[HIT_COUNT] - first_hit)
            segments[first + SEGMENT_CHIP] = state[CHIP]
            segments[first + SEGMENT_SLOT] = min(time >> SLOT_BITS, 2**31 - 1)
            is_last = i + 1 == count
            stop = bounds.stop - bounds.start if is_last else records[RECORD_SIZE * (i + 1) + RECORD_INDEX]
            state[HIT_COUNT] += stop - index
            state[EARLIEST_HIT] = min(state[EARLIEST_HIT], time)
            state[LATEST_HIT] = max(state[LATEST_HIT], time)
    if state[STATUS] == OK and state[NEXT_HEADER] < bounds.stop:
        state[STATUS], state[CHUNK_POSITION] = MISSING_HEADER, state[NEXT_HEADER]
