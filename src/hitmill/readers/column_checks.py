"""Checks by value that no unknown column separates hits that the assigned columns would merge."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from hitmill.arrays import Array, ColumnLocation, is_list, to_array, to_arrow, to_floats
from hitmill.readers.column_mapping import ColumnMapping
from hitmill.readers.source import make_arrow_field, remove_extension_type
from hitmill.schemas.columns import ColumnMappingError
from hitmill.schemas.errors import InputError

SAMPLE_ROWS = 10_000
"""This many values decide whether a float column holds whole numbers."""
CONCLUSIVE_CHANGE_COUNT = 100
"""After this many changes, a column is classified as per-hit without reading the remaining blocks."""
MIN_SHUFFLED_DESCENTS = 4
"""Rows with fewer descents of the event number never count as shuffled."""
MIN_RUN_ROWS = 16
"""Floats that repeat in runs of this mean length are converted once for each run."""
DESCENT_SLICE_ROWS = 2**16
_NO_LOCATION = ColumnLocation("")


class ColumnChecker:
    """Checks the blocks of one run, in order.

    While the event numbers ascend, comparing adjacent rows is exact and needs constant memory. If they step
    back, ``needs_exhaustive_pass`` becomes true, and the caller must read the run again with an exhaustive
    checker. That one stores two integers per event for each unknown column that may mark a restart.

    Args:
        is_exhaustive: Compare all rows of an event, and include ``ColumnMapping.restart_columns``.
    """

    def __init__(self, is_exhaustive: bool = False) -> None:
        self.is_exhaustive = is_exhaustive
        self.needs_exhaustive_pass = False
        self.is_finished = False
        """No further block can change the result of this exhaustive pass."""
        self._last_event: int | None = None
        self._last_values: dict[str, int] = {}
        self._histories: dict[str, _ValueHistory] = {}
        self._per_hit_names: set[str] = set()
        self._changes: dict[str, _ChangeCounter] = {}
        self._has_multi_hit_event = False
        self._charge_candidate: tuple[ColumnMapping, str] | None = None
        self._restart_errors: dict[str, ColumnMappingError] = {}

    def add_block(self, mapping: ColumnMapping, hits: Mapping[str, Array], block: Mapping[str, Any]) -> None:
        """Check one non-empty block.

        Args:
            mapping: The roles of the block's columns.
            hits: The columns by role.
            block: The unknown columns by name, with one value per hit.

        Raises:
            ColumnMappingError: An unknown column varies within an event, or a qualifier within its id.
        """
        events = hits["event"] if "event" in hits else np.zeros_like(next(iter(hits.values())), np.uint8)
        first_event, last_event = int(events[0]), self._last_event
        self._last_event = int(events[-1])
        if "event" in mapping.parts and mapping.has_event_checks and not self.needs_exhaustive_pass:
            steps_back = last_event is not None and first_event < last_event
            self.needs_exhaustive_pass = steps_back or _has_descent(events)
        if not (mapping.qualifiers or mapping.candidates or self.is_exhaustive):
            return
        names = [*mapping.qualifiers, *mapping.candidates, *(mapping.restart_columns * self.is_exhaustive)]
        names = [name for name in dict.fromkeys(names) if name in block and name not in self._per_hit_names]
        is_same_event = events[1:] == events[:-1]
        self._has_multi_hit_event |= first_event == last_event or bool(is_same_event.any())
        for name in names:
            role = mapping.qualifiers.get(name, "event")
            keys = events if role == "event" else hits[role]
            is_same_key = is_same_event if role == "event" else keys[1:] == keys[:-1]
            values = _compute_fingerprints(block[name])
            if _is_on_device(keys) != _is_on_device(values):
                keys, is_same_key, values = map(_to_host, (keys, is_same_key, values))
            is_change = values[1:] != values[:-1]
            first_value, last_value = int(values[0]), self._last_values.get(name)
            self._last_values[name] = int(values[-1])
            is_first_change = last_value not in (None, first_value)
            is_continued = role == "event" and first_event == last_event
            if name not in mapping.candidates and name not in mapping.qualifiers:
                changes = self._changes.setdefault(name, _ChangeCounter())
                changes.add_pairs(keys[:-1], keys[1:], is_change)
                if last_event is not None:
                    changes.add_pairs(last_event, first_event, is_first_change)
                if changes.is_conclusive() and not changes.is_restart_marker():
                    self._per_hit_names.add(name)
                    self._histories.pop(name, None)
                    continue
            elif (is_conflict := is_same_key & is_change).any():
                self._report_conflict(mapping, name, int(keys[int(is_conflict.argmax())]))
            elif is_continued and is_first_change:
                self._report_conflict(mapping, name, first_event)
            if (self.is_exhaustive or role != "event") and name not in self._restart_errors:
                history = self._histories.setdefault(name, _ValueHistory(mapping))
                if history.add(keys, values, is_same_key, is_continued):
                    self._merge_history(name)
            if "charge" in mapping.candidates.get(name, ()):
                self._charge_candidate = mapping, name
        self.is_finished = self.is_exhaustive and self._per_hit_names.issuperset(names)

    def finish_measurement(self) -> None:
        """Complete the checks of the blocks so far. Later blocks have their own events and modules."""
        for name in list(self._histories):
            self._merge_history(name)
        self._last_event, self._histories = None, {}

    def finish(self) -> None:
        """Complete the checks of the run, unless an exhaustive pass must follow.

        Raises:
            ColumnMappingError: Event numbers start again, or an unknown column may be the charge.
        """
        self.finish_measurement()
        for name, error in self._restart_errors.items():
            if self._changes.setdefault(name, _ChangeCounter()).is_restart_marker():
                raise error
        is_last_pass = self.is_exhaustive or not self.needs_exhaustive_pass
        if is_last_pass and self._charge_candidate and not self._has_multi_hit_event:
            mapping, name = self._charge_candidate
            raise mapping.create_candidate_error(name, "has one value per hit")

    def _merge_history(self, name: str) -> None:
        history = self._histories[name]
        key = history.merge()
        self._has_multi_hit_event |= history.has_repeated_key and name in history.mapping.candidates
        if key is not None:
            self._report_conflict(history.mapping, name, key)

    def _report_conflict(self, mapping: ColumnMapping, name: str, key: int) -> None:
        """Handle two values of the column ``name`` for one event or module."""
        if name in mapping.candidates:
            reason = "varies within an event" if mapping.has_events else "varies between hits"
            raise mapping.create_candidate_error(name, reason)
        role = mapping.qualifiers.get(name, "event")
        error = mapping.create_error(
            f"In column {mapping.names[role]!r:.60}, {role} {key} occurs with several values of "
            f"{name!r:.60}, so the {role} numbers start again and distinct hits would be merged. To keep "
            f"them apart, give `{role}` both columns; to merge them, list {name!r:.60} under `ignore`.",
            [role],
        )
        if name in mapping.qualifiers:
            raise error
        del self._histories[name]
        self._restart_errors[name] = error


class _ChangeCounter:
    """Counts a column's changes between adjacent rows, by the direction of the event number."""

    def __init__(self) -> None:
        self._pair_counts = {"ascending": 0, "equal": 0, "descending": 0}
        self._change_counts = dict(self._pair_counts)

    def add_pairs(self, previous_events: Any, events: Any, is_change: Any) -> None:
        """Count pairs of adjacent rows. The arguments are arrays, or scalars for one pair."""
        selections = events > previous_events, events == previous_events, events < previous_events
        for direction, is_selected in zip(self._pair_counts, selections, strict=True):
            self._pair_counts[direction] += int(np.count_nonzero(is_selected))
            self._change_counts[direction] += int(np.count_nonzero(is_selected & is_change))

    def is_restart_marker(self) -> bool:
        """Return whether the changes are concentrated at the descents of the event number.

        A spill number rarely changes at an ascent, and an event's timestamp rarely within an event. Rarely
        is not never, because a spill may start at or above the last event number of the previous one.
        A per-hit column changes in both cases.
        """
        pairs, changes = self._pair_counts, self._change_counts
        return any(
            changes[direction] <= changes["descending"]
            and 2 * changes[direction] * pairs["descending"] <= changes["descending"] * pairs[direction]
            for direction in self._get_compared_directions()
        )

    def is_conclusive(self) -> bool:
        """Return whether each compared direction has at least ``CONCLUSIVE_CHANGE_COUNT`` changes."""
        directions = self._get_compared_directions()
        return all(self._change_counts[direction] >= CONCLUSIVE_CHANGE_COUNT for direction in directions)

    def _get_compared_directions(self) -> tuple[str, ...]:
        """Shuffled rows, of which about half are descents, have too few pairs within an event to compare."""
        descent_count, pair_count = self._pair_counts["descending"], sum(self._pair_counts.values())
        is_shuffled = descent_count >= MIN_SHUFFLED_DESCENTS and 3 * descent_count > pair_count
        return ("ascending",) if is_shuffled else ("ascending", "equal")


class _ValueHistory:
    """The value of one column for each event or module. Merging when the size doubles takes O(n log n)."""

    def __init__(self, mapping: ColumnMapping) -> None:
        self.mapping, self.has_repeated_key = mapping, False
        self._keys: list[Array] = []
        self._values: list[Array] = []
        self._pending_count = 0

    def add(self, keys: Array, values: Array, is_same_key: Array, is_continued: bool) -> bool:
        """Store the first row of each sequence of equal keys, and return whether a merge is due.

        With ``is_continued``, the first sequence started in the previous block.
        """
        is_first_stored = not (is_continued and self._keys)
        rows = np.flatnonzero(np.concatenate([np.full_like(keys[:1], is_first_stored, bool), ~is_same_key]))
        if not len(rows):
            return False
        for chunks, column in ((self._keys, keys), (self._values, values)):
            chunk = _to_host(column[rows]).astype(np.int64)
            narrowest = np.min_scalar_type(min(int(chunk.min()), -1 - int(chunk.max()), -1))
            chunks.append(chunk.astype(narrowest, copy=False))
        self._pending_count += len(rows)
        return self._pending_count >= 2 * len(self._keys[0])

    def merge(self) -> int | None:
        """Remove duplicates, and return a key that has several values, or None."""
        keys, values = np.concatenate(self._keys), np.concatenate(self._values)
        self._keys, self._values = [], []
        values = values[np.argsort(keys, kind="stable")]
        keys.sort(kind="stable")
        is_repeat = keys[1:] == keys[:-1]
        self.has_repeated_key |= bool(is_repeat.any())
        is_first = np.append(True, ~is_repeat)
        self._keys, self._values = [keys[is_first]], [values[is_first]]
        self._pending_count = len(self._keys[0])
        is_conflict = is_repeat & (values[1:] != values[:-1])
        return int(keys[is_conflict.argmax()]) if is_conflict.any() else None


def _has_descent(events: Array) -> bool:
    """On the host, the flags of one slice need no fresh memory, whose page faults would double the time."""
    length = len(events) if _is_on_device(events) else DESCENT_SLICE_ROWS
    slices = (events[start : start + length + 1] for start in range(0, len(events), length))
    return any(np.count_nonzero(values[1:] < values[:-1]) for values in slices)


def has_fractions(values: Any) -> bool:
    """Return whether the first ``SAMPLE_ROWS`` rows have a finite value that is not a whole number."""
    sample = remove_extension_type(to_arrow(values[:SAMPLE_ROWS]))
    if is_list(sample.type):
        import pyarrow.compute as pc

        sample = pc.list_flatten(sample)
    try:
        numbers = to_floats(sample, _NO_LOCATION)
    except InputError:
        return False
    return bool((np.isfinite(numbers) & (np.rint(numbers) != numbers)).any())


def _compute_fingerprints(values: Any) -> Array:
    """Map a column of any scalar type to integers that are equal where the values are.

    A number has the same fingerprint in every type, because the blocks of a text file can differ in type.
    """
    if not _is_on_device(values):
        values = remove_extension_type(to_arrow(values))
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        is_number = make_arrow_field("", values.type).kind in ("integer", "float")
        if is_number and values.null_count:
            values = to_floats(values, _NO_LOCATION)
        elif not is_number and (values.null_count or not hasattr(values.type, "unit")):
            encoded = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
            encoded = encoded.dictionary_encode(null_encoding="encode")
            hashes = np.fromiter(map(hash, encoded.dictionary.to_pylist()), np.int64)
            return hashes[to_array(encoded.indices, "integer", _NO_LOCATION)]
    numbers = to_array(values, "number", _NO_LOCATION)
    if numbers.dtype.kind != "f":
        return numbers
    numbers = numbers.astype(np.float64, copy=False)
    if not _is_on_device(numbers):  # Such a column usually has one value in each event.
        bits = numbers.view(np.int64)
        if MIN_RUN_ROWS * np.count_nonzero(is_change := bits[1:] != bits[:-1]) < len(bits) - MIN_RUN_ROWS:
            starts = np.append(0, np.flatnonzero(is_change) + 1)
            return np.repeat(_convert_floats(numbers[starts]), np.diff(starts, append=len(numbers)))
    return _convert_floats(numbers)


def _convert_floats(numbers: Array) -> Array:
    is_whole = (np.rint(numbers) == numbers) & (np.abs(numbers) < 2.0**63)
    return np.where(is_whole, np.where(is_whole, numbers, 0).astype(np.int64), numbers.view(np.int64))


def _is_on_device(values: Any) -> bool:
    return hasattr(values, "__cuda_array_interface__")


def _to_host(values: Any) -> Array:
    return values.get() if _is_on_device(values) else values  # type: ignore[no-any-return]
