"""Unwraps the four clocks of a Timepix3 run onto one time axis. Runs on the host, whatever the target.

Times are counts of 25 ns. A position is a word's index in the run. Each timed word takes the time nearest
to that of the word before it (the reference), but time never goes back by more than ``TOLERANCE``: a larger
step back is read as a pause, and is *unconfirmed* until a clock with a longer period agrees with it.

A word can also show that earlier words were misread: the first global time gives the period of all before it,
and a global time that falls shows that its predecessors were latched before a counter reset. Such a word
writes a *finding*. The caller adds findings to the ``Corrections`` and repeats the words that they affect.
"""

from typing import NamedTuple

from hitmill.kernels.language import Array, Number, device_function
from hitmill.kernels.timepix3.words import CHIP_COUNT, GLOBAL_PERIOD, PIXEL_PERIOD, SLOT_BITS

UNSET = -(2**62)
TOLERANCE = 2**26
"""1.68 s. Readout disorder reaches milliseconds, and one chip's global time can lag another's by a second."""
CHIP_TOLERANCE = 2**SLOT_BITS
"""The step back that is allowed between the global times of one chip."""

# The scalar fields of the state.
(
    REFERENCE,  # The time of the last timed word.
    ORIGIN_POSITION,  # The first timed word.
    ORIGIN_PERIOD,  # The longest period of any clock so far: the origin is known modulo this.
    GAP_POSITION,  # The word after the last step of more than TOLERANCE, which can hide whole periods.
    GAP_LENGTH,  # The length of that step.
    GAP_PERIOD,  # The length is known modulo this.
    GAP_HIT_COUNT,  # The hits before that step.
    UNCONFIRMED_COUNT,  # The steps back that no longer clock has confirmed as pauses.
    UNCONFIRMED_POSITION,  # The word after the first of them.
    UNCONFIRMED_REFERENCE,  # The time before the first of them.
    UNCONFIRMED_PERIOD,  # The longest period of their clocks.
    RESET_POSITION,  # The first global time that proves a counter reset after hits.
    HIT_COUNT,
    FINDING_COUNT,
    FIRST_CHIP_FIELD,
) = range(15)
# The fields of each chip, which follow the scalar fields.
(
    GLOBAL_TIME,  # The chip's last global time.
    GLOBAL_POSITION,  # Where that value first occurred.
    PREVIOUS_GLOBAL_TIME,
    FIRST_GLOBAL_POSITION,
    HITS_BEFORE_GLOBAL,  # The hits before its last global time; 0 while it has had only one.
    STALE_GLOBAL_TIME,  # The last value that was ignored.
    CHIP_FIELD_COUNT,
) = range(7)
CLOCK_STATE_SIZE = FIRST_CHIP_FIELD + CHIP_COUNT * CHIP_FIELD_COUNT
ZERO_FIELDS = [ORIGIN_PERIOD, UNCONFIRMED_COUNT, HIT_COUNT, FINDING_COUNT]
"""The fields that start at 0. All others start as ``UNSET``."""

# The fields of a finding. It was made at EVIDENCE, and affects the words from START on.
KIND, START, EVIDENCE, VALUE, FINDING_SIZE = range(5)
# Kinds of finding:
SHIFT = 0  # Add VALUE to the time at START.
STALE_GLOBAL = 1  # Ignore the global times of chip VALUE, from START to before EVIDENCE.
STALE_CLOCKS = 2  # Ignore TDC words and heartbeats above VALUE, from START to before EVIDENCE.


class Corrections(NamedTuple):
    """The findings of earlier passes."""

    shift_count: int
    shifts: Array
    """Pairs of a position and a shift, in order of position."""
    stale_count: int
    stale: Array
    """Findings of the kinds ``STALE_GLOBAL`` and ``STALE_CLOCKS``, the latest ``EVIDENCE`` first."""


class Clock(NamedTuple):
    """The arguments of every rule."""

    state: Array
    corrections: Corrections
    findings: Array
    """Output. A word writes at most two findings, and each chip one more."""


@device_function
def _add_finding(clock: Clock, kind: int, start: int, evidence: int, value: int) -> None:
    first = FINDING_SIZE * clock.state[FINDING_COUNT]
    clock.findings[first + KIND], clock.findings[first + START] = kind, start
    clock.findings[first + EVIDENCE], clock.findings[first + VALUE] = evidence, value
    clock.state[FINDING_COUNT] += 1


@device_function
def _add_shift(clock: Clock, start: int, evidence: int, shift: int) -> None:
    """Move the words from ``start`` on, and so the reference, by ``shift``."""
    if shift:
        _add_finding(clock, SHIFT, start, evidence, shift)
        clock.state[REFERENCE] += shift


@device_function
def _get_shift(corrections: Corrections, position: int) -> int:
    """Binary search for the shift at ``position``; 0 if there is none."""
    low, high = 0, corrections.shift_count
    while low < high:
        middle = (low + high) >> 1
        if corrections.shifts[2 * middle] < position:
            low = middle + 1
        else:
            high = middle
    is_found = low < corrections.shift_count and corrections.shifts[2 * low] == position
    return corrections.shifts[2 * low + 1] if is_found else 0


@device_function
def is_stale(corrections: Corrections, kind: int, position: int, value: int) -> bool:
    """Return whether a finding of ``kind`` covers the word at ``position``.

    Args:
        value: The chip for ``STALE_GLOBAL``, the word's raw time for ``STALE_CLOCKS``.
    """
    stale = corrections.stale
    for first in range(0, FINDING_SIZE * corrections.stale_count, FINDING_SIZE):
        if stale[first + EVIDENCE] <= position:
            break
        matches = value == stale[first + VALUE] if kind == STALE_GLOBAL else value > stale[first + VALUE]
        if matches and stale[first + KIND] == kind and stale[first + START] <= position:
            return True
    return False


@device_function
def _report_reset(state: Array, position: int) -> None:
    if state[RESET_POSITION] == UNSET:
        state[RESET_POSITION] = position


@device_function
def accept_global_time(clock: Clock, position: int, chip: int, chip_limit: int, value: int) -> bool:
    """Compare a global time with the last one of each chip below ``chip_limit``, and find the stale ones.

    Returns:
        False if ``value`` is stale or repeats the chip's last value, and so says nothing about the present.
    """
    state = clock.state
    fields = FIRST_CHIP_FIELD + CHIP_FIELD_COUNT * chip
    if is_stale(clock.corrections, STALE_GLOBAL, position, chip):
        state[fields + STALE_GLOBAL_TIME] = value
    if value == state[fields + GLOBAL_TIME] or value == state[fields + STALE_GLOBAL_TIME]:
        return False
    for other_chip in range(chip_limit):
        other = FIRST_CHIP_FIELD + CHIP_FIELD_COUNT * other_chip
        limit = value + (CHIP_TOLERANCE if other_chip == chip else TOLERANCE)
        if state[other + GLOBAL_TIME] <= limit:
            continue
        if state[other + HITS_BEFORE_GLOBAL] == 0:  # The counter was reset before the first hit.
            _add_finding(clock, STALE_GLOBAL, state[other + FIRST_GLOBAL_POSITION], position, other_chip)
            state[other + GLOBAL_TIME] = UNSET
        elif (  # One value lies far above both of its neighbours.
            state[other + GLOBAL_TIME] > value + PIXEL_PERIOD // 2
            and state[other + PREVIOUS_GLOBAL_TIME] <= limit
        ):
            _add_finding(clock, STALE_GLOBAL, state[other + GLOBAL_POSITION], position, other_chip)
            state[other + GLOBAL_TIME] = state[other + PREVIOUS_GLOBAL_TIME]
        else:
            _report_reset(state, position)
    if state[fields + GLOBAL_TIME] == UNSET:
        state[fields + FIRST_GLOBAL_POSITION], state[fields + HITS_BEFORE_GLOBAL] = position, 0
    else:
        state[fields + HITS_BEFORE_GLOBAL] = state[HIT_COUNT]
    state[fields + PREVIOUS_GLOBAL_TIME] = state[fields + GLOBAL_TIME]
    state[fields + GLOBAL_TIME], state[fields + GLOBAL_POSITION] = value, position
    return True


@device_function
def _get_step(state: Array, value: int, period: int) -> int:
    """Return the step from the reference to the nearest time that equals ``value`` modulo ``period``."""
    step: int = value - state[REFERENCE]
    return step if period == GLOBAL_PERIOD else ((step + (period >> 1)) & (period - 1)) - (period >> 1)


@device_function
def _set_origin(clock: Clock, position: int, value: int, period: int) -> None:
    """Move all words so far by whole periods, to just before the first word of a longer clock."""
    state = clock.state
    step = _get_step(state, value, period)
    if step < -TOLERANCE and period != GLOBAL_PERIOD:
        step += period
    shift = (step + TOLERANCE) & -state[ORIGIN_PERIOD]
    # An earlier TDC word or heartbeat that is later than this global time was timed before a reset.
    if (
        shift < 0
        and state[ORIGIN_PERIOD] > PIXEL_PERIOD
        and not is_stale(clock.corrections, STALE_CLOCKS, position - 1, value + TOLERANCE + 1)
    ):
        _add_finding(clock, STALE_CLOCKS, 0, position, value + TOLERANCE)
    _add_shift(clock, state[ORIGIN_POSITION], position, shift)
    state[ORIGIN_PERIOD], state[GAP_PERIOD], state[UNCONFIRMED_COUNT] = period, UNSET, 0


@device_function
def _check_unconfirmed(clock: Clock, position: int, value: int, period: int) -> None:
    """Confirm the pending steps back as pauses, or undo one that was only a delayed hit."""
    state = clock.state
    step = _get_step(state, value, period)
    if step >= -TOLERANCE:
        state[UNCONFIRMED_COUNT] = 0
    elif (
        state[UNCONFIRMED_COUNT] == 1
        and state[UNCONFIRMED_PERIOD] == PIXEL_PERIOD
        and step + PIXEL_PERIOD >= -TOLERANCE
        and state[REFERENCE] + step >= state[UNCONFIRMED_REFERENCE] - TOLERANCE
    ):
        _add_shift(clock, state[UNCONFIRMED_POSITION], position, -PIXEL_PERIOD)
        state[UNCONFIRMED_COUNT] = 0


@device_function
def add_unconfirmed(state: Array, position: int, period: int) -> None:
    """Note a possible reset before ``position``. A clock with a period above ``period`` can refute it."""
    if not state[UNCONFIRMED_COUNT]:
        state[UNCONFIRMED_POSITION], state[UNCONFIRMED_REFERENCE] = position, state[REFERENCE]
        state[UNCONFIRMED_PERIOD] = period
    state[UNCONFIRMED_COUNT] += 1
    state[UNCONFIRMED_PERIOD] = max(state[UNCONFIRMED_PERIOD], period)


@device_function
def _is_initial_reset(state: Array, value: int, period: int, step: int) -> bool:
    """Return whether a TDC word or heartbeat shows that the counter was reset before the first hit."""
    if period == PIXEL_PERIOD or state[ORIGIN_PERIOD] == GLOBAL_PERIOD:
        return False
    if not state[HIT_COUNT]:
        return step < -TOLERANCE or (step > TOLERANCE and value <= TOLERANCE)
    # All hits so far follow a gap, with no clock word since, so they can be later than the reset.
    return bool(step < -TOLERANCE and state[GAP_HIT_COUNT] == 0 and state[GAP_PERIOD] == PIXEL_PERIOD)


@device_function
def _measure_gap(clock: Clock, position: int, period: int, step: int, is_consecutive: bool) -> int:
    """Compare the last gap with the first word of a longer clock after it, and return the time that it hid.

    If that word follows its predecessors except for whole periods, those periods lie in the gap.
    """
    state = clock.state
    hidden: int = (step + TOLERANCE) & -state[GAP_PERIOD]
    if hidden <= 0 or step - hidden > TOLERANCE:
        hidden = 0
    _add_shift(clock, state[GAP_POSITION], position, hidden)
    state[GAP_LENGTH] += hidden
    # For this clock, a gap of over half its period is a step back.
    if state[GAP_LENGTH] > period >> 1 and state[GAP_HIT_COUNT] and not is_consecutive:
        add_unconfirmed(state, state[GAP_POSITION], period)
    state[GAP_PERIOD] = period
    return hidden


@device_function
def advance_clock(clock: Clock, position: int, value: int, period: int, is_consecutive: bool) -> Number:
    """Unwrap the time of one word, and make it the reference.

    Args:
        value: The word's time modulo ``period``.
        is_consecutive: The word's trigger number follows the previous one, so no reset lies between them.

    Returns:
        The word's time.
    """
    state = clock.state
    if period == PIXEL_PERIOD and state[ORIGIN_PERIOD] and not _get_step(state, value, period):
        return state[REFERENCE]  # Nearly all pixels share the time slot of the word before them.
    if not state[ORIGIN_PERIOD]:
        state[ORIGIN_POSITION], state[ORIGIN_PERIOD] = position, period
        state[REFERENCE] = value + _get_shift(clock.corrections, position)
    elif period > state[ORIGIN_PERIOD]:
        _set_origin(clock, position, value, period)
    elif state[UNCONFIRMED_COUNT] and period > state[UNCONFIRMED_PERIOD]:
        _check_unconfirmed(clock, position, value, period)

    step = _get_step(state, value, period)
    shift = _get_shift(clock.corrections, position) if abs(step) > TOLERANCE else 0
    if not is_consecutive and _is_initial_reset(state, value, period, step):
        _add_finding(clock, STALE_CLOCKS, 0, position, -1)
    if step < -TOLERANCE and period == GLOBAL_PERIOD:
        _report_reset(state, position)
    elif step < -TOLERANCE:
        step += period
        if state[HIT_COUNT] and shift >= 0 and not is_consecutive:
            add_unconfirmed(state, position, period)

    if UNSET < state[GAP_PERIOD] < period:
        step -= _measure_gap(clock, position, period, step, is_consecutive)
    if step > TOLERANCE:
        state[GAP_POSITION], state[GAP_PERIOD], state[GAP_HIT_COUNT] = position, period, state[HIT_COUNT]
        state[GAP_LENGTH] = step + shift
    state[REFERENCE] += step + shift
    return state[REFERENCE]
